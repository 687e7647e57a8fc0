package deadletter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/socket"
	"github.com/pubsub/pubsub/internal/wait"
)

const (
	// While a batch is incomplete and nothing arrives, the queue is asked every
	// idleCheck whether it has more. It must say no emptyChecks times, since
	// deliveries can be under way. If it says yes stuckChecks times, they are not for us.
	idleCheck   = 250 * time.Millisecond
	emptyChecks = 6
	stuckChecks = 120
	// returnPatience is how long the queue may take to show a lane's messages
	// again. It never does if someone else consumes them.
	returnPatience = 5 * time.Second
	// releaseGrace is how long giving back goes on after the caller has left.
	releaseGrace = 30 * time.Second
)

// hold has the messages that a scan has taken from a queue.
//
// Each batch stays on a channel of its own, a lane. A prefetch is the only bound
// on what the broker sends, and it cannot be raised. And closing a channel is the
// only way to give a quorum queue its messages back in order: RabbitMQ 3.10
// shuffles those of one nack, and those of a channel's several consumers.
type hold struct {
	sockets *socket.Group
	queue   string
	apart   []*socket.Socket // closing them gives everything back, whatever else fails
	link    *socket.Link     // of the last of those
	lanes   []*lane
	due     []place // to be acknowledged
}

type lane struct {
	*amqp.Channel
	closed chan *amqp.Error
	held   int    // unacknowledged messages
	acked  uint64 // every tag up to this one is acknowledged
}

// place is where a message is held.
type place struct {
	lane *lane
	tag  uint64
}

const consumerTag = "deadletter"

// take returns the next n messages, or fewer if the queue runs empty. The batch
// is never nil, and must be closed.
func (h *hold) take(ctx context.Context, n int) (*batch, error) {
	b := &batch{deliveries: make([]amqp.Delivery, 0, n)}
	l, deliveries, err := h.subscribe(ctx, max(n, 1))
	if err != nil {
		return b, err
	}
	b.lane = l
	if err := h.receive(ctx, b, deliveries, n); err != nil {
		return b, err
	}
	// Or each acknowledgement would fetch another message.
	if err := wait.Call(ctx, func() error { return l.Cancel(consumerTag, false) }); err != nil {
		return b, err
	}
	return b, h.tidy(ctx)
}

func (h *hold) subscribe(ctx context.Context, prefetch int) (*lane, <-chan amqp.Delivery, error) {
	fresh := h.link == nil
	if fresh {
		s := h.sockets.Apart("dead letters")
		h.apart = append(h.apart, s)
		var err error
		if h.link, err = s.Link(ctx); err != nil {
			return nil, nil, err
		}
		// This keeps a channel for ready, which needs one when all others are taken.
		if _, err := h.ready(ctx); err != nil {
			return nil, nil, err
		}
	}
	l := &lane{closed: make(chan *amqp.Error, 1)}
	var deliveries <-chan amqp.Delivery
	ch, err := h.link.Channel(ctx, func(ch *amqp.Channel) (err error) {
		ch.NotifyClose(l.closed)
		if err = ch.Qos(prefetch, 0, false); err == nil {
			deliveries, err = ch.Consume(h.queue, consumerTag, false, false, false, false, nil)
		}
		return err
	})
	if errors.Is(err, amqp.ErrChannelMax) && !fresh {
		h.link = nil
		return h.subscribe(ctx, prefetch)
	}
	if err != nil {
		return nil, nil, explain(h.queue, err)
	}
	l.Channel = ch
	h.lanes = append(h.lanes, l)
	return l, deliveries, nil
}

func (h *hold) receive(ctx context.Context, b *batch, deliveries <-chan amqp.Delivery, n int) error {
	ticker := time.NewTicker(idleCheck)
	defer ticker.Stop()
	for idle, empty := 0, 0; len(b.deliveries) < n && empty < emptyChecks; {
		select {
		case d, ok := <-deliveries:
			if !ok {
				return b.lane.loss()
			}
			b.lane.held++
			if err := b.add(d); err != nil {
				return err
			}
			idle, empty = 0, 0
		case <-ticker.C:
			if idle++; idle == 1 {
				continue
			}
			// On the lane itself, the answer comes behind a delivery that is slow to arrive.
			state, err := wait.Acquire(ctx, func() (amqp.Queue, error) { return inspectOn(b.lane.Channel, h.queue) }, func(amqp.Queue) {})
			switch {
			case err != nil:
				return explain(h.queue, err)
			case state.Messages == 0:
				empty++
			case idle > stuckChecks:
				return errors.New("the dead-letter queue has messages and delivers none: it may have a single active consumer")
			}
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// loss says why a lane has ended before its time.
func (l *lane) loss() error {
	if !l.IsClosed() {
		return errors.New("the broker ended the subscription: the dead-letter queue was deleted, or its node is down")
	}
	var cause error = amqp.ErrClosed
	select {
	case reason := <-l.closed:
		if reason != nil {
			cause = reason
		}
	default:
	}
	return fmt.Errorf("the channel was lost, and the broker has taken its dead letters back: %w", cause)
}

// tidy closes the older lanes that hold nothing. A lane that was lost, as to
// consumer_timeout, is an error: its messages would be read a second time.
func (h *hold) tidy(ctx context.Context) (err error) {
	newest := h.lanes[len(h.lanes)-1]
	h.lanes = slices.DeleteFunc(h.lanes, func(l *lane) bool {
		if l.held == 0 && l != newest {
			err = cmp.Or(err, wait.Call(ctx, l.Close))
			return true
		}
		if l.IsClosed() {
			err = cmp.Or(err, l.loss())
		}
		return false
	})
	return err
}

// acknowledge sends what is due, and returns how many messages that covered. A
// run from the start of a lane takes one frame.
func (h *hold) acknowledge() (acked int, err error) {
	for due := h.due; len(due) > 0; {
		l, first := due[0].lane, due[0].tag
		n, leading := 1, first == l.acked+1
		for leading && n < len(due) && due[n] == (place{l, first + uint64(n)}) {
			n++
		}
		last := due[n-1].tag
		due = due[n:]
		if l.Ack(last, leading) != nil {
			err = cmp.Or(err, l.loss())
			continue
		}
		if leading {
			l.acked = last
		}
		l.held -= n
		acked += n
	}
	h.due = h.due[:0]
	return acked, err
}

// awaitAcks waits until the queue has every acknowledgement. A channel keeps back
// those that a quorum queue is not ready for, and drops them if it closes first.
// Subscribing and cancelling go through the queue's log behind them.
//
// That can take one more message, so it is only for a scan that has read all of
// its own. Any other has sent a few frames a lane, which are never kept back.
func (h *hold) awaitAcks(ctx context.Context) error {
	for _, l := range h.lanes {
		if err := wait.Call(ctx, func() error { return l.Qos(1, 0, false) }); err != nil { // the channel has read them
			return err
		}
	}
	ready, err := h.ready(ctx)
	if err != nil {
		return err
	}
	b, err := h.take(ctx, min(ready, 1))
	b.close()
	return err
}

func (h *hold) ready(ctx context.Context) (int, error) {
	state, err := askOn(ctx, h.link, func(ch *amqp.Channel) (amqp.Queue, error) { return inspectOn(ch, h.queue) })
	return state.Messages, explain(h.queue, err)
}

// release gives back what is still held. If ctx ends first, that goes on behind
// the caller's back.
func (h *hold) release(ctx context.Context) error {
	grace, cancel := context.WithCancel(context.WithoutCancel(ctx))
	disarm := context.AfterFunc(ctx, func() { _ = wait.Sleep(grace, releaseGrace); cancel() })
	done := make(chan struct{})
	var err error
	go func() {
		defer close(done)
		defer cancel()
		defer disarm()
		err = h.giveBack(grace)
		for _, s := range h.apart {
			h.sockets.Release(s)
		}
	}()
	if ended := wait.For(ctx, done); ended != nil {
		return ended
	}
	return err
}

// giveBack closes the lanes in order. The queue hears of each a moment after it
// has closed, so the next one waits for the count to rise.
func (h *hold) giveBack(ctx context.Context) error {
	if len(h.lanes) == 0 || h.link == nil {
		return nil
	}
	var failure error
	patient := true
	for _, l := range h.lanes {
		if l.IsClosed() {
			failure = cmp.Or(failure, l.loss())
			continue
		}
		before, err := h.ready(ctx)
		if err = cmp.Or(err, wait.Call(ctx, l.Close)); err != nil {
			return err
		}
		patient = patient && (l.held == 0 || h.awaitReady(ctx, before+l.held))
	}
	return failure
}

func (h *hold) awaitReady(ctx context.Context, n int) bool {
	ctx, cancel := context.WithTimeout(ctx, returnPatience)
	defer cancel()
	for pause := wait.Growing(time.Millisecond, 100*time.Millisecond); ; {
		if ready, err := h.ready(ctx); err != nil || ready >= n {
			return err == nil
		}
		if wait.Sleep(ctx, pause.NextBackOff()) != nil {
			return false
		}
	}
}
