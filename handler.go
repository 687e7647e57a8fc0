package pubsub

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"runtime/debug"
	"slices"
	"sync"
	"time"

	"github.com/samber/lo"

	"github.com/pubsub/pubsub/internal/intake"
	"github.com/pubsub/pubsub/internal/lanes"
	"github.com/pubsub/pubsub/internal/wait"
)

// Handler processes one delivery. Nil acknowledges it. An error, or a panic, asks
// the RetryStrategy, and its text reaches the dead letter; Permanent, RetryAfter
// and Postpone choose otherwise. If the handler has settled the delivery itself,
// its result is ignored.
//
// ctx has the values of the context given to Handle, but outlives it. It ends when
// the delivery goes stale, or with HandleOptions.Timeout.
type Handler func(ctx context.Context, msg Delivery) error

// HandleOptions configures Handle.
type HandleOptions struct {
	// Concurrency is how many handlers run at once. Default 1.
	Concurrency int
	// OrderingKey makes messages with equal keys, empty ones too, run one at a time
	// and in order, while other keys run in parallel. It must not settle the
	// delivery. A retried or postponed message leaves that order: later ones with
	// its key go ahead. Default none.
	OrderingKey func(Delivery) string
	// Middleware wraps the handler. The first is the outermost.
	Middleware []Middleware
	// Timeout ends the context of a handler that has run for this long. Default none.
	Timeout time.Duration
}

// The default prefetch is raised to this many deliveries for each worker. Keyed
// workers need more to choose from, since some keys are busy.
const (
	prefetchPerWorker      = 4
	prefetchPerKeyedWorker = 8
)

func checkWorkers(concurrency int, timeout time.Duration) error {
	if concurrency > math.MaxUint16 {
		return fmt.Errorf("Concurrency is %d, over the largest prefetch of %d", concurrency, math.MaxUint16)
	}
	return cmp.Or(notNegative("Concurrency", concurrency), notNegative("Timeout", timeout))
}

// Handle runs h for each delivery. It returns nil once ctx has ended or the
// consumer has closed, and running handlers have finished. What had not started by
// then goes back to the queue. To bound the wait for a handler that does not finish,
// set Timeout, or call Shutdown with a deadline while Handle is still running.
//
// A consumer runs one Handle or HandleBatch at a time.
func (c *Consumer) Handle(ctx context.Context, h Handler, opts HandleOptions) error {
	err := checkWorkers(opts.Concurrency, opts.Timeout)
	if h == nil || slices.ContainsFunc(opts.Middleware, func(m Middleware) bool { return m == nil }) {
		err = errors.New("the handler or a Middleware is nil")
	}
	if err != nil {
		return c.wrap(inField("handle", err))
	}
	h = chain(h, opts.Middleware)
	workers := max(opts.Concurrency, 1)
	prefetch := workers * lo.Ternary(opts.OrderingKey == nil, prefetchPerWorker, prefetchPerKeyedWorker)
	return c.serve(ctx, prefetch, opts.Timeout, func(r *run) {
		if opts.OrderingKey != nil {
			r.keyed(workers, h, opts.OrderingKey)
			return
		}
		for range workers {
			r.workers.Go(func() {
				for m := r.next(); m != nil; m = r.next() {
					r.handle(m, h)
				}
			})
		}
	})
}

// run is one call of Handle or HandleBatch.
type run struct {
	*Consumer
	values   context.Context // the caller's, without its end
	stop     context.Context
	messages <-chan *intake.Message
	timeout  time.Duration
	workers  sync.WaitGroup
}

// serve takes the consumer's deliveries until the goroutines that start begins
// have ended.
func (c *Consumer) serve(ctx context.Context, prefetch int, timeout time.Duration, start func(*run)) error {
	if c.ownPrefetch.Load() {
		prefetch = 0
	}
	messages, end, err := c.intake.Feed(min(prefetch, math.MaxUint16))
	if errors.Is(err, ErrClosed) {
		return nil
	}
	if err != nil {
		return c.wrap(inField("handle", err))
	}
	defer end()
	stop, cancel := wait.Either(ctx, c.intake.Open())
	defer cancel()
	r := &run{Consumer: c, values: context.WithoutCancel(ctx), stop: stop, messages: messages, timeout: timeout}
	start(r)
	r.workers.Wait()
	return nil
}

// next returns the next message, or nil when it is time to stop.
func (r *run) next() *intake.Message {
	if r.stop.Err() != nil {
		return nil
	}
	select {
	case m := <-r.messages: // much cheaper than the select below
		return m
	default:
	}
	select {
	case m := <-r.messages:
		return m
	case <-r.stop.Done():
		return nil
	}
}

func (r *run) handle(m *intake.Message, h Handler) {
	if !m.Begin(r.stop) {
		return
	}
	d := Delivery{m.Delivery}
	ctx, cancel := r.context(m.Context())
	defer cancel()
	// An error means that the handler has settled it, or that it is stale.
	_ = d.Settle(r.protect(func() error { return h(ctx, d) }))
}

func (r *run) keyed(workers int, h Handler, keyOf func(Delivery) string) {
	// The lanes outlast reconnects, so a redelivery waits for its stale twin.
	byKey := lanes.New[*intake.Message]()
	for range workers {
		r.workers.Go(func() { byKey.Work(func(m *intake.Message) { r.handle(m, h) }) })
	}
	defer byKey.Close()
	for m := r.next(); m != nil; m = r.next() {
		var key string
		if err := r.protect(func() error { key = keyOf(Delivery{m.Delivery}); return nil }); err != nil {
			r.handle(m, func(context.Context, Delivery) error { return inField("OrderingKey", err) })
			continue
		}
		byKey.Push(key, m)
	}
}

// protect turns a panic into an error.
func (r *run) protect(fn func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v", cause)
			r.log.Error("pubsub: a handler panicked", "panic", cause, "stack", string(debug.Stack()))
		}
	}()
	return fn()
}

// context returns a handler's context.
func (r *run) context(delivery context.Context) (context.Context, context.CancelFunc) {
	ctx := &handlerContext{delivery, r.values}
	if r.timeout > 0 {
		return context.WithTimeout(ctx, r.timeout)
	}
	return ctx, func() {}
}

// handlerContext is a delivery's context with a second source of values.
type handlerContext struct {
	context.Context
	values context.Context
}

func (c *handlerContext) Value(key any) any {
	if value := c.Context.Value(key); value != nil {
		return value
	}
	return c.values.Value(key)
}
