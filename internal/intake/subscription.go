package intake

import (
	"strconv"

	amqp "github.com/rabbitmq/amqp091-go"
)

// subscription is one basic.consume. A running one keeps its prefetch, so a new
// prefetch takes a new subscription on the same channel, where old tags stay valid.
type subscription struct {
	tag        string
	prefetch   int
	deliveries <-chan amqp.Delivery
}

// apply brings the channel to the desired state. It runs in the writer's turn,
// after the settlements so far, and may be abandoned only by giving up.
func (s *session) apply(want State) error {
	idle := want.Paused || want.resting
	recall := idle || s.current.feed != nil && s.current.feed != want.feed
	s.current = want
	s.writer.setPrefetch(want.Prefetch)

	if old := s.subscription; old != nil {
		resized := !idle && old.prefetch != want.Prefetch
		// An auto-delete queue must never be without a subscription. Two at once
		// are as good, except for an exclusive consumer.
		if s.config.AutoDelete && resized && !s.config.Exclusive {
			if err := s.consume(want.Prefetch); err != nil {
				return err
			}
		}
		if s.subscription != old || !s.config.AutoDelete && (recall || resized) {
			if err := s.cancel(old); err != nil {
				return err
			}
		}
	}
	if recall {
		s.backlog = nil
		s.tracker.Recall()
		if err := s.writer.do(s.alive, func() error { return nil }); err != nil {
			return err
		}
	}
	if !idle && s.subscription == nil {
		return s.consume(want.Prefetch)
	}
	return nil
}

func (s *session) nextTag() string {
	s.consumes++
	return s.config.Tag + "#" + strconv.Itoa(s.consumes)
}

func (s *session) consume(prefetch int) error {
	next := &subscription{tag: s.nextTag(), prefetch: prefetch}
	if err := s.writer.do(s.alive, func() error { return s.startConsuming(next) }); err != nil {
		return s.refusedConsume(err)
	}
	s.subscription = next
	return nil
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

// cancel ends a subscription, and moves what it had fetched to the backlog.
func (s *session) cancel(old *subscription) error {
	if s.subscription == old {
		s.subscription = nil
	}
	if err := s.writer.do(s.alive, func() error { return s.stopConsuming(old) }); err != nil {
		return err
	}
	keep := func(d amqp.Delivery) {
		if m := (&Message{Delivery: d}); s.fetch(m) {
			s.backlog = append(s.backlog, m)
		}
	}
	for d := range old.deliveries {
		// Where two subscriptions overlapped, the other has the tags in between.
		for s.subscription != nil && s.tracker.Next() < d.DeliveryTag {
			between, open := <-s.subscription.deliveries
			if !open {
				return errCancelled
			}
			keep(between)
		}
		keep(d)
	}
	return nil
}

// burst is how many settlement frames a quorum queue surely takes at once.
const burst = 16

// barrier makes sure that the settlements so far have reached the queue. On a
// quorum queue, closing a channel discards those that the broker has not passed
// on yet, and only a cancel waits for them. It runs in the writer's turn.
func (s *session) barrier() error {
	sub := s.subscription
	if sub == nil {
		if s.writer.unsynced <= burst {
			return nil
		}
		sub = &subscription{tag: s.nextTag(), prefetch: 1}
		if err := s.startConsuming(sub); err != nil {
			return err
		}
	}
	return s.stopConsuming(sub)
}
