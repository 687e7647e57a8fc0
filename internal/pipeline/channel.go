package pipeline

import (
	"context"
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/socket"
	"github.com/pubsub/pubsub/internal/wait"
)

// channel is one generation of the pipeline's AMQP channel.
type channel struct {
	*amqp.Channel
	link *socket.Link
	// returns can hold all that is flying: the driver drops a return that it cannot
	// hand over, and the message would then look confirmed.
	returns chan amqp.Return
	closed  chan *amqp.Error

	// The pipeline's mu guards the rest.
	trust     trust
	nackedAt  time.Time // zero until a message is nacked
	confirmed bool      // at least one message was
	owedSince time.Time // when a sweep first found messages flying after the last answer, or zero
}

// run owns the channel: it opens one, writes until that is lost, and starts over.
func (p *Pipeline) run(ctx context.Context) {
	defer close(p.done)
	pause, missing := wait.Recovery(), false
	for {
		link, err := p.config.Socket.Link(ctx)
		if err != nil {
			return
		}
		born, explained := time.Now(), false
		ch, err := p.open(ctx, link, missing)
		if err == nil {
			reason := p.write(ctx, ch)
			if reason == nil {
				if !p.config.Confirm && !p.Stats().LastConfirmed.IsZero() {
					ch.linger()
				}
				link.CloseChannel(ch.Channel)
				return
			}
			explained = p.recover(ch, reason) || time.Since(born) >= wait.Stable
			missing = p.exchangeMissing(reason)
			err = fmt.Errorf("channel closed: %w", reason)
		}
		if ctx.Err() != nil {
			return
		}
		if explained || !link.Alive() { // the socket reports and paces its own trouble
			pause.Reset()
			continue
		}
		p.setStatus(Status{Err: err})
		p.config.Health.Set(err)
		_ = wait.Sleep(ctx, pause.NextBackOff())
	}
}

// watch has the link replaced if the broker stops answering. It needs mu.
func (p *Pipeline) watch(now time.Time) {
	switch ch := p.channel; {
	case ch == nil || !p.config.Confirm:
	case p.flying.Len() == 0:
		ch.owedSince = time.Time{}
	case ch.owedSince.IsZero():
		ch.owedSince = now
	default:
		ch.link.Owes("a publish", ch.owedSince)
	}
}

// linger gives the broker time to store what was written without confirms. A quorum
// queue takes publishes at low priority, and drops those that are still waiting when
// their channel closes. Nothing but a confirm reports on them, so this waits for the
// channel to have passed them on, and then through a few more of the broker's turns.
func (ch *channel) linger() {
	const turns, pause = 5, 20 * time.Millisecond
	for range turns {
		if ch.Qos(0, 0, false) != nil || wait.Sleep(ch.link.Context(), pause) != nil {
			return
		}
	}
}

func (p *Pipeline) setStatus(status Status) {
	p.status.Update(func(s *Status) {
		if !s.Closed {
			*s = status
		}
	})
}

func (p *Pipeline) open(ctx context.Context, link *socket.Link, missing bool) (*channel, error) {
	if p.config.Setup != nil {
		if err := p.config.Setup(ctx, missing); err != nil {
			return nil, err
		}
	}
	opened, err := link.Channel(ctx, func(c *amqp.Channel) error {
		if !p.config.Confirm {
			return nil
		}
		return c.Confirm(false)
	})
	if err != nil {
		return nil, err
	}
	ch := &channel{Channel: opened, link: link}
	ch.closed = ch.NotifyClose(make(chan *amqp.Error, 1))
	if p.config.Mandatory {
		ch.returns = ch.NotifyReturn(make(chan amqp.Return, p.config.MaxCount+maxOrphans))
	}
	p.mu.Lock()
	p.channel = ch
	p.mu.Unlock()
	p.setStatus(Status{Open: true})
	p.config.Health.Set(nil)
	return ch, nil
}

// recover deals with what a lost channel left in flight. It reports whether the
// loss needs no back-off.
func (p *Pipeline) recover(ch *channel, reason *amqp.Error) (explained bool) {
	p.setStatus(Status{})
	p.exclusively(func(done *results) {
		for it := range p.flying.All() {
			p.settle(it, done)
		}
		explained = ch.confirmed
		culprit := p.culprit(reason)
		if culprit != nil {
			p.blame(culprit, reason, done)
			explained = true
		}
		// The oldest ends up first in line again.
		for it := p.flying.Back(); it != nil; it = p.flying.Back() {
			if it.finished {
				p.remove(it)
				continue
			}
			it.suspect = it.suspect || it.written && blamesMessage(reason)
			it.uncertain = it.uncertain || it.written && it != culprit
			p.unfly(it)
			p.queued.PushFront(&it.node, it)
		}
		p.channel = nil
	})
	return explained
}

// unfly takes an item off the flying list, to be queued again.
func (p *Pipeline) unfly(it *Item) {
	p.flying.Remove(&it.node)
	it.stage, it.confirm, it.returned, it.routed, it.overtaken = queued, nil, nil, false, false
}
