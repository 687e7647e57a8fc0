package pipeline

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/errs"
	"github.com/pubsub/pubsub/internal/message"
	"github.com/pubsub/pubsub/internal/socket"
)

// refusalMemory is how long a Route's refusal is repeated to the messages behind
// it without asking the broker again.
const refusalMemory = 100 * time.Millisecond

// writer is the state of the goroutine that writes to one channel.
type writer struct {
	*Pipeline
	ch       *channel
	batch    []*Item
	confirms []*amqp.DeferredConfirmation
	done     results
	retired  bool // the channel is being closed, and takes no more

	refusedRoute Route
	refusal      error
	refusedAt    time.Time
}

// write sends and settles until ctx ends or the channel is lost, and returns the
// reason for the loss, if there was one.
func (p *Pipeline) write(ctx context.Context, ch *channel) *amqp.Error {
	w := writer{Pipeline: p, ch: ch}
	for {
		settled, oldest := w.collect()
		if settled > 1 {
			// The callers just woken may publish again. Letting them run first turns
			// their many small writes into one.
			runtime.Gosched()
		}
		// During an alarm nothing is written, so that what times out is known not to be sent.
		if !w.retired && !ch.IsClosed() && !p.config.Socket.Status().Load().Blocked && w.send(ctx) {
			continue
		}
		select {
		case <-oldest:
		case <-p.wake:
			if oldest != nil {
				runtime.Gosched() // as above: where one is in flight, more may be coming
			}
		case reason := <-ch.closed:
			if reason == nil {
				return amqp.ErrClosed
			}
			return reason
		case <-ctx.Done():
			return nil
		}
	}
}

// collect settles the oldest messages that have their answers. It returns how
// many, and a channel to wait on for the next.
func (w *writer) collect() (settled int, oldest <-chan struct{}) {
	w.mu.Lock()
	var next *Item
	for it := range w.flying.All() {
		if w.settle(it, &w.done) {
			settled++
			continue
		}
		// One that others have overtaken may never be answered.
		if late := it.overtaken || it.finished; !late || next == nil {
			if next = it; !late {
				break
			}
		}
	}
	if next != nil && next.confirm != nil && !w.ch.IsClosed() {
		oldest = next.confirm.Done()
	}
	if settled > 0 {
		w.stats.LastConfirmed = time.Now()
	}
	w.mu.Unlock()
	w.done.deliver()
	return settled, oldest
}

// send writes one batch, or prepares the route of the next message. It reports
// whether it did either.
func (w *writer) send(ctx context.Context) bool {
	w.encoding.Lock()
	unrouted := w.take()
	if len(w.batch) == 0 {
		w.encoding.Unlock()
		w.done.deliver()
		return unrouted != nil && w.route(ctx, unrouted)
	}
	err := w.ch.link.Batch(func() {
		w.encode()
		w.encoding.Unlock()
		w.done.deliver() // before the network, which may not take the batch for a long time
	})
	if err == nil && !w.config.Confirm {
		w.mu.Lock()
		for _, it := range w.batch[:len(w.confirms)] {
			w.finish(it, nil, &w.done)
		}
		w.stats.LastConfirmed = time.Now()
		w.mu.Unlock()
		w.done.deliver()
	}
	complete := err == nil && len(w.confirms) == len(w.batch)
	clear(w.batch)
	clear(w.confirms)
	w.batch, w.confirms = w.batch[:0], w.confirms[:0]
	return complete // otherwise the channel is closing
}

// take moves the next messages from queued to flying, and into the batch. It
// stops at one whose route must be prepared, and returns that.
func (w *writer) take() (unrouted *Item) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.queued.Len()+w.orphans.count == 0 {
		return nil
	}
	now, bytes, frameSize := time.Now(), 0, w.ch.link.FrameSize()
	if hold, replace := w.orphans.burden(w.flying.Front(), now); hold {
		if replace {
			w.retire()
		}
		return nil
	}
	if w.renewing(now) {
		return nil
	}
	for it := w.queued.Front(); it != nil && bytes < socket.BatchBytes; it = w.queued.Front() {
		if err := it.expired(now); err != nil {
			w.abandon(it, err, &w.done)
			continue
		}
		if err := message.Fits(it.FrameSize, frameSize); err != nil {
			w.fail(it, err, &w.done)
			continue
		}
		if it.Route != nil && !it.routed && !it.Route.Ready() {
			return it
		}
		if w.config.Confirm && !w.ch.trust.admits(it, w.flying.Len() == w.orphans.count, now) {
			break
		}
		w.queued.Remove(&it.node)
		w.flying.PushBack(&it.node, it)
		it.stage = flying
		w.batch = append(w.batch, it)
		bytes += it.size
	}
	return nil
}

// encode hands the batch to the driver, until that fails. It needs encoding.
func (w *writer) encode() {
	var failure error
	for _, it := range w.batch {
		confirm, err := w.ch.PublishWithDeferredConfirm(it.Exchange, it.Key, w.config.Mandatory, false, it.Msg)
		if err != nil {
			failure = err
			break
		}
		w.confirms = append(w.confirms, confirm)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if failure != nil && !errors.Is(failure, amqp.ErrClosed) {
		w.batch[len(w.confirms)].written = true // any part of it may have gone out
		w.retire()
	}
	for i, confirm := range w.confirms {
		it := w.batch[i]
		if it.written {
			w.stats.Resent++
		}
		it.confirm, it.written = confirm, true
	}
}

// renewAfterNack is how long after a nack a channel is replaced. On RabbitMQ 3.10,
// one that first meets a quorum queue during an election goes on refusing for as
// long as the old leader is down.
const renewAfterNack = 2 * time.Second

// renewing reports whether writes must wait for a new channel. It lets the old one
// empty first, so that nothing is resent. It needs mu.
func (w *writer) renewing(now time.Time) bool {
	switch age := now.Sub(w.ch.nackedAt); {
	case w.ch.nackedAt.IsZero() || age < renewAfterNack:
		return false
	case w.flying.Len() == 0:
		w.retire()
	case age > renewAfterNack+patience:
		w.ch.nackedAt = now // it is not emptying, so try again later
		return false
	}
	return true
}

// retire closes the channel. What is in flight is resent on the next.
func (w *writer) retire() {
	w.retired = true
	go w.ch.link.CloseChannel(w.ch.Channel)
}

// route prepares the topology for one message, and reports whether to go on.
func (w *writer) route(ctx context.Context, it *Item) bool {
	err := w.refusal
	if it.Route != w.refusedRoute || time.Since(w.refusedAt) > refusalMemory {
		// The messages behind this one wait no longer than it does.
		bounded, cancel := it.context(ctx)
		defer cancel()
		if err = it.Route.Ensure(bounded); bounded.Err() != nil {
			return ctx.Err() == nil // take finds that it has expired
		}
		if err != nil {
			w.refusedRoute, w.refusal, w.refusedAt = it.Route, err, time.Now()
		}
	}
	w.mu.Lock()
	switch {
	case err == nil:
		it.routed = true
	case errors.Is(err, errs.ErrUnroutable):
		w.fail(it, err, &w.done)
	case errs.IsRefusal(err):
		w.fail(it, fmt.Errorf("%w: %w", errs.ErrRefused, err), &w.done)
	case !it.written:
		w.finish(it, fmt.Errorf("%w: %w", errs.ErrNotSent, err), &w.done)
	default:
		w.finish(it, fmt.Errorf("%w: %w", errs.ErrUnconfirmed, err), &w.done)
	}
	w.mu.Unlock()
	w.done.deliver()
	return true
}
