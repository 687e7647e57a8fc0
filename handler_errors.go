package pubsub

import (
	"errors"
	"fmt"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/samber/mo"

	"github.com/pubsub/pubsub/internal/intake"
)

// Permanent marks a handler's error as one that no retry can mend, so that the
// message is dead-lettered at once. It is backoff.Permanent, and returns nil for nil.
func Permanent(err error) error { return backoff.Permanent(err) }

// RetryAfter makes a handler's error retry after d in place of the strategy's
// delay. It spends an attempt, and dead-letters the message if none is left.
func RetryAfter(err error, d time.Duration) error {
	if err == nil {
		err = fmt.Errorf("asked to retry after %v", d)
	}
	return &delayedError{err, intake.Retry, d}
}

// Postpone returns an error that makes the message come back after d. It spends
// no attempt, and needs no RetryStrategy. On a queue that is not durable and named,
// the consumer holds the message for d and then requeues it.
func Postpone(d time.Duration) error {
	return &delayedError{fmt.Errorf("postponed for %v", d), intake.Postpone, d}
}

type delayedError struct {
	error
	kind  intake.Kind
	delay time.Duration
}

func (e *delayedError) Unwrap() error { return e.error }

// verdictOf says what a handler's result asks for. The marks are found through
// any wrapping, and Permanent wins over the others.
func verdictOf(err error) (v intake.Verdict) {
	if err == nil {
		return intake.Verdict{Kind: intake.Ack}
	}
	// A nil pointer in an error is a common slip, and its methods may panic.
	defer func() {
		if r := recover(); r != nil {
			v = intake.Verdict{Kind: intake.Retry, Cause: fmt.Errorf("a %T that panics when used: %v", err, r)}
		}
	}()
	_ = err.Error()
	if _, permanent := errors.AsType[*backoff.PermanentError](err); permanent {
		return intake.Verdict{Kind: intake.DeadLetter, Cause: err}
	}
	if delayed, ok := errors.AsType[*delayedError](err); ok {
		return intake.Verdict{Kind: delayed.kind, Delay: mo.Some(delayed.delay), Cause: err}
	}
	return intake.Verdict{Kind: intake.Retry, Cause: err}
}
