// Package errs holds the errors that several layers share. The root package
// exports and documents the sentinels.
package errs

import (
	"errors"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"
)

// The sentinels that callers match with errors.Is.
var (
	ErrClosed         = errors.New("closed")
	ErrNotSent        = errors.New("message not sent")
	ErrUnconfirmed    = errors.New("message sent but not confirmed")
	ErrUnroutable     = errors.New("message reached no queue")
	ErrRefused        = errors.New("message refused by the broker")
	ErrInvalidMessage = errors.New("invalid message")
	ErrAlreadySettled = errors.New("delivery already settled")
	ErrStaleDelivery  = errors.New("delivery is stale: the broker will deliver it again")
)

// Refusal is the broker's no to a request. Unlike a lost connection, it will
// be the same the next time unless somebody changes something.
type Refusal struct {
	What string // the object and what is wrong with it
	Cure string // what to change; may be empty
	Err  *amqp.Error
}

func (r *Refusal) Error() string {
	text := r.What
	if r.Cure != "" {
		text += ": " + r.Cure
	}
	return fmt.Sprintf("%s (the broker said %q)", text, r.Err.Reason)
}

func (r *Refusal) Unwrap() error { return r.Err }

// IsRefusal reports whether err holds a Refusal.
func IsRefusal(err error) bool {
	_, ok := errors.AsType[*Refusal](err)
	return ok
}

// ChannelException returns the error with which the broker closed one channel
// over a request, or nil if err is anything else.
func ChannelException(err error) *amqp.Error {
	if e, ok := errors.AsType[*amqp.Error](err); ok && e != nil && e.Server && e.Recover {
		return e
	}
	return nil
}

// HasCode reports whether err holds a channel exception with that reply code.
func HasCode(err error, code int) bool {
	e := ChannelException(err)
	return e != nil && e.Code == code
}

// WithCause adds to err, typically a context's, the failure that was being
// waited out, if there was one.
func WithCause(err, cause error) error {
	if cause == nil {
		return err
	}
	return fmt.Errorf("%w: last cause: %w", err, cause)
}
