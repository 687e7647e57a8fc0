// Package dedupe makes work that is delivered more than once take effect once.
//
// A [Guard] runs a function once for each key, and keeps the keys in a [Store]: memory, SQL,
// or Redis (package redisstore). It fits any effect and any broker, but a worker that dies
// between the effect and the record of it leaves the work to be done again.
//
// An [Inbox] closes that gap for effects in a SQL database, by writing the record in the same
// transaction.
package dedupe

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/samber/mo"

	"github.com/pubsub/pubsub/internal/wait"
)

// With each of these errors the work may still be undone, through no fault of the message:
// do not acknowledge it, and try again later.
var (
	// ErrBusy means that another worker held the key for the whole wait.
	ErrBusy = errors.New("dedupe: another worker holds the key")
	// ErrUnavailable means that the store or database failed. The error also matches its cause.
	ErrUnavailable = errors.New("dedupe: the store is unavailable")
	// ErrLeaseLost means that the lease lapsed while the function ran. It is also the
	// [context.Cause] of the function's context.
	ErrLeaseLost = errors.New("dedupe: the lease was lost")
)

const (
	defaultPrefix    = "pubsub:dedupe:"
	defaultLease     = 30 * time.Second
	defaultWait      = time.Second
	defaultPostpone  = 2 * time.Second
	defaultRetention = 72 * time.Hour
)

// Options configures a Guard. The zero value is a guard for one process.
type Options struct {
	// Store keeps the keys. Default: a MemoryStore of 100,000 keys.
	Store Store
	// Prefix goes before every key, to keep apart the applications or virtual hosts that
	// share a store. Default "pubsub:dedupe:".
	Prefix mo.Option[string]
	// Lease is how long a claim outlasts a dead worker. It is renewed at every third of its
	// length, so it does not limit how long the work takes. Default 30 s.
	Lease time.Duration
	// Wait is how long to keep asking while the key is busy or the store fails. Default 1 s.
	Wait mo.Option[time.Duration]
	// Postpone is how long Middleware then puts the message off. Default 2 s.
	Postpone time.Duration
	// Retention is how long a key stays done. Default 3 days.
	Retention time.Duration
	// Logger hears of store failures and lost leases. Default slog.Default().
	Logger *slog.Logger
}

// Guard runs work once for each key. It is safe for concurrent use and needs no closing.
type Guard struct {
	store                            Store
	prefix                           string
	lease, wait, postpone, retention time.Duration
	monitor                          *monitor
}

// New returns a Guard.
func New(opts Options) (*Guard, error) {
	g := &Guard{
		store:     opts.Store,
		prefix:    opts.Prefix.OrElse(defaultPrefix),
		lease:     cmp.Or(opts.Lease, defaultLease),
		wait:      opts.Wait.OrElse(defaultWait),
		postpone:  cmp.Or(opts.Postpone, defaultPostpone),
		retention: cmp.Or(opts.Retention, defaultRetention),
		monitor:   newMonitor(opts.Logger),
	}
	err := errors.Join(
		atLeast("Lease", g.lease, time.Millisecond),
		atLeast("Wait", g.wait, 0),
		atLeast("Postpone", g.postpone, time.Millisecond),
		atLeast("Retention", g.retention, time.Millisecond),
	)
	if err != nil {
		return nil, err
	}
	if g.store == nil {
		g.store = NewMemoryStore(0)
	}
	return g, nil
}

func atLeast(option string, d, least time.Duration) error {
	if d < least {
		return fmt.Errorf("dedupe: %s is %v: it must be at least %v", option, d, least)
	}
	return nil
}

// Stats returns the guard's counters.
func (g *Guard) Stats() Stats { return g.monitor.stats() }

// Do runs fn unless it has already succeeded for key. An empty key always runs.
//
// nil means that the work is done, now or earlier. If fn fails or panics, the key is freed and
// Do does the same. Any other error matches ErrBusy, ErrUnavailable, ErrLeaseLost or ctx's error.
//
// fn's outcome is recorded even if ctx has ended, for which Do stays up to 50 ms more. If the
// store does not take it at once, the guard keeps trying in the background for one lease.
func (g *Guard) Do(ctx context.Context, key string, fn func(context.Context) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if key == "" {
		g.monitor.unkeyed.Add(1)
		return fn(ctx)
	}
	c := &claim{guard: g, key: g.prefix + key, owner: rand.Text()}
	state, err := g.acquire(ctx, c)
	switch {
	case err != nil:
		return err
	case state == Done:
		g.monitor.duplicates.Add(1)
		return nil
	}
	g.monitor.ran.Add(1)
	return c.run(ctx, fn)
}

// acquire asks until the answer is Yours or Done, or the wait is over.
func (g *Guard) acquire(ctx context.Context, c *claim) (State, error) {
	giveUp := time.Now().Add(g.wait)
	pause := wait.Growing(5*time.Millisecond, 200*time.Millisecond)
	for {
		state, err := c.ask(ctx)
		if err == nil && state != Busy {
			g.monitor.store.Set(nil)
			return state, nil
		}
		if left := time.Until(giveUp); left > 0 && wait.Sleep(ctx, min(pause.NextBackOff(), left)) == nil {
			continue
		}
		if err == nil {
			g.monitor.busy.Add(1)
			return 0, errors.Join(ErrBusy, ctx.Err())
		}
		// The claim may have landed though its answer did not. Left there, it would hold up
		// the next delivery for a whole lease.
		go func() { _ = c.record(context.WithoutCancel(ctx), false) }()
		return 0, g.monitor.unavailable(ctx, err)
	}
}
