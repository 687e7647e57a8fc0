package pubsub_test

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
)

// schedule returns a strategy's first delays, until it gives up.
func schedule(s pubsub.RetryStrategy, limit int) (delays []time.Duration) {
	for attempts := range limit {
		delay, again := s.NextBackOff(nil, attempts)
		if !again {
			break
		}
		delays = append(delays, delay)
	}
	return delays
}

func TestStrategiesGiveTheirSchedules(t *testing.T) {
	const s = time.Second
	capped := func() backoff.BackOff {
		return backoff.NewExponentialBackOff(backoff.WithInitialInterval(s), backoff.WithMultiplier(3), backoff.WithRandomizationFactor(0), backoff.WithMaxInterval(5*s))
	}
	for name, tc := range map[string]struct {
		strategy pubsub.RetryStrategy
		want     []time.Duration
	}{
		"constant":    {pubsub.NewConstantRetryStrategy(2, s), []time.Duration{s, s}},
		"no retries":  {pubsub.NewConstantRetryStrategy(0, s), nil},
		"exponential": {pubsub.NewExponentialRetryStrategy(3, 3*s, 2), []time.Duration{3 * s, 6 * s, 12 * s}},
		"lazy":        {pubsub.NewLazyRetryStrategy(3), nil},
		"capped":      {pubsub.NewBackOffRetryStrategy(4, capped), []time.Duration{s, 3 * s, 5 * s, 5 * s}},
		"stepped": {
			pubsub.NewSteppedRetryStrategy(pubsub.RetryStep{Times: 3, Delay: s}, pubsub.RetryStep{Times: pubsub.RetryForever, Delay: time.Minute}),
			[]time.Duration{s, s, s, time.Minute, time.Minute, time.Minute},
		},
	} {
		testkit.Equal(t, name, schedule(tc.strategy, 6), tc.want)
	}
}

func TestExponentialDelaysNeverShrinkOrOverflow(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 300 {
		initial, multiplier := time.Duration(random.Int64N(int64(time.Hour)))*time.Duration(random.IntN(2)), math.Exp(random.Float64()*20)
		strategy := pubsub.NewExponentialRetryStrategy(pubsub.RetryForever, initial, multiplier)
		last := initial
		for attempts := 0; attempts < math.MaxInt32/2; attempts += 1 + attempts {
			delay, again := strategy.NextBackOff(nil, attempts)
			if !again || delay < last || delay > pubsub.MaxDelay {
				t.Fatalf("%v times %v: attempt %d waits %v, after %v", initial, multiplier, attempts, delay, last)
			}
			last = delay
		}
	}
}
