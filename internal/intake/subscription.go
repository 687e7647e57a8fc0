package intake

import (
	"errors"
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

// errHandOver ends a session on a single-active-consumer queue. A cancel would
// activate the next consumer before the prefetched messages are back. Closing the
// channel does both at once, and so keeps their order.
var errHandOver = errors.New("handing over")

// apply brings the channel to the desired state.
func (s *session) apply(want State) error {
	idle := want.Paused || want.resting
	fedOut := s.current.feed != nil && s.current.feed != want.feed
	resized := s.subscription != nil && s.subscription.prefetch != want.Prefetch
	s.current = want
	s.writer.prefetch.Store(int64(want.Prefetch))
	if s.config.AutoDelete && s.subscription != nil {
		return s.applySubscribed(fedOut, resized)
	}

	if s.subscription != nil && (idle || fedOut || resized) {
		if s.config.SingleActive && s.tracker.SealIfIdle() {
			return errHandOver
		}
		if err := s.cancel(s.subscription); err != nil {
			return err
		}
	}
	if idle || fedOut || resized && s.config.SingleActive {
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

// applySubscribed is apply for an auto-delete queue, which must never be without
// a subscription. What was fetched from it stays here.
func (s *session) applySubscribed(fedOut, resized bool) error {
	if fedOut {
		s.backlog = s.tracker.Unseen()
	}
	old := s.subscription
	if !resized || s.config.Exclusive { // an exclusive consumer cannot overlap itself
		return nil
	}
	if err := s.consume(s.current.Prefetch); err != nil {
		return err
	}
	return s.cancel(old)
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
	if sub == nil || s.config.SingleActive { // see errHandOver
		if s.writer.unsynced <= burst || s.config.Exclusive { // only classic queues are exclusive
			return nil
		}
		sub = &subscription{tag: s.nextTag(), prefetch: 1}
		if err := s.startConsuming(sub); err != nil {
			return err
		}
	}
	return s.stopConsuming(sub)
}
