// Package ladder holds messages on the broker for a chosen time, with no plugin.
//
// Only the head of a queue can expire, so every waiting queue, or rung, has one
// fixed TTL, and a long delay never holds up a short one. A delay waits in one
// rung for each non-zero decimal digit: 12 s in the 10 s rung, then the 2 s one.
//
// Each decade has a headers exchange, which routes on that decade's digit to a
// rung, or else, through its alternate exchange, to the decade below. A rung
// dead-letters to the decade below. Below the last decade, a fanout exchange is
// bound to the target. The routing key is never touched.
package ladder

import (
	"iter"
	"strconv"
	"time"

	"github.com/pubsub/pubsub/internal/message"
)

const (
	// Tick is the finest step of a delay.
	Tick = 10 * time.Millisecond
	// MaxDelay is the longest delay.
	MaxDelay = message.MaxTTL
	decades  = 11 // enough for MaxDelay
)

// Round returns the delay that the ladder gives for d: rounded up to two
// significant digits, but no finer than a Tick and no coarser than a second.
// It clamps d to between zero and MaxDelay.
func Round(d time.Duration) time.Duration {
	d = min(max(d, 0), MaxDelay)
	step := Tick
	for step < time.Second && d > 100*step {
		step *= 10
	}
	return (d + step - 1).Truncate(step)
}

// rung is one waiting queue.
type rung struct{ decade, digit int }

func unit(decade int) time.Duration {
	d := Tick
	for range decade {
		d *= 10
	}
	return d
}

func (r rung) ttl() time.Duration { return time.Duration(r.digit) * unit(r.decade) }

// rungs yields the rungs of a rounded delay, the shortest first.
func rungs(d time.Duration) iter.Seq[rung] {
	return func(yield func(rung) bool) {
		for decade, ticks := 0, d/Tick; ticks > 0; decade, ticks = decade+1, ticks/10 {
			if digit := int(ticks % 10); digit != 0 && !yield(rung{decade, digit}) {
				return
			}
		}
	}
}

// topDecade returns the decade at which a rounded delay enters, or -1 for zero.
func topDecade(d time.Duration) int {
	top := -1
	for r := range rungs(d) {
		top = r.decade
	}
	return top
}

func label(d time.Duration) string {
	if d < time.Second {
		return strconv.FormatInt(d.Milliseconds(), 10) + "ms"
	}
	return strconv.FormatInt(int64(d/time.Second), 10) + "s"
}
