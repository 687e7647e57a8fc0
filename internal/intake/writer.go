package intake

import (
	"context"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/settle"
	"github.com/pubsub/pubsub/internal/wait"
)

// Settlements are sent at once when they are rare. When they are not, they wait
// for up to linger, or until they hold a share of the prefetch window, and then
// merge into a few frames. Each frame costs the broker as much as a delivery.
const (
	linger       = time.Millisecond
	windowShare  = 2
	maxThreshold = 512
)

// writer is the only goroutine that sends on the consuming channel: a publish
// beside a synchronous call would kill the connection.
type writer struct {
	s         *session
	tx        *transaction // nil unless the channel is transactional
	wake      wait.Signal
	calls     chan func()
	threshold atomic.Int64
	done      chan struct{}

	// The writer's goroutine owns the rest.
	frames   []settle.Frame
	unsynced int // frames sent since the last cancel
}

func newWriter(s *session) *writer {
	w := &writer{s: s, wake: wait.NewSignal(), calls: make(chan func()), done: make(chan struct{})}
	if s.config.Transactional {
		w.tx = &transaction{s: s, returns: s.ch.NotifyReturn(make(chan amqp.Return, maxCommit))}
	}
	return w
}

func (w *writer) setPrefetch(prefetch int) {
	threshold := maxThreshold
	if prefetch > 0 {
		threshold = min(max(prefetch/windowShare, 1), maxThreshold)
	}
	w.threshold.Store(int64(threshold))
}

// notify is told how many settlements are waiting, after each new one.
func (w *writer) notify(pending int) {
	if pending == 1 || int64(pending) >= w.threshold.Load() {
		w.wake.Notify()
	}
}

// do runs fn on the writer's goroutine, after sending the settlements so far.
func (w *writer) do(ctx context.Context, fn func() error) error {
	result := make(chan error, 1)
	select {
	case w.calls <- func() { result <- fn() }:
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

func (w *writer) pending() int {
	if w.tx != nil {
		return w.s.tracker.Pending() + w.tx.pending()
	}
	return w.s.tracker.Pending()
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
		for pending := w.pending(); pending > 0 && !w.s.ch.IsClosed(); pending = w.pending() {
			if left := linger - time.Since(sentAll); left <= 0 {
				sentAll = time.Now()
				w.flush(false)
			} else if int64(pending) >= w.threshold.Load() {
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
