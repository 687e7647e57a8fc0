package intake

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/pubsub/pubsub/internal/settle"
	"github.com/pubsub/pubsub/internal/wait"
)

// Settlements are sent at once when they are rare. When they are not, they wait
// for up to linger, and merge into a few frames: each costs the broker about as much
// as a delivery. They wait no longer once they hold half of the prefetch window that
// the application leaves free, or a quarter if that is a worthwhile run.
const (
	linger     = 5 * time.Millisecond
	worthwhile = 64
	maxPending = 512
)

// writer is the only goroutine that sends on the consuming channel: a publish
// beside a synchronous call would kill the connection.
type writer struct {
	s        *session
	tx       *transaction // nil unless the channel is transactional
	wake     wait.Signal
	calls    chan func()
	prefetch atomic.Int64
	done     chan struct{}

	// The writer's goroutine owns the rest.
	frames   []settle.Frame
	unsynced int // frames sent since the last cancel
}

func newWriter(s *session) *writer {
	w := &writer{s: s, wake: wait.NewSignal(), calls: make(chan func()), done: make(chan struct{})}
	if s.config.Transactional {
		w.tx = newTransaction(s)
	}
	return w
}

// urgent reports whether holding settlements back could leave the application idle.
func (w *writer) urgent(load settle.Load) bool {
	prefetch := int(w.prefetch.Load())
	free := prefetch - load.InHand
	return load.Pending >= maxPending || prefetch > 0 && load.Pending >= min((free+1)/2, max(free/4, worthwhile))
}

// notify is told the load after each new settlement.
func (w *writer) notify(load settle.Load) {
	if load.Pending == 1 || w.urgent(load) {
		w.wake.Notify()
	}
}

// do runs fn on the writer's goroutine, after sending the settlements so far.
func (w *writer) do(ctx context.Context, fn func() error) error {
	result := make(chan error, 1)
	select {
	case w.calls <- func() { result <- w.s.link.Ask("a change of subscription", fn) }:
	case <-w.s.ctx.Done():
		return context.Cause(w.s.ctx)
	case <-ctx.Done():
		return ctx.Err()
	}
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (w *writer) load() settle.Load {
	load := w.s.tracker.Load()
	if w.tx != nil {
		staged := w.tx.pending()
		load.Pending, load.InHand = load.Pending+staged, load.InHand-staged
	}
	return load
}

func (w *writer) run() {
	defer close(w.done)
	timer := time.NewTimer(linger)
	defer timer.Stop()
	var sentAll time.Time
	for {
		select {
		case call := <-w.calls:
			for w.flush(false); w.tx != nil && w.tx.pending() > 0 && !w.s.ch.IsClosed(); {
				w.flush(false)
			}
			call()
		case <-w.wake:
		case <-timer.C:
		case <-w.s.ctx.Done():
			return
		}
		for load := w.load(); load.Pending > 0 && !w.s.ch.IsClosed(); load = w.load() {
			if left := linger - time.Since(sentAll); left <= 0 {
				sentAll = time.Now()
				w.flush(false)
			} else if w.urgent(load) {
				w.flush(true)
			} else {
				timer.Reset(left)
				break
			}
		}
	}
}

// flush sends what has been settled. Errors need no handling here: they mean
// that the channel is closing, and the broker then redelivers.
func (w *writer) flush(merging bool) {
	if w.tx != nil {
		w.tx.commit(w.send)
	} else {
		w.send(merging)
	}
}

// send writes the tracker's frames, and reports whether there were any.
func (w *writer) send(merging bool) bool {
	w.frames = w.s.tracker.Take(w.frames, merging)
	if len(w.frames) == 0 {
		return false
	}
	w.unsynced += len(w.frames)
	w.s.link.MarkUseful()
	_ = w.s.link.Batch(func() {
		for _, f := range w.frames {
			if f.Verb == settle.Ack {
				_ = w.s.ch.Ack(f.Tag, f.Multiple)
			} else {
				_ = w.s.ch.Nack(f.Tag, f.Multiple, f.Verb == settle.Requeue)
			}
		}
	})
	return true
}
