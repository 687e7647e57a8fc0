package dedupe

import (
	"context"
	"time"
)

// State is a Store's answer to a claim.
type State int

// The answers to a claim. The zero State is none of them.
const (
	// Yours means that the caller holds the lease and should do the work.
	Yours State = iota + 1
	// Busy means that another owner holds the lease, and may yet fail.
	Busy
	// Done means that the work has succeeded before.
	Done
)

// String returns "yours", "busy", "done" or "unknown".
func (s State) String() string {
	switch s {
	case Yours:
		return "yours"
	case Busy:
		return "busy"
	case Done:
		return "done"
	}
	return "unknown"
}

// Store keeps claims and the keys that are done. A key is free, held by one owner until its
// lease lapses, or done until its retention lapses.
//
// Keys are any bytes, of any length, and compare exactly. An owner is a token of at most 64
// ASCII characters. Durations are at least a millisecond. Each method is atomic, safe for
// concurrent use and safe to repeat, and returns when its context ends. Package dedupetest
// checks an implementation.
type Store interface {
	// Claim gives owner a lease on key, if key is free or already held by owner.
	Claim(ctx context.Context, key, owner string, lease time.Duration) (State, error)
	// Renew restarts the lease, and reports false if owner no longer holds it.
	Renew(ctx context.Context, key, owner string, lease time.Duration) (bool, error)
	// Complete marks key done, if it is held by owner or free. It leaves another's claim alone.
	Complete(ctx context.Context, key, owner string, retention time.Duration) error
	// Release frees key, if it is held by owner.
	Release(ctx context.Context, key, owner string) error
}
