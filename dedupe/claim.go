package dedupe

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/pubsub/pubsub/internal/linger"
	"github.com/pubsub/pubsub/internal/wait"
)

// recordGrace is how long Do outstays its context to record an outcome.
const recordGrace = 50 * time.Millisecond

// claim is one call's hold on a key.
type claim struct {
	guard      *Guard
	key, owner string
	// asked is when the claim was sent. The store starts the lease later, so counting from
	// here the worker gives up before anyone else can get the key.
	asked time.Time
}

// beat is the time between renewals, and the most that one call to the store may take.
func (c *claim) beat() time.Duration { return c.guard.lease / 3 }

func (c *claim) ask(ctx context.Context) (State, error) {
	ctx, cancel := context.WithTimeout(ctx, c.beat())
	defer cancel()
	c.asked = time.Now()
	state, err := c.guard.store.Claim(ctx, c.key, c.owner, c.guard.lease)
	if err == nil && state != Yours && state != Busy && state != Done {
		err = fmt.Errorf("%T answered a claim with state %d", c.guard.store, state)
	}
	return state, err
}

// run calls fn under the lease and records how it ended, also if that is by a panic.
func (c *claim) run(ctx context.Context, fn func(context.Context) error) error {
	work, lose := context.WithCancelCause(ctx)
	defer lose(nil)
	release := c.hold(context.WithoutCancel(ctx), lose)
	succeeded := false
	defer func() {
		release()
		c.finish(ctx, succeeded)
	}()

	err := fn(work)
	succeeded = err == nil
	if errors.Is(context.Cause(work), ErrLeaseLost) {
		c.guard.monitor.leasesLost.Add(1)
		c.guard.monitor.lease.Set(ErrLeaseLost)
		if err != nil {
			return fmt.Errorf("%w: %w", ErrLeaseLost, err)
		}
	}
	return err
}

// hold keeps the lease until release is called, which may be after the caller's context has
// ended: a function that is slow to stop must still keep others out. Work that takes less than
// a beat costs two timers and no goroutine.
func (c *claim) hold(ctx context.Context, lose context.CancelCauseFunc) (release func()) {
	ctx, stop := context.WithCancel(ctx)
	lapse := time.AfterFunc(time.Until(c.asked.Add(c.guard.lease)), func() { lose(ErrLeaseLost) })
	renewer := time.AfterFunc(time.Until(c.asked.Add(c.beat())), func() {
		defer lapse.Stop()
		for {
			sent := time.Now()
			held, err := c.renew(ctx)
			next := c.beat()
			switch {
			case ctx.Err() != nil:
				return
			case err != nil:
				c.guard.monitor.failed(fmt.Errorf("renew a lease: %w", err))
				next /= 10
			case !held:
				lose(ErrLeaseLost)
				return
			default:
				lapse.Reset(time.Until(sent.Add(c.guard.lease)))
			}
			if wait.Sleep(ctx, time.Until(sent.Add(next))) != nil {
				return
			}
		}
	})
	return func() {
		stop()
		renewer.Stop()
		lapse.Stop()
	}
}

func (c *claim) renew(ctx context.Context) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, c.beat())
	defer cancel()
	return c.guard.store.Renew(ctx, c.key, c.owner, c.guard.lease)
}

// finish records the outcome. A context often ends because the link to the broker broke, which
// is just when a second delivery is coming, so the record does not depend on ctx. Only the first
// try is waited for: after a success, a prompt acknowledgement is the best defence that is left.
func (c *claim) finish(ctx context.Context, succeeded bool) {
	patience, stop := linger.After(ctx, recordGrace)
	defer stop()
	go func() {
		defer stop()
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), c.guard.lease)
		defer cancel()
		tries := backoff.WithContext(wait.Growing(10*time.Millisecond, time.Second), ctx)
		_ = backoff.Retry(func() error { // each failure is counted and logged
			defer stop()
			err := c.record(ctx, succeeded)
			if err != nil {
				c.guard.monitor.failed(fmt.Errorf("record an outcome: %w", err))
			}
			return err
		}, tries)
	}()
	<-patience.Done()
}

func (c *claim) record(ctx context.Context, succeeded bool) error {
	ctx, cancel := context.WithTimeout(ctx, c.beat())
	defer cancel()
	if succeeded {
		return c.guard.store.Complete(ctx, c.key, c.owner, c.guard.retention)
	}
	return c.guard.store.Release(ctx, c.key, c.owner)
}
