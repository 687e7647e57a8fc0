package topology

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pubsub/pubsub/internal/socket"
)

// binders is how many bindings are applied at once. The broker commits
// concurrent changes to its metadata together.
const binders = 8

// Layout is everything that a consumer needs on the broker.
type Layout struct {
	Exchanges []Exchange
	Queue     Queue
	Lasting   bool   // the queue is durable and named, and outlives its consumers
	Helpers   []Step // the dead-letter queue and the retry ladder
	Defer     time.Duration
	Bindings  []Binding // without a Destination
}

// ID names the layout.
func (l Layout) ID() string { return fmt.Sprintf("consumer %q", l.Queue.Name) }

// Apply declares the layout once, for a process that does not consume from it.
func (l Layout) Apply(link *socket.Link) error {
	return newSubscription(l).apply(context.Background(), link)
}

func (l Layout) inlet(queue string) *inlet {
	return &inlet{queue: queue, delay: l.Defer, deferable: l.Lasting}
}

// each runs the steps for each binding, several bindings at a time. It returns
// the bindings that went through, and goes on after a refusal.
func each(ctx context.Context, link *socket.Link, bindings []Binding, steps func(Binding) []Step) (done []Binding, err error) {
	var (
		next     atomic.Int64
		mu       sync.Mutex // guards done and failures
		failures []error
		workers  sync.WaitGroup
	)
	work := func() {
		for i := next.Add(1) - 1; i < int64(len(bindings)); i = next.Add(1) - 1 {
			err := Apply(ctx, link, steps(bindings[i])...)
			mu.Lock()
			if err == nil {
				done = append(done, bindings[i])
			} else {
				failures = append(failures, err)
			}
			mu.Unlock()
			if err != nil && (ctx.Err() != nil || !link.Alive()) {
				return
			}
		}
	}
	for range min(binders, len(bindings)) - 1 {
		workers.Go(work)
	}
	work()
	workers.Wait()
	return done, firstOf(failures)
}
