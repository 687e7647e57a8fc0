package topology

import (
	"context"
	"fmt"
	"log/slog"
	"slices"

	"github.com/pubsub/pubsub/internal/socket"
)

// Named is a Step with an identity: of two with the same ID, the later replaces
// the earlier.
type Named interface {
	Step
	ID() string
}

// ID names the exchange.
func (e Exchange) ID() string { return fmt.Sprintf("exchange %q", e.Name) }

// ID names the queue.
func (q Queue) ID() string { return fmt.Sprintf("queue %q", q.Name) }

// declared is the topology that belongs to the connection and not to a
// consumer. It is not audited: that would keep undoing the binding changes of a
// consumer whose topology a publisher has declared.
type declared struct {
	plan *plan
	// The plan's turn guards these.
	steps []Named
	index map[string]int
}

func newDeclared(k *Keeper, log *slog.Logger) *declared {
	d := &declared{index: map[string]int{}}
	d.plan = k.newPlan(log, d.apply)
	return d
}

// apply goes on after a failure, so that one refusal costs only what depends on it.
func (d *declared) apply(ctx context.Context, link *socket.Link) error {
	var failures []error
	for _, step := range d.steps {
		// A consumer on this connection knows better which bindings it still wants.
		if layout, ok := step.(Layout); ok && slices.ContainsFunc(d.plan.keeper.all(), func(p *plan) bool { return p.queue == layout.Queue.Name }) {
			continue
		}
		if err := Apply(ctx, link, step); err != nil {
			failures = append(failures, err)
			if !link.Alive() {
				break
			}
		}
	}
	return firstOf(failures)
}

// Declare applies steps, or offline only records them, and restores them on
// every later link. After an error none of them is restored.
func (k *Keeper) Declare(ctx context.Context, steps []Named) error {
	d := k.declared
	return d.plan.change(ctx, func() change {
		return change{
			apply: func(ctx context.Context, link *socket.Link) error {
				for _, step := range steps {
					if err := Apply(ctx, link, step); err != nil {
						return err
					}
				}
				return nil
			},
			undo: func(*socket.Link) error { return nil }, // deleting could destroy messages
			commit: func() {
				for _, step := range steps {
					if i, known := d.index[step.ID()]; known {
						d.steps[i] = step
					} else {
						d.index[step.ID()] = len(d.steps)
						d.steps = append(d.steps, step)
					}
				}
			},
		}
	})
}

// AwaitDeclared waits until what was passed to Declare has been tried on link,
// and returns the outcome.
func (k *Keeper) AwaitDeclared(ctx context.Context, link *socket.Link) error {
	return k.declared.plan.ensure(ctx, link)
}
