package pipeline

import (
	"fmt"
	"time"

	"github.com/pubsub/pubsub/internal/errs"
)

// These methods move items in and out of the window. They need mu.

// hasRoom lets a message that is larger than the window go through alone.
func (p *Pipeline) hasRoom(it *Item) bool {
	return p.stats.Count == 0 || p.stats.Count < p.config.MaxCount && p.stats.Bytes+it.size <= p.config.MaxBytes
}

func (p *Pipeline) admit(it *Item) {
	p.stats.Count++
	p.stats.Bytes += it.size
	it.stage = queued
	if p.queued.PushBack(&it.node, it); p.queued.Len() == 1 {
		p.wake.Notify()
	}
	switch {
	case p.sweeper == nil:
		p.sweeper = time.AfterFunc(sweepEvery, p.sweep)
	case !p.sweeping:
		p.sweeper.Reset(sweepEvery)
	}
	p.sweeping = true
}

// remove takes an item out of the pipeline.
func (p *Pipeline) remove(it *Item) {
	switch it.stage {
	case outside:
		return
	case waiting:
		p.waiting.Remove(&it.node)
		close(it.admitted)
	case queued:
		p.queued.Remove(&it.node)
	case flying:
		p.flying.Remove(&it.node)
	}
	switch {
	case it.stage == flying && it.finished:
		p.orphans.count--
	case it.stage != waiting:
		p.vacate(it)
	default:
		p.fill() // it may have been a large one at the head of the line
	}
	it.stage, it.confirm = outside, nil
	it.Msg.Body, it.Msg.Headers = nil, nil // a Confirmation can live long
}

// vacate frees an item's share of the window.
func (p *Pipeline) vacate(it *Item) {
	p.stats.Count--
	p.stats.Bytes -= it.size
	p.fill()
}

// fill lets in the items that now fit.
func (p *Pipeline) fill() {
	for next := p.waiting.Front(); next != nil && p.closed == nil && p.hasRoom(next); next = p.waiting.Front() {
		p.waiting.Remove(&next.node)
		close(next.admitted)
		p.admit(next)
	}
}

// finish removes an item, and gives it its result if it has none.
func (p *Pipeline) finish(it *Item, err error, done *results) {
	p.remove(it)
	it.resolve(err, done)
}

func (it *Item) resolve(err error, done *results) {
	if !it.finished {
		it.finished = true
		*done = append(*done, result{it.Receiver, err})
	}
}

// fail finishes an item with the broker's no. That is only the whole truth if
// no earlier write of it can have been stored.
func (p *Pipeline) fail(it *Item, err error, done *results) {
	if it.uncertain {
		err = fmt.Errorf("%w, and on resending: %w", errs.ErrUnconfirmed, err)
	}
	p.finish(it, err, done)
}

// abandon gives up on an item. It needs encoding too.
func (p *Pipeline) abandon(it *Item, cause error, done *results) {
	if it.stage == flying {
		p.settle(it, done)
	}
	if it.finished {
		return
	}
	fate := errs.ErrNotSent
	if it.written {
		fate = errs.ErrUnconfirmed
	}
	err := fmt.Errorf("%w: %w", fate, errs.WithCause(cause, p.Cause()))
	if it.stage != flying {
		p.finish(it, err, done)
		return
	}
	p.orphan(it)
	it.resolve(err, done)
}

// orphans are flying items that have their result. Each keeps its place in the
// order until the broker answers, so that a return meant for it is not blamed on
// another message, but it takes no share of the window.
//
// A queue that has lost its majority never answers, and the driver then keeps
// every later confirm too. So when orphans pile up or linger, the channel is
// replaced.
type orphans struct {
	count int
	full  time.Time // when it was first seen at maxOrphans
}

const (
	maxOrphans   = 1024
	maxOrphanAge = time.Minute
)

func (p *Pipeline) orphan(it *Item) {
	if !it.UniqueID {
		it.fingerprint()
	}
	it.Msg.Body, it.Msg.Headers = nil, nil
	it.orphanedAt = time.Now()
	p.orphans.count++
	p.vacate(it)
}

// burden reports whether to hold back further writes, and whether for good.
// oldest is the first flying item, or nil.
func (o *orphans) burden(oldest *Item, now time.Time) (hold, replace bool) {
	if o.count < maxOrphans {
		o.full = time.Time{}
		old := oldest != nil && oldest.finished && oldest.overtaken && now.Sub(oldest.orphanedAt) > maxOrphanAge
		return old, old
	}
	if o.full.IsZero() {
		o.full = now
	}
	return true, now.Sub(o.full) > patience
}
