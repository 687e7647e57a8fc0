package intake

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/wait"
)

// subscription is one basic.consume. A running one keeps its prefetch, so a new
// prefetch takes a new subscription on the same channel, where old tags stay valid.
type subscription struct {
	tag        string
	prefetch   int
	deliveries <-chan amqp.Delivery
	firstTag   uint64 // none of its deliveries has a lower one
}

// errHandOver ends a session in order to give back all that it has fetched. That is
// more thorough than a cancel: the driver drops deliveries that cross one, a
// quorum queue may reorder a burst of requeues, and a single active consumer's
// successor would start before the others are back.
var errHandOver = errors.New("handing over")

// apply brings the channel to the desired state.
func (s *session) apply(want State) error {
	idle := want.Paused || want.resting
	fedOut := s.current.feed != nil && s.current.feed != want.feed
	resized := s.subscription != nil && s.subscription.prefetch != want.Prefetch
	s.current = want
	s.writer.prefetch.Store(int64(want.Prefetch))

	var err error
	switch {
	case s.subscription == nil:
	case s.config.AutoDelete:
		// The queue must never be without a subscription, so what was fetched stays.
		if fedOut {
			s.backlog = s.tracker.Unseen()
		}
		if resized {
			err = s.resize()
		}
	case idle || fedOut || resized && s.config.SingleActive:
		err = s.giveBack()
	case resized:
		err = s.resize()
	}
	if err != nil || idle || s.subscription != nil {
		return err
	}
	return s.resubscribe(nil)
}

// handOverPatience is how long giveBack waits for the deliveries in hand. After
// that it cancels and requeues, which on a quorum queue may change the order.
const handOverPatience = 250 * time.Millisecond

// giveBack ends the subscription, and requeues what the application has not seen.
func (s *session) giveBack() error {
	s.tracker.Withhold()
	for deadline := time.Now().Add(handOverPatience); ; {
		if s.handOver() {
			return errHandOver
		}
		if time.Now().After(deadline) || wait.Sleep(s.ctx, time.Millisecond) != nil {
			break
		}
	}
	old := s.subscription
	s.subscription, s.cancelled = nil, true
	if err := s.writer.do(s.alive, func() error { return s.stopConsuming(old) }); err != nil {
		return err
	}
	err := s.absorb(old)
	s.backlog = nil
	s.tracker.Recall()
	return cmp.Or(err, s.writer.do(s.alive, func() error { return nil }))
}

// handOver reports whether the session can end without making a delivery stale. If
// so, it must.
func (s *session) handOver() bool {
	s.handingOver.Store(s.tracker.SealIfIdle())
	return s.handingOver.Load()
}

func (s *session) resize() error {
	old := s.subscription
	if err := s.resubscribe(old); err != nil {
		return err
	}
	return s.absorb(old)
}

// resubscribe starts a subscription, in place of old if that is not nil. Where it
// may, the new one comes first: no settlement goes out in between, so the old
// one's last deliveries arrive before it is cancelled.
func (s *session) resubscribe(old *subscription) error {
	next := &subscription{tag: s.nextTag(), prefetch: s.current.Prefetch, firstTag: s.tracker.Next()}
	err := s.writer.do(s.alive, func() error {
		if old != nil && s.config.Exclusive {
			if err := s.stopConsuming(old); err != nil {
				return err
			}
		}
		if err := s.startConsuming(next); err != nil || old == nil || s.config.Exclusive {
			return err
		}
		return s.stopConsuming(old)
	})
	if s.subscription = nil; err != nil {
		return s.refusedConsume(err)
	}
	s.subscription = next
	return nil
}

func (s *session) nextTag() string {
	s.consumes++
	return fmt.Sprintf("%s#%04d", s.config.Tag, s.consumes) // RabbitMQ 3.10 requeues in the order of the tags
}

func (s *session) startConsuming(sub *subscription) (err error) {
	if err := s.ch.Qos(sub.prefetch, 0, false); err != nil {
		return err
	}
	sub.deliveries, err = s.ch.Consume(s.queue, sub.tag, false, s.config.Exclusive, false, false, s.config.Args)
	return err
}

func (s *session) stopConsuming(sub *subscription) error {
	s.writer.unsynced = 0
	return s.ch.Cancel(sub.tag, false)
}

// absorb moves what a cancelled subscription had fetched to the backlog.
func (s *session) absorb(old *subscription) error {
	keep := func(d amqp.Delivery) {
		if m := (&Message{Delivery: d}); s.fetch(m) {
			s.backlog = append(s.backlog, m)
		}
	}
	for d := range old.deliveries {
		// Where two subscriptions overlapped, the other has the tags in between.
		for s.subscription != nil && s.tracker.Next() < d.DeliveryTag {
			// The driver has them by now, unless it dropped them. A new channel mends that.
			var between amqp.Delivery
			select {
			case between = <-s.subscription.deliveries:
			case <-time.After(time.Second):
			}
			if between.DeliveryTag == 0 || between.DeliveryTag > d.DeliveryTag {
				return errors.New("a delivery went missing while the prefetch was changed")
			}
			keep(between)
		}
		keep(d)
	}
	return nil
}
