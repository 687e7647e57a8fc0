package intake

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/envelope"
	"github.com/pubsub/pubsub/internal/errs"
	"github.com/pubsub/pubsub/internal/settle"
	"github.com/pubsub/pubsub/internal/socket"
)

var errCancelled = errors.New("the broker cancelled the subscription: the queue was deleted or is unavailable")

// session is one generation of the consuming channel.
type session struct {
	*Intake
	link    *socket.Link
	ch      *amqp.Channel
	queue   string
	tracker settle.Tracker[Message]
	writer  *writer

	ctx  context.Context // ends with the channel; the cause says why
	end  context.CancelCauseFunc
	work context.Context // the deliveries'; also ends when they are revoked
	halt context.CancelCauseFunc
	// handingOver leaves work to the next session: a handler may have settled its
	// delivery, and still be running.
	handingOver atomic.Bool

	// The intake's goroutine owns the rest.
	current      State         // as last applied
	subscription *subscription // nil while cancelled
	backlog      []*Message    // fetched, and older than what the subscription yields
	cancelled    bool          // a delivery may have crossed a cancel
	consumes     int           // makes consumer tags unique
}

func (in *Intake) newSession(link *socket.Link, again bool) (*session, error) {
	queue, err := in.config.Prepare(in.open, again)
	if err != nil {
		return nil, err
	}
	ch, err := link.Channel(in.open, func(ch *amqp.Channel) error {
		if in.config.Transactional {
			return ch.Tx()
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	s := &session{Intake: in, link: link, ch: ch, queue: queue}
	s.ctx, s.end = context.WithCancelCause(context.Background())
	if last := in.last; last != nil && last.handingOver.Load() && last.work.Err() == nil {
		s.work, s.halt = last.work, last.halt
	} else {
		s.work, s.halt = context.WithCancelCause(in.patient)
	}
	in.last = s
	s.writer = newWriter(s)
	closed := ch.NotifyClose(make(chan *amqp.Error, 1))
	go s.writer.run()
	go func() {
		reason := amqp.ErrClosed
		if e := <-closed; e != nil {
			reason = e
		}
		s.revoke()
		s.end(fmt.Errorf("channel closed: %w", reason))
		in.steer.Notify()
	}()
	in.state.Update(func(state *State) { state.session = s })
	return s, nil
}

// revoke makes the deliveries stale before it ends their context, so that work
// cut off that way cannot spend an attempt.
func (s *session) revoke() {
	held := s.tracker.Revoke()
	if !s.handingOver.Load() {
		s.halt(errs.ErrStaleDelivery)
	}
	for _, m := range held {
		m.revoked()
	}
}

// run hands out deliveries until the channel fails, or returns nil on Stop.
func (s *session) run() error {
	for {
		want := s.state.Load()
		switch {
		case s.ctx.Err() != nil:
			return context.Cause(s.ctx)
		case want.Stopping:
			return nil
		}
		if err := s.apply(want); err != nil {
			return err
		}
		s.state.Update(func(state *State) { state.applied, state.ready, state.Err = want.version, true, nil })
		s.health.Set(nil)
		if err := s.forward(); err != nil {
			return err
		}
	}
}

// forward hands out deliveries until it is steered.
func (s *session) forward() error {
	if s.current.Paused || s.current.resting {
		return s.rest()
	}
	for len(s.backlog) > 0 {
		if !s.offer(s.backlog[0]) {
			return nil
		}
		s.backlog[0], s.backlog = nil, s.backlog[1:]
	}
	for source := s.subscription.deliveries; ; {
		m := new(Message)
		var open bool
		select {
		case m.Delivery, open = <-source:
		case <-s.steer:
			return nil
		}
		if !open {
			s.subscription = nil
			if s.ch.IsClosed() {
				<-s.ctx.Done()
				return context.Cause(s.ctx)
			}
			return errCancelled
		}
		if s.fetch(m) && !s.offer(m) {
			s.backlog = append(s.backlog, m)
			return nil
		}
	}
}

// restCheck is how often a session at rest looks whether it can hand over.
const restCheck = 50 * time.Millisecond

// rest waits until it is steered. If a cancel may have left a delivery stranded, it
// ends the session as soon as nothing is in hand.
func (s *session) rest() error {
	var check <-chan time.Time
	if s.cancelled {
		check = time.Tick(restCheck)
	}
	for {
		select {
		case <-s.steer:
			return nil
		case <-check:
			if s.handOver() {
				return errHandOver
			}
		}
	}
}

// fetch takes in a delivery, and reports whether it is for the application.
func (s *session) fetch(m *Message) bool {
	m.session, m.Delivery.Acknowledger = s, m
	if s.tracker.Add(&m.entry, m, m.Delivery.DeliveryTag) {
		s.writer.wake.Notify()
	}
	if envelope.IsProbe(&m.Delivery) {
		m.finish(settle.Ack)
		return false
	}
	m.attempts = envelope.Restore(&m.Delivery, s.queue)
	s.config.Store.doubts.notice(m)
	return true
}

// offer passes m on, unless the session is steered first.
func (s *session) offer(m *Message) bool {
	if feed := s.current.feed; feed != nil {
		select {
		case feed <- m: // much cheaper than the select below
			return true
		default:
		}
		select {
		case feed <- m:
			return true
		case <-s.steer:
			return false
		}
	}
	// The application may settle m as soon as it has it, so it is marked first.
	if !m.hand() {
		<-s.steer // sealed: Stop or the channel's loss is about to say so
		return false
	}
	if !s.config.Outlet.Send(m, s.steer) {
		s.tracker.Unhand(&m.entry)
		return false
	}
	m.received()
	return true
}

// drain waits for the deliveries in hand to be settled and their copies stored.
func (s *session) drain() {
	select {
	case <-s.tracker.Seal():
	case <-s.ctx.Done():
	case <-s.alive.Done():
	}
}

// close sends the last settlements and closes the channel, which requeues the rest.
func (s *session) close() {
	s.state.Update(func(state *State) { state.ready = false })
	s.revoke()
	finished := make(chan struct{})
	go func() {
		defer close(finished)
		_ = s.writer.do(context.Background(), s.barrier)
		s.link.CloseChannel(s.ch)
		<-s.writer.done
	}()
	select {
	case <-finished:
	case <-s.alive.Done():
		// On a frozen link the goroutine lasts until the link is found dead.
		select {
		case <-finished:
		case <-time.After(lastWords):
		}
	}
}

// lastWords is how long, after GiveUp, the last settlements are waited for.
const lastWords = 500 * time.Millisecond

// refusedConsume explains the broker's no to a subscription.
func (s *session) refusedConsume(err error) error {
	reply := errs.ChannelException(err)
	if reply == nil {
		return err
	}
	cure := "check ConsumeArgs and Prefetch"
	switch {
	case strings.Contains(reply.Reason, "exclusive"):
		cure = "an exclusive consumer must be the only one: close the other, or use Queue.SingleActiveConsumer"
	case reply.Code == amqp.AccessRefused:
		cure = "grant read permission on it"
	case reply.Code == amqp.NotFound:
		cure = "declare it first"
	}
	return &errs.Refusal{What: fmt.Sprintf("cannot consume from queue %q", s.queue), Cure: cure, Err: reply}
}
