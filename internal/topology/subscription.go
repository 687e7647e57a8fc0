package topology

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync/atomic"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"

	"github.com/pubsub/pubsub/internal/errs"
	"github.com/pubsub/pubsub/internal/socket"
	"github.com/pubsub/pubsub/internal/wait"
)

// Subscription keeps a consumer's Layout on the broker, with bindings that can
// change at run time.
type Subscription struct {
	layout   Layout
	bindings *bindingSet
	plan     *plan
	placed   atomic.Pointer[placement] // nil until the queue was first declared
	inPlace  atomic.Bool               // the broker had all of the desired state when last seen
	complete wait.Value[bool]          // the whole layout has been applied at least once
}

// placement says on which link the queue is known to exist, and by what name.
type placement struct {
	link  *socket.Link // nil if the last attempt failed
	inlet *inlet
}

func newSubscription(layout Layout) *Subscription {
	return &Subscription{layout: layout, bindings: newBindingSet(layout.Bindings)}
}

// Subscribe applies a layout if link is not nil, and keeps it from then on. It
// fails only if the broker refuses.
func (k *Keeper) Subscribe(layout Layout, link *socket.Link, log *slog.Logger) (*Subscription, error) {
	s := newSubscription(layout)
	s.plan = k.newPlan(log, func(ctx context.Context, link *socket.Link) error {
		_ = k.AwaitDeclared(ctx, link) // if it matters here, it fails below
		err := s.apply(ctx, link, func() { s.plan.giveWay(link) })
		if err == nil || errs.IsRefusal(err) {
			s.inPlace.Store(err == nil)
		}
		return err
	})
	s.plan.audit, s.plan.queue = true, layout.Queue.Name
	if link != nil {
		if err := s.plan.ensure(k.ctx, link); errs.IsRefusal(err) {
			s.Close()
			return nil, err
		}
	}
	k.keep(s.plan)
	return s, nil
}

// Close stops keeping the layout. A queue that the broker named is deleted,
// since nobody could consume from it again.
func (s *Subscription) Close() {
	s.plan.keeper.forget(s.plan)
	if s.layout.Queue.Name != "" {
		return
	}
	go s.plan.inTurn(s.plan.keeper.ctx, func() error { //nolint:errcheck // at worst it goes with its connection
		placed := s.placed.Load()
		if placed == nil || placed.link == nil {
			return nil
		}
		return placed.link.Call(func(ch *amqp.Channel) error {
			_, err := ch.QueueDelete(placed.inlet.queue, false, false, false)
			return err
		})
	})
}

// Queue returns the queue's name. One that the broker names has none at first,
// and a new one on each link.
func (s *Subscription) Queue() string {
	if placed := s.placed.Load(); placed != nil {
		return placed.inlet.queue
	}
	return s.layout.Queue.Name
}

// Prepare returns the name of the queue once it can be consumed from. It fails
// only if there is no queue: a missing binding is no reason to leave a backlog.
//
// A lasting queue with no change outstanding is most likely as it was, so it is
// left to the keeper. If it is not, consuming fails, and the caller asks again.
func (s *Subscription) Prepare(ctx context.Context, again bool) (string, error) {
	if !again && s.layout.Lasting && s.inPlace.Load() {
		return s.layout.Queue.Name, nil
	}
	link, err := s.plan.keeper.socket.Link(ctx)
	if err != nil {
		return "", err
	}
	err = lo.Ternary(again, s.plan.reapply, s.plan.ensure)(ctx, link)
	if placed := s.placed.Load(); placed != nil && placed.link == link && ctx.Err() == nil {
		return placed.inlet.queue, nil
	}
	return "", lo.CoalesceOrEmpty(err, errLinkLost)
}

// Await waits until the whole layout has been in place at least once, and has been
// tried on the current link.
func (s *Subscription) Await(ctx context.Context) error {
	if _, err := s.complete.Until(ctx, func(complete bool) bool { return complete }); err != nil {
		return err
	}
	for {
		link, err := s.plan.keeper.socket.Link(ctx)
		if err != nil {
			return err
		}
		if err := s.plan.ensure(ctx, link); err == nil || link.Alive() && ctx.Err() == nil {
			return nil
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
	}
}

// Err returns why the layout was not wholly in place when last tried.
func (s *Subscription) Err() error {
	if last := s.plan.last.Load(); last != nil && last.link.Alive() {
		return last.err
	}
	return nil
}

// apply goes on after a refusal wherever it can. Between slices of the bindings
// it calls pause, during which they may change.
func (s *Subscription) apply(ctx context.Context, link *socket.Link, pause func()) error {
	var failures []error
	try := func(steps ...Step) {
		if err := Apply(ctx, link, steps...); err != nil {
			failures = append(failures, err)
		}
	}
	for _, exchange := range s.layout.Exchanges {
		try(exchange)
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	in, err := s.place(link)
	if err != nil {
		return err
	}
	for _, helper := range s.layout.Helpers {
		try(helper)
	}
	if err := Apply(ctx, link, in.before()...); err != nil {
		return err
	}
	for slice := range slices.Chunk(s.bindings.list(), bindingSlice) {
		pause()
		_, err := each(ctx, link, lo.Filter(slice, s.wants), in.bind)
		failures = append(failures, err)
	}
	try(in.after()...)
	gone, unbindErr := each(ctx, link, s.bindings.leftovers(), in.unbind)
	s.bindings.gone(gone.done)
	if err := firstOf(lo.Compact(append(failures, unbindErr))); err != nil {
		return err
	}
	s.complete.Update(func(complete *bool) { *complete = true })
	return nil
}

func (s *Subscription) wants(b Binding, _ int) bool {
	_, wanted := s.bindings.stored(b)
	return wanted
}

// place declares the queue.
func (s *Subscription) place(link *socket.Link) (*inlet, error) {
	last := s.placed.Load()
	if s.layout.Queue.Name == "" && last != nil && last.link == link {
		if err := ExistingQueue(last.inlet.queue).Apply(link); !errs.HasCode(err, amqp.NotFound) {
			return last.inlet, err
		}
	}
	state, err := s.layout.Queue.Declare(link)
	if err != nil {
		if last != nil {
			s.placed.Store(&placement{inlet: last.inlet})
		}
		return nil, err
	}
	next := &placement{link: link, inlet: s.layout.inlet(state.Name)}
	if last != nil && last.inlet.queue == state.Name {
		next.inlet = last.inlet
	}
	s.placed.Store(next)
	return next.inlet, nil
}

// Bindings returns the wanted bindings, oldest first.
func (s *Subscription) Bindings() []Binding { return s.bindings.list() }

// Add adds a binding.
func (s *Subscription) Add(ctx context.Context, b Binding) error {
	return s.change(ctx, func() (add, remove []Binding) {
		stored, _ := s.bindings.stored(b)
		return []Binding{stored}, nil
	})
}

// Remove removes a binding, also one that this subscription did not add.
func (s *Subscription) Remove(ctx context.Context, b Binding) error {
	return s.change(ctx, func() (add, remove []Binding) {
		stored, _ := s.bindings.stored(b)
		return nil, []Binding{stored}
	})
}

// Set replaces the wanted bindings.
func (s *Subscription) Set(ctx context.Context, bindings []Binding) error {
	return s.change(ctx, func() (add, remove []Binding) { return s.bindings.diff(bindings) })
}

func (s *Subscription) change(ctx context.Context, diff func() (add, remove []Binding)) error {
	return s.plan.change(ctx, func() change {
		add, remove := diff()
		var added, removed progress
		var in *inlet
		return change{
			apply: func(ctx context.Context, link *socket.Link) (err error) {
				placed := s.placed.Load()
				if placed == nil || placed.link != link {
					return nil // as good as offline: the keeper is waiting for the queue
				}
				in = placed.inlet
				// All are added before any is removed, so that no message falls into a gap.
				if added, err = each(ctx, link, add, in.bind); err == nil {
					removed, err = each(ctx, link, remove, in.unbind)
				}
				return err
			},
			undo: func(link *socket.Link) error { return s.undo(link, in, added.touched, removed.touched) },
			commit: func() {
				s.bindings.commit(add, remove)
				s.bindings.gone(removed.done)
				if len(added.done) < len(add) || len(removed.done) < len(remove) {
					s.inPlace.Store(false)
				}
			},
		}
	})
}

// undo takes back a change that was not committed.
func (s *Subscription) undo(link *socket.Link, in *inlet, added, removed []Binding) error {
	if in == nil {
		return nil
	}
	s.inPlace.Store(false)
	added = lo.Reject(added, s.wants)
	s.bindings.commit(nil, added) // remembered until they are really gone
	_, bindErr := each(s.plan.ctx, link, lo.Filter(removed, s.wants), in.bind)
	gone, unbindErr := each(s.plan.ctx, link, added, in.unbind)
	s.bindings.gone(gone.done)
	return errors.Join(bindErr, unbindErr)
}
