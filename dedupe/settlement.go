package dedupe

import (
	"sync"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/intake"
)

// settlement stands between a handler and its delivery. A handler that rejects the delivery itself
// and returns nil has not succeeded: marking its key done would drop the retry as a duplicate.
// And one that acknowledges before its transaction commits would lose the message if that fails.
type settlement struct {
	target  amqp.Acknowledger
	holdAck bool

	mu       sync.Mutex // guards the rest
	settled  bool
	rejected bool
	held     func() error
	over     bool // the middleware has returned, so there is nothing left to wait for
}

// fullSettlement is a settlement for a Consumer's own delivery, which has more to offer.
type fullSettlement struct {
	*settlement
	delivery
}

// delivery is nested one level deeper than settlement's methods, so that those win.
type delivery struct{ intake.Settler }

// intercept returns msg with a settlement in front of it.
func intercept(msg pubsub.Delivery, holdAck bool) (pubsub.Delivery, *settlement) {
	s := &settlement{target: msg.Acknowledger, holdAck: holdAck}
	if full, ok := msg.Acknowledger.(intake.Settler); ok {
		msg.Acknowledger = fullSettlement{s, delivery{full}}
	} else if msg.Acknowledger != nil {
		msg.Acknowledger = s
	}
	return msg, s
}

func (s *settlement) Ack(tag uint64, multiple bool) error {
	return s.request(true, func() error { return s.target.Ack(tag, multiple) })
}

func (s *settlement) Nack(tag uint64, multiple, requeue bool) error {
	return s.request(false, func() error { return s.target.Nack(tag, multiple, requeue) })
}

func (s *settlement) Reject(tag uint64, requeue bool) error {
	return s.request(false, func() error { return s.target.Reject(tag, requeue) })
}

func (s fullSettlement) Settle(v intake.Verdict) error {
	return s.request(v.Kind == intake.Ack, func() error { return s.Settler.Settle(v) })
}

func (s *settlement) request(ack bool, settle func() error) error {
	s.mu.Lock()
	again, hold := s.settled, !s.over && (!ack || s.holdAck)
	if !again {
		s.settled, s.rejected = true, !ack
		if hold {
			s.held = settle
		}
	}
	s.mu.Unlock()
	switch {
	case again:
		return pubsub.ErrAlreadySettled
	case hold:
		return nil
	}
	return settle()
}

func (s *settlement) wasRejected() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.rejected
}

// release carries out what the handler asked for, if anything was held.
func (s *settlement) release() error {
	s.mu.Lock()
	held := s.held
	s.over = true
	s.mu.Unlock()
	if held == nil {
		return nil
	}
	return held()
}
