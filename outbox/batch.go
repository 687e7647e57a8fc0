package outbox

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/linger"
)

// relayBatch locks rows, publishes them and records the results, all in one transaction. If the
// relay dies at any point, the database undoes it and frees the rows for another.
func (r *Relay) relayBatch(ctx context.Context, l *lane, grace time.Duration) (more bool, err error) {
	if err := ctx.Err(); err != nil {
		return false, err
	}
	publishing, stopPublishing := linger.After(ctx, grace)
	defer stopPublishing()
	storing, stopStoring := linger.After(publishing, grace)
	defer stopStoring()
	lifetime := 3 * r.opts.Timeout
	storing, cancel := context.WithTimeout(storing, lifetime)
	defer cancel()

	var result outcome
	var full bool
	err = r.box.table.InTx(storing, func(tx *sql.Tx) error {
		limit := int(l.limit.Load())
		small := min(r.opts.BatchBytes/limit, math.MaxInt32)
		locked, err := r.box.lock(storing, tx, l.query, limit, small, lifetime)
		if err != nil || len(locked) == 0 {
			return err
		}
		n := fitting(locked, r.opts.BatchBytes)
		if full = n == limit || n < len(locked); full {
			l.limit.Store(int64(min(2*n, r.opts.BatchSize)))
		}
		rows := locked[:n]
		if err := r.box.complete(storing, tx, rows, small); err != nil {
			return err
		}
		slices.SortFunc(rows, func(a, b row) int { return cmp.Compare(a.id, b.id) })
		result = r.opts.judge(rows, r.publish(publishing, rows))
		return r.box.record(storing, tx, result)
	})
	if err != nil {
		return false, err
	}
	r.published.Add(uint64(len(result.confirmed)))
	r.failed.Add(result.attempts)
	if result.failure != nil {
		r.failures.Set(result.failure)
	}
	return full, result.outage
}

// publish returns each row's error, or nil if the broker confirmed it.
func (r *Relay) publish(ctx context.Context, rows []row) []error {
	errs := make([]error, len(rows))
	msgs := make([]pubsub.Message, 0, len(rows))
	from := make([]int, 0, len(rows)) // the row of each message
	for i, row := range rows {
		var msg pubsub.Message
		if msg, errs[i] = row.decode(); errs[i] == nil {
			msgs, from = append(msgs, msg), append(from, i)
		}
	}
	ctx, cancel := context.WithTimeout(ctx, r.opts.Timeout)
	defer cancel()
	err := r.publisher.PublishBatch(ctx, msgs)
	batch, _ := errors.AsType[*pubsub.BatchError](err)
	for m, i := range from {
		if errs[i] = err; batch != nil && len(batch.Errors) == len(msgs) {
			errs[i] = batch.Errors[m]
		}
	}
	return errs
}

// outcome is what to do with the rows of a batch.
type outcome struct {
	confirmed []int64
	kept      map[setback][]int64 // rows that failed alike share a statement
	attempts  uint64              // failures that count against their message
	failure   error               // one of those
	outage    error               // a failure that was not its message's fault
}

// A setback is the change to a row that was not published.
type setback struct {
	text    string
	counted bool
	backoff time.Duration // 0: the row keeps its place
}

// silentTries is how often a row keeps its place while the broker confirms nothing at all. With
// default options that is twice as long as it takes to notice a dead link.
const silentTries = 3

// judge tells a message's own failure, which moves it out of the way, from the broker's, which
// must not disturb the order.
func (o RelayOptions) judge(rows []row, errs []error) outcome {
	result := outcome{kept: map[setback][]int64{}}
	brokerAnswers := slices.Contains(errs, nil)
	for i, r := range rows {
		err := errs[i]
		if err == nil {
			result.confirmed = append(result.confirmed, r.id)
			continue
		}
		s := setback{text: errorText(err)}
		unconfirmed := errors.Is(err, pubsub.ErrUnconfirmed)
		switch {
		case errors.Is(err, pubsub.ErrClosed), errors.Is(err, context.Canceled),
			errors.Is(err, context.DeadlineExceeded) && !unconfirmed:
			if !errors.Is(result.outage, pubsub.ErrClosed) {
				result.outage = err
			}
		case unconfirmed && (r.attempts == 0 || r.attempts < silentTries && !brokerAnswers):
			// The link may have broken, or this message's queue may be stuck. The next tries
			// tell: a broken link confirms nothing, and once it is noticed nothing is sent.
			s.counted, result.outage = true, cmp.Or(result.outage, err)
		default:
			s.counted, s.backoff = true, o.backoff(r.attempts)
			result.failure = fmt.Errorf("row %d: %w", r.id, err)
		}
		if s.counted {
			result.attempts++
		}
		result.kept[s] = append(result.kept[s], r.id)
	}
	return result
}

// backoff returns the wait for a message that has just failed, after this many earlier failures.
func (o RelayOptions) backoff(attempts int) time.Duration {
	attempts = max(attempts, 0)
	if o.MinBackOff > o.MaxBackOff>>attempts {
		return o.MaxBackOff
	}
	return o.MinBackOff << attempts
}
