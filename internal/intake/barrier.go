package intake

import (
	"time"

	"github.com/pubsub/pubsub/internal/wait"
)

const (
	// burst is how many settlement frames a quorum queue surely takes at once.
	burst = 16
	// refillPatience bounds the wait for a queue to refill the prefetch window.
	refillPatience = time.Second
)

// barrier makes sure that the settlements so far have reached the queue: on a
// quorum queue, closing a channel discards those that the broker has not passed on
// yet. It runs in the writer's turn, just before the channel is closed.
//
// A change of subscriptions waits for them. It is a second subscription, and not a
// cancel, for the reasons at errHandOver. That one takes a message out of its order
// if the queue has any, but then a refilled window is proof enough.
func (s *session) barrier() error {
	if s.writer.unsynced <= burst || s.config.Exclusive || s.refilled() { // only classic queues are exclusive
		return nil
	}
	return s.startConsuming(&subscription{tag: s.nextTag(), prefetch: 1})
}

// refilled waits for the queue to fill the prefetch window again, which it does
// only for settlements that it has. It reports false if the queue runs empty first.
func (s *session) refilled() bool {
	sub := s.subscription
	if sub == nil || sub.prefetch == 0 {
		return false
	}
	for deadline := time.Now().Add(refillPatience); time.Now().Before(deadline); {
		select {
		case d, open := <-sub.deliveries:
			if !open {
				return false
			}
			m := &Message{Delivery: d}
			s.tracker.Add(&m.entry, m, d.DeliveryTag)
			continue
		default:
		}
		if s.tracker.Count(func(m *Message) bool { return m.Delivery.ConsumerTag == sub.tag }) >= sub.prefetch {
			// A window that has only been filled once says nothing about an earlier subscription's.
			return s.tracker.Next()-sub.firstTag > uint64(2*sub.prefetch) || s.consumes == 1
		}
		queue, err := s.ch.QueueDeclarePassive(s.queue, false, false, false, false, nil)
		if err != nil || queue.Messages == 0 || wait.Sleep(s.ctx, time.Millisecond) != nil {
			return false
		}
	}
	return false
}
