package topology

import (
	"context"
	"sync/atomic"

	"github.com/pubsub/pubsub/internal/errs"
	"github.com/pubsub/pubsub/internal/report"
	"github.com/pubsub/pubsub/internal/socket"
	"github.com/pubsub/pubsub/internal/wait"
)

// plan is one owner's desired topology, applied once to each link.
type plan struct {
	keeper *Keeper
	apply  func(context.Context, *socket.Link) error
	health *report.Condition
	queue  string // that it is the layout of, if any
	audit  bool   // the keeper also applies it now and then

	ctx  context.Context // ends when the owner no longer wants it
	drop context.CancelFunc
	turn chan struct{} // held while the desired state is being applied or changed
	last atomic.Pointer[attempt]
}

type attempt struct {
	link *socket.Link
	err  error
}

// ensure applies the plan unless that was tried on this link, and returns the
// outcome.
func (p *plan) ensure(ctx context.Context, link *socket.Link) error {
	if last := p.last.Load(); last != nil && last.link == link {
		return last.err
	}
	return p.inTurn(ctx, func() error { return p.ensureInTurn(link) })
}

// reapply applies the plan even if it was before.
func (p *plan) reapply(ctx context.Context, link *socket.Link) error {
	return p.inTurn(ctx, func() error { return p.applyInTurn(link) })
}

// inTurn keeps the turn until fn returns, even if ctx ends first, so that a
// request still on its way cannot overtake a later one.
func (p *plan) inTurn(ctx context.Context, fn func() error) error {
	return wait.Call(ctx, func() error {
		select {
		case p.turn <- struct{}{}:
		case <-ctx.Done():
			return ctx.Err()
		}
		defer func() { <-p.turn }()
		return fn()
	})
}

// giveWay lets those who are waiting have their turns, unless this is the first
// time on the link, which all of them depend on.
func (p *plan) giveWay(link *socket.Link) {
	if last := p.last.Load(); last != nil && last.link == link {
		<-p.turn
		p.turn <- struct{}{}
	}
}

func (p *plan) ensureInTurn(link *socket.Link) error {
	if last := p.last.Load(); last != nil && last.link == link {
		return last.err
	}
	return p.applyInTurn(link)
}

func (p *plan) applyInTurn(link *socket.Link) error {
	if !link.Alive() {
		return errLinkLost
	}
	err := p.apply(p.ctx, link)
	p.record(link, err)
	return err
}

func (p *plan) record(link *socket.Link, err error) {
	p.last.Store(&attempt{link, err})
	if err != nil {
		p.keeper.wake.Notify()
	}
}

// change is a change of desired state.
type change struct {
	apply  func(context.Context, *socket.Link) error
	undo   func(*socket.Link) error // takes back what apply did
	commit func()
}

// change makes a change on the broker and then in the desired state, or
// offline in the desired state alone. After an error, it is in neither.
func (p *plan) change(ctx context.Context, prepare func() change) error {
	const committed, abandoned = 1, 2
	var outcome atomic.Int32
	done := make(chan struct{})
	err := p.inTurn(ctx, func() error {
		defer close(done)
		if p.ctx.Err() != nil {
			return errs.ErrClosed
		}
		c, link := prepare(), p.keeper.socket.Current()
		var err error
		if link != nil {
			_ = p.ensureInTurn(link) // a fault in what was there before is not this change's
			if err = c.apply(ctx, link); !errs.IsRefusal(err) && !link.Alive() {
				err = nil // the next link gets all of the desired state
			}
		}
		if err == nil && outcome.CompareAndSwap(0, committed) {
			c.commit()
			return nil
		}
		if link != nil {
			if undoErr := c.undo(link); undoErr != nil {
				p.record(link, undoErr)
			}
		}
		return err
	})
	if !outcome.CompareAndSwap(0, abandoned) {
		<-done // only the commit is left, and that does not block
		return nil
	}
	return err
}
