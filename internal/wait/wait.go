package wait

import (
	"context"
	"time"
)

// Signal wakes one goroutine. Notifications merge, and never block the sender.
type Signal chan struct{}

// NewSignal returns a Signal with no notification pending.
func NewSignal() Signal { return make(Signal, 1) }

// Notify leaves a notification, unless one is pending.
func (s Signal) Notify() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// For waits until done yields or is closed. That wins over a context that has
// ended as well.
func For(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		if Closed(done) {
			return nil
		}
		return ctx.Err()
	}
}

// Closed reports whether done is ready, without waiting.
func Closed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}

// Sleep waits for d.
func Sleep(ctx context.Context, d time.Duration) error {
	if d <= 0 {
		return ctx.Err()
	}
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Call bounds a function that takes no context, as the driver's calls do not.
// If ctx ends first, fn runs on in the background until its connection answers
// or dies.
func Call(ctx context.Context, fn func() error) error {
	_, err := Acquire(ctx, func() (struct{}, error) { return struct{}{}, fn() }, func(struct{}) {})
	return err
}

// Acquire is Call for a function that yields a resource. One that arrives
// after ctx has ended goes to release.
func Acquire[T any](ctx context.Context, fn func() (T, error), release func(T)) (T, error) {
	type result struct {
		value T
		err   error
	}
	var none T
	if err := ctx.Err(); err != nil {
		return none, err
	}
	results := make(chan result)
	go func() {
		value, err := fn()
		select {
		case results <- result{value, err}:
		case <-ctx.Done():
			if err == nil {
				release(value)
			}
		}
	}()
	select {
	case r := <-results:
		return r.value, r.err
	case <-ctx.Done():
		return none, ctx.Err()
	}
}

// Either returns a child of ctx that also ends with other.
func Either(ctx, other context.Context) (context.Context, context.CancelFunc) {
	both, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(other, func() { cancel(context.Cause(other)) })
	return both, func() {
		stop()
		cancel(nil)
	}
}
