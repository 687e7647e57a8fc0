package pubsub

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v4"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"

	"github.com/pubsub/pubsub/internal/intake"
)

// RetryStrategy decides when a rejected message comes back.
//
// The broker holds the message, so a retry survives restarts. It is never early.
// A delay is rounded up to two significant digits, but to no finer than 10 ms and
// no coarser than 1 s, and is at most MaxDelay.
type RetryStrategy interface {
	// NextBackOff returns the delay for a message that has been retried attempts
	// times so far, or false to give up. It is called concurrently, and must not
	// change msg. A panic dead-letters the message.
	NextBackOff(msg *amqp.Delivery, attempts int) (time.Duration, bool)
}

// RetryStrategyFunc makes a function a RetryStrategy.
type RetryStrategyFunc func(msg *amqp.Delivery, attempts int) (time.Duration, bool)

// NextBackOff calls f.
func (f RetryStrategyFunc) NextBackOff(msg *amqp.Delivery, attempts int) (time.Duration, bool) {
	return f(msg, attempts)
}

// RetryForever is the number of retries that never runs out.
const RetryForever = math.MaxInt

// NewConstantRetryStrategy retries up to maxRetry times, each after interval.
func NewConstantRetryStrategy(maxRetry int, interval time.Duration) RetryStrategy {
	s := newSchedule(maxRetry, func(int) (time.Duration, bool) { return interval, true })
	s.err = cmp.Or(s.err, checkDelay("interval", interval))
	return s
}

// NewExponentialRetryStrategy retries up to maxRetry times: after initial, and
// then each time multiplier times as long. For a cap or jitter, see
// NewBackOffRetryStrategy.
func NewExponentialRetryStrategy(maxRetry int, initial time.Duration, multiplier float64) RetryStrategy {
	s := newSchedule(maxRetry, func(attempts int) (time.Duration, bool) {
		growth := min(math.Pow(multiplier, float64(attempts)), float64(MaxDelay))
		return time.Duration(min(math.Round(float64(initial)*growth), float64(MaxDelay))), true
	})
	s.err = cmp.Or(s.err, checkDelay("initial", initial))
	if !(multiplier >= 1) || math.IsInf(multiplier, 0) {
		s.err = fmt.Errorf("multiplier is %v, and must be at least 1", multiplier)
	}
	return s
}

// NewLazyRetryStrategy leaves each delay to the application. RejectWithRetry and
// RetryAfter retry up to maxRetry times. Reject and a plain error dead-letter.
func NewLazyRetryStrategy(maxRetry int) RetryStrategy {
	s := newSchedule(maxRetry, func(int) (time.Duration, bool) { return 0, false })
	s.lazy = true
	return s
}

// RetryStep is a number of retries with one delay.
type RetryStep struct {
	// Times is at least 1. In the last step it can be RetryForever.
	Times int
	Delay time.Duration
}

// NewSteppedRetryStrategy goes through steps in order, and then gives up.
func NewSteppedRetryStrategy(steps ...RetryStep) RetryStrategy {
	steps = slices.Clone(steps)
	s := newSchedule(RetryForever, func(attempts int) (time.Duration, bool) {
		for _, step := range steps {
			if attempts < step.Times {
				return step.Delay, true
			}
			attempts -= step.Times
		}
		return 0, false
	})
	s.known = lo.Map(steps, func(step RetryStep, _ int) time.Duration { return step.Delay })
	if len(steps) == 0 {
		s.err = errors.New("there are no steps")
	}
	for i, step := range steps {
		s.err = cmp.Or(s.err, checkDelay(fmt.Sprintf("steps[%d].Delay", i), step.Delay))
		if step.Times < 1 || step.Times == RetryForever && i < len(steps)-1 {
			s.err = fmt.Errorf("steps[%d].Times must be at least 1, and RetryForever only in the last step", i)
		}
	}
	return s
}

// maxReplay bounds the work for an attempts count that a message merely claims.
const maxReplay = 100_000

// NewBackOffRetryStrategy takes its delays from a backoff.BackOff, for up to
// maxRetry retries or until that says backoff.Stop.
//
// A message can come back to any process, so for each decision newBackOff makes a
// new BackOff, which is stepped to the message's attempt, up to the 100,000th.
// Its MaxElapsedTime therefore does not measure the message's age.
func NewBackOffRetryStrategy(maxRetry int, newBackOff func() backoff.BackOff) RetryStrategy {
	s := newSchedule(maxRetry, func(attempts int) (time.Duration, bool) {
		b := newBackOff()
		b.Reset()
		delay := b.NextBackOff()
		for i := 0; i < min(attempts, maxReplay) && delay != backoff.Stop; i++ {
			delay = b.NextBackOff()
		}
		return max(delay, 0), delay != backoff.Stop
	})
	s.known = []time.Duration{} // they may be random
	if newBackOff == nil {
		s.err = errors.New("newBackOff is nil")
	}
	return s
}

// schedule is a strategy that depends only on the number of attempts.
type schedule struct {
	maxRetry int
	delay    func(attempts int) (time.Duration, bool)
	lazy     bool
	known    []time.Duration // the delays to prepare for; nil means the first few
	err      error           // a bad argument, for NewConsumer to report
}

func newSchedule(maxRetry int, delay func(int) (time.Duration, bool)) *schedule {
	s := &schedule{maxRetry: maxRetry, delay: delay}
	if maxRetry < 0 {
		s.err = fmt.Errorf("maxRetry is %d: for no limit, use RetryForever", maxRetry)
	}
	return s
}

func (s *schedule) NextBackOff(_ *amqp.Delivery, attempts int) (time.Duration, bool) {
	if s.err != nil || attempts >= s.maxRetry {
		return 0, false
	}
	return s.delay(max(attempts, 0))
}

func checkStrategy(strategy RetryStrategy) error {
	switch s := strategy.(type) {
	case *schedule:
		return s.err
	case RetryStrategyFunc:
		if s == nil {
			return errors.New("the function is nil")
		}
	}
	return nil
}

// preparedAttempts is for how many attempts the waiting queues are declared at
// the start. Later ones are declared when a message first gets that far.
const preparedAttempts = 10

// knownDelays returns the delays to prepare for. With any strategy they include
// zero, which shows at the start whether a ladder may be declared.
func knownDelays(strategy RetryStrategy) []time.Duration {
	if strategy == nil {
		return nil
	}
	delays := []time.Duration{0}
	if s, ok := strategy.(*schedule); ok && s.known != nil {
		delays = append(delays, s.known...)
	} else if ok {
		delays = append(delays, lo.FilterMap(lo.Range(preparedAttempts), func(attempts, _ int) (time.Duration, bool) {
			return s.NextBackOff(nil, attempts)
		})...)
	}
	return lo.Uniq(delays)
}

func adaptStrategy(strategy RetryStrategy) intake.Strategy {
	if strategy == nil {
		return nil
	}
	if s, ok := strategy.(*schedule); ok && s.lazy {
		return func(_ *amqp.Delivery, attempts int, chosen bool) (time.Duration, bool) {
			return 0, chosen && attempts < s.maxRetry
		}
	}
	return func(d *amqp.Delivery, attempts int, _ bool) (time.Duration, bool) {
		return strategy.NextBackOff(d, attempts)
	}
}
