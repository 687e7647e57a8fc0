package pubsub

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/samber/lo"

	"github.com/pubsub/pubsub/internal/intake"
)

// BatchHandler processes several deliveries at once. It returns a result for each,
// in order, with the meaning that a Handler's has, or nil to acknowledge them all.
// A panic, or a wrong number of results, is an error for each.
type BatchHandler func(ctx context.Context, msgs []Delivery) []error

// HandleBatchOptions configures HandleBatch.
type HandleBatchOptions struct {
	// Size is the most deliveries in a batch. Default 100. A Prefetch that is set
	// lower is the limit instead.
	Size int
	// Wait is how long the first delivery of a batch waits for more. Default 100 ms.
	Wait time.Duration
	// Concurrency is how many batches run at once. Default 1.
	Concurrency int
	// Timeout ends the context of a handler that has run for this long. Default none.
	Timeout time.Duration
}

// HandleBatch is Handle for batches. A batch starts when it is full, or has waited
// long enough. One that has not started when HandleBatch stops goes back to the queue.
func (c *Consumer) HandleBatch(ctx context.Context, h BatchHandler, opts HandleBatchOptions) error {
	err := cmp.Or(checkWorkers(opts.Concurrency, opts.Timeout), notNegative("Size", opts.Size), notNegative("Wait", opts.Wait))
	switch {
	case h == nil:
		err = errors.New("the handler is nil")
	case opts.Size > math.MaxUint16:
		err = fmt.Errorf("Size is %d, over the largest prefetch of %d", opts.Size, math.MaxUint16)
	}
	if err != nil {
		return c.wrap(inField("handle batch", err))
	}
	size, workers := cmp.Or(opts.Size, 100), max(opts.Concurrency, 1)
	// Each worker has a batch running and the next one filling.
	prefetch := int(min(2*int64(size)*int64(workers), math.MaxUint16))
	return c.serve(ctx, prefetch, opts.Timeout, func(r *run) {
		batches := make(chan []*intake.Message)
		defer close(batches)
		for range workers {
			r.workers.Go(func() {
				for batch := range batches {
					r.handleBatch(batch, h)
				}
			})
		}
		for r.collect(batches, size, cmp.Or(opts.Wait, 100*time.Millisecond)) {
			continue
		}
	})
}

// collect gathers one batch and gives it to a worker. It reports false when it is
// time to stop.
func (r *run) collect(batches chan<- []*intake.Message, size int, patience time.Duration) bool {
	first := r.next()
	if first == nil {
		return false
	}
	if prefetch := r.intake.State().Load().Prefetch; prefetch > 0 {
		size = min(size, prefetch)
	}
	batch := append(make([]*intake.Message, 0, size), first)
	timer := time.NewTimer(patience)
	defer timer.Stop()
	// Once due, a batch still fills up while it waits for a worker.
	for due := false; ; {
		full := len(batch) == size
		if !full && len(r.messages) > 0 {
			batch = append(batch, <-r.messages)
			continue
		}
		select {
		case m := <-lo.Ternary(full, nil, r.messages):
			batch = append(batch, m)
		case <-timer.C:
			due = true
		case lo.Ternary(full || due, batches, nil) <- batch:
			return true
		case <-r.stop.Done():
			return false
		}
	}
}

func (r *run) handleBatch(batch []*intake.Message, h BatchHandler) {
	if batch = slices.DeleteFunc(batch, func(m *intake.Message) bool { return !m.Begin(r.stop) }); len(batch) == 0 {
		return
	}
	ctx, cancel := r.context(batch[len(batch)-1].ChannelContext())
	defer cancel()
	var results []error
	err := r.protect(func() error {
		results = h(ctx, lo.Map(batch, func(m *intake.Message, _ int) Delivery { return Delivery{m.Delivery} }))
		if results != nil && len(results) != len(batch) {
			return fmt.Errorf("the batch handler returned %d results for %d messages", len(results), len(batch))
		}
		return nil
	})
	for i, m := range batch {
		result := err
		if err == nil && results != nil {
			result = results[i]
		}
		_ = m.Settle(verdictOf(result)) // as in handle
	}
}
