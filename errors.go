package pubsub

import (
	"fmt"

	"github.com/samber/lo"

	"github.com/pubsub/pubsub/internal/errs"
)

// A failed publish matches, with errors.Is, what became of the message. It also
// matches its cause, such as context.DeadlineExceeded or ErrClosed.
var (
	// ErrNotSent means that the message was not sent, and never will be.
	ErrNotSent = errs.ErrNotSent
	// ErrUnconfirmed means that the broker may or may not have the message. If a
	// lost first write was followed by a refused second one, the error matches
	// ErrUnroutable or ErrRefused as well.
	ErrUnconfirmed = errs.ErrUnconfirmed
	// ErrUnroutable means that the message reached no queue.
	ErrUnroutable = errs.ErrUnroutable
	// ErrRefused means that the broker said no: a queue is full, the exchange is
	// missing, or a permission is. Other queues may have taken the message.
	ErrRefused = errs.ErrRefused
	// ErrInvalidMessage means that the message cannot be sent as it is.
	ErrInvalidMessage = errs.ErrInvalidMessage
)

var (
	// ErrClosed means that the Connection, Producer or Consumer is closed or closing.
	ErrClosed = errs.ErrClosed
	// ErrAlreadySettled means that the delivery, or a copy of it, was settled before.
	ErrAlreadySettled = errs.ErrAlreadySettled
	// ErrStaleDelivery means that the delivery's channel has gone. The broker
	// delivers the message again.
	ErrStaleDelivery = errs.ErrStaleDelivery
)

// BatchError is the result of a PublishBatch in which some messages failed.
// errors.Is matches the error of any of them.
type BatchError struct {
	// Errors has one entry for each message, in order. A nil entry is a success.
	Errors []error
}

func (e *BatchError) Error() string {
	first, index, found := lo.FindIndexOf(e.Errors, func(err error) bool { return err != nil })
	if !found {
		return "pubsub: no message of the batch failed"
	}
	return fmt.Sprintf("%v (message %d; %d of %d failed)", first, index, len(e.Unwrap()), len(e.Errors))
}

// Unwrap returns the errors that are not nil.
func (e *BatchError) Unwrap() []error {
	return lo.Filter(e.Errors, func(err error, _ int) bool { return err != nil })
}

// subject is the connection, producer or consumer that an error is about.
type subject struct{ kind, name string }

func (s subject) wrap(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("pubsub: %s %q: %w", s.kind, s.name, err)
}

// inField names the option that an error is about.
func inField(field string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", field, err)
}

// notNegative returns an error that names field if value is below zero.
func notNegative[T ~int | ~int64](field string, value T) error {
	if value < 0 {
		return fmt.Errorf("%s is %v, and must not be negative", field, value)
	}
	return nil
}
