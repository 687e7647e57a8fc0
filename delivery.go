package pubsub

import (
	"context"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/mo"

	"github.com/pubsub/pubsub/internal/intake"
)

// Delivery is a message from a Consumer. A retried, deferred or delayed message
// shows its original exchange, routing key, properties and headers.
//
// Settle it with one of the methods below, or as in amqp091-go:
//
//   - Ack removes it from the queue.
//   - Reject(false) and Nack(_, false) ask the RetryStrategy, and dead-letter the
//     message if that gives up or there is none.
//   - With requeue set, they put it back at once, and spend no attempt.
//   - With multiple set, Ack and Nack do the same to every older delivery that is
//     handed out and unsettled.
//
// Settling never waits for the network. A retry or dead letter is a copy that
// shares the Body, so do not change that.
//
// A delivery settles once, even through a copy of the value: again is
// ErrAlreadySettled. After its channel has gone it is ErrStaleDelivery, and the
// broker delivers the message again.
type Delivery struct {
	amqp.Delivery // its Acknowledger holds the state that all copies share
}

// RejectWithRetry is Reject(false) with the caller's delay in place of the
// strategy's. It spends an attempt, and dead-letters the message if the strategy
// has none left.
func (d Delivery) RejectWithRetry(after time.Duration) error {
	return d.settle(intake.Verdict{Kind: intake.Retry, Delay: mo.Some(after)})
}

// DeadLetter gives the message up without a retry. The dead letter keeps the
// first kilobyte of the cause's text.
func (d Delivery) DeadLetter(cause error) error {
	return d.settle(intake.Verdict{Kind: intake.DeadLetter, Cause: cause})
}

// Settle settles the delivery as if a Handler had returned result. Unlike
// Reject, it lets the cause reach the dead letter.
func (d Delivery) Settle(result error) error { return d.settle(verdictOf(result)) }

func (d Delivery) settle(v intake.Verdict) error {
	if s, ok := d.Acknowledger.(intake.Settler); ok {
		return s.Settle(v)
	}
	if v.Kind == intake.Ack {
		return d.Ack(false)
	}
	return d.Reject(v.Kind == intake.Postpone)
}

// Attempts returns how often the message has been retried: 0 on its first
// delivery. Redeliveries after a lost connection or a requeue do not count.
func (d Delivery) Attempts() int {
	if s, ok := d.Acknowledger.(intake.Settler); ok {
		return s.Attempts()
	}
	return 0
}

// Context ends when the delivery's channel has gone or the consumer has closed,
// so that it can no longer be settled. It carries what the Instrumentation added.
func (d Delivery) Context() context.Context {
	if s, ok := d.Acknowledger.(intake.Settler); ok {
		return s.Context()
	}
	return context.Background()
}

// Queue returns the name of the queue that the message came from.
func (d Delivery) Queue() string {
	if s, ok := d.Acknowledger.(intake.Settler); ok {
		return s.Queue()
	}
	return ""
}
