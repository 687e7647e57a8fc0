package intake

import (
	"errors"
	"fmt"
	"runtime/debug"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/mo"

	"github.com/pubsub/pubsub/internal/envelope"
	"github.com/pubsub/pubsub/internal/settle"
	"github.com/pubsub/pubsub/internal/wait"
)

// Kind is what the application wants done with a delivery.
type Kind uint8

// The kinds of Verdict.
const (
	Ack        Kind = iota
	Requeue         // give it back now
	Retry           // ask the strategy
	Postpone        // give it back later, at no cost in attempts
	DeadLetter      // give up
)

// Verdict is the application's decision about a delivery.
type Verdict struct {
	Kind  Kind
	Delay mo.Option[time.Duration] // for Retry it overrides the strategy's
	Cause error
}

// Rejection is the verdict of a Nack or Reject.
func Rejection(requeue bool) Verdict {
	if requeue {
		return Verdict{Kind: Requeue}
	}
	return Verdict{Kind: Retry}
}

// Outcome is what became of a delivery.
type Outcome uint8

// The outcomes.
const (
	Acked Outcome = iota
	Requeued
	Retried
	Postponed
	DeadLettered
	Discarded
	Stale
)

// Strategy returns the delay before the next attempt, or false to give up.
// chosen says that the application has named the delay itself.
type Strategy func(d *amqp.Delivery, attempts int, chosen bool) (time.Duration, bool)

var errRejected = errors.New("rejected by the consumer")

// failure is why a message was given up. Its text is made only if it is logged.
type failure struct {
	id    string
	cause error
}

func (f failure) Error() string { return fmt.Sprintf("message %q: %.1000v", f.id, f.cause) }

// Settle carries out a verdict. Where that takes a copy, it returns as soon as
// the copy is under way, and the original is acknowledged once that is stored.
func (m *Message) Settle(v Verdict) error {
	s := m.session
	m.received()
	if s.ch.IsClosed() {
		s.revoke()
	}
	if v.Kind == Ack || v.Kind == Requeue {
		verb, outcome := settle.Ack, Acked
		if v.Kind == Requeue {
			verb, outcome = settle.Requeue, Requeued
		}
		load, err := s.tracker.Settle(&m.entry, verb)
		if err == nil {
			s.writer.notify(load)
			m.conclude(outcome, v.Cause)
		}
		return err
	}
	if err := s.tracker.Claim(&m.entry); err != nil {
		return err
	}
	// The outcome is reported before the copy can complete a shutdown.
	outcome, delay, cause := m.judge(v)
	m.conclude(outcome, cause)
	if outcome == DeadLettered || outcome == Discarded {
		s.givenUp.Set(failure{m.Delivery.MessageId, cause})
	}
	switch store := s.config.Store; {
	case outcome == Retried:
		m.retry(delay, m.attempts+1)
	case outcome == Postponed && store.Ladder != nil:
		m.retry(delay, m.attempts)
	case outcome == Postponed:
		go m.holdThenRequeue(delay)
	case outcome == DeadLettered:
		store.put(m, store.deadLetter(m, cause))
	default:
		m.finish(settle.Discard)
	}
	return nil
}

func (m *Message) judge(v Verdict) (outcome Outcome, delay time.Duration, cause error) {
	delay, cause = v.Delay.OrEmpty(), v.Cause
	if v.Kind == Postpone {
		return Postponed, delay, cause
	}
	if cause == nil {
		cause = errRejected
	}
	if v.Kind == Retry && v.Delay.IsPresent() && m.session.config.Strategy == nil {
		cause = fmt.Errorf("%w (a retry was asked for, but the consumer has no RetryStrategy)", cause)
	}
	if v.Kind == Retry && m.session.config.Strategy != nil && m.attempts < envelope.MaxAttempts {
		next, again, err := m.askStrategy(v.Delay.IsPresent())
		if again {
			return Retried, v.Delay.OrElse(next), cause
		}
		if err != nil {
			cause = fmt.Errorf("%w; %w", err, cause)
		}
	}
	if m.session.config.Store.DeadLetters == nil {
		return Discarded, 0, cause
	}
	return DeadLettered, 0, cause
}

func (m *Message) askStrategy(chosen bool) (delay time.Duration, again bool, err error) {
	config := &m.session.config
	defer func() {
		if r := recover(); r != nil {
			err = fmt.Errorf("the retry strategy panicked: %v", r)
			config.Log.Error("pubsub: the retry strategy panicked", "panic", r, "stack", string(debug.Stack()))
		}
	}()
	d := m.Delivery // the strategy may not change the copy
	delay, again = config.Strategy(&d, m.attempts, chosen)
	return delay, again, nil
}

func (m *Message) retry(delay time.Duration, attempts int) {
	store := m.session.config.Store
	c := store.retry(m, delay, attempts)
	if tx := m.session.writer.tx; tx != nil && store.trusted() {
		tx.stage(m, c)
		m.session.writer.notify(m.session.writer.load())
	} else {
		store.put(m, c)
	}
}

// holdThenRequeue postpones a message from a queue that can have no ladder.
func (m *Message) holdThenRequeue(delay time.Duration) {
	ctx, cancel := wait.Either(m.session.ctx, m.session.open)
	defer cancel()
	_ = wait.Sleep(ctx, delay)
	m.finish(settle.Requeue)
}
