package topology

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pubsub/pubsub/internal/errs"
	"github.com/pubsub/pubsub/internal/socket"
)

// binders is how many bindings are applied at once. The broker commits
// concurrent changes to its metadata together.
const binders = 8

// bindingSlice is how many bindings an audit applies before it lets a change in.
const bindingSlice = 64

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
	return newSubscription(l).apply(context.Background(), link, func() {})
}

func (l Layout) inlet(queue string) *inlet {
	return &inlet{queue: queue, delay: l.Defer, deferable: l.Lasting}
}

// progress is how far a change of bindings got.
type progress struct {
	done    []Binding
	touched []Binding // done, or cut off by a lost link
}

// each runs the steps for each binding, several bindings at a time. It goes on
// after a refusal, and starts no further binding once ctx has ended.
func each(ctx context.Context, link *socket.Link, bindings []Binding, steps func(Binding) []Step) (progress, error) {
	var (
		next     atomic.Int64
		mu       sync.Mutex // guards p and failures
		p        progress
		failures []error
		workers  sync.WaitGroup
	)
	work := func() {
		for ctx.Err() == nil && link.Alive() {
			i := next.Add(1) - 1
			if i >= int64(len(bindings)) {
				return
			}
			err := Apply(context.WithoutCancel(ctx), link, steps(bindings[i])...)
			mu.Lock()
			if err == nil {
				p.done = append(p.done, bindings[i])
			} else {
				failures = append(failures, err)
			}
			if !errs.IsRefusal(err) {
				p.touched = append(p.touched, bindings[i])
			}
			mu.Unlock()
		}
	}
	for range min(binders, len(bindings)) - 1 {
		workers.Go(work)
	}
	work()
	workers.Wait()
	if len(failures) == 0 && len(p.done) < len(bindings) {
		return p, cmp.Or(ctx.Err(), errLinkLost)
	}
	return p, firstOf(failures)
}
