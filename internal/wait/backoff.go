package wait

import (
	"time"

	"github.com/cenkalti/backoff/v4"
)

// Stable is how long a connection or channel must last for its loss to count
// as a new failure, with the back-off starting over.
const Stable = 500 * time.Millisecond

// Growing returns an endless back-off that doubles from about first, with
// jitter, and never exceeds limit.
func Growing(first, limit time.Duration) backoff.BackOff {
	return backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(first),
		backoff.WithMultiplier(2),
		backoff.WithRandomizationFactor(0.5),
		backoff.WithMaxInterval(limit*2/3), // jitter adds up to half
		backoff.WithMaxElapsedTime(0),
	)
}

// Recovery returns the back-off for getting something back that was lost: at
// once, then jittered up to 2 s, for ever.
func Recovery() backoff.BackOff {
	return &atOnce{BackOff: Growing(25*time.Millisecond, 2*time.Second)}
}

type atOnce struct {
	backoff.BackOff
	tried bool
}

func (b *atOnce) NextBackOff() time.Duration {
	if !b.tried {
		b.tried = true
		return 0
	}
	return b.BackOff.NextBackOff()
}

func (b *atOnce) Reset() {
	b.tried = false
	b.BackOff.Reset()
}
