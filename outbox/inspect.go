package outbox

import (
	"context"
	"database/sql"
	"fmt"
	"time"

	"github.com/samber/lo"

	"github.com/pubsub/pubsub/internal/sqltable"
)

// Backlog describes the committed messages that are not yet published.
type Backlog struct {
	Messages int           // all of them
	Failed   int           // those that have failed and are backing off
	Oldest   time.Duration // the age of the oldest
}

// Backlog measures the outbox, for a metric or an alert. It reads every row's bookkeeping.
func (o *Outbox) Backlog(ctx context.Context) (Backlog, error) {
	query := `SELECT COUNT(*), COUNT(CASE WHEN ` + backingOff + ` THEN 1 END), ` + o.nanos("MIN(created_at)", "{now}") + ` FROM {table}`
	rows, err := sqltable.Select(ctx, o.table.DB, func(b *Backlog) []any { return []any{&b.Messages, &b.Failed, &b.Oldest} }, o.table.SQL(query))
	return lo.FirstOrEmpty(rows), o.wrap("measure", err)
}

// Failure is a message that has failed and is backing off.
type Failure struct {
	ID int64 // the row's id, for Retry and Discard
	//nolint:revive // spelled as in amqp.Publishing
	MessageId  string        // empty, like RoutingKey, if the row cannot be read
	RoutingKey string        // where it was going
	Attempts   int           // how many times it has failed
	Error      string        // the last failure
	RetryIn    time.Duration // the time to its next attempt; negative if that is overdue
}

// Failures returns up to limit failed messages with an ID above after, in the order of their IDs.
func (o *Outbox) Failures(ctx context.Context, after int64, limit int) ([]Failure, error) {
	if limit <= 0 {
		return nil, o.wrap("list failures", fmt.Errorf("the limit is %d: it must be positive", limit))
	}
	type failedRow struct {
		row
		text    sql.NullString
		retryIn time.Duration
	}
	query := `SELECT id, attempts, format, envelope, last_error, ` + o.nanos("{now}", "retry_at") + `
		FROM {table} WHERE ` + backingOff + ` AND id > ? ORDER BY id LIMIT ?`
	rows, err := sqltable.Select(ctx, o.table.DB, func(r *failedRow) []any {
		return []any{&r.id, &r.attempts, &r.format, &r.envelope, &r.text, &r.retryIn}
	}, o.table.SQL(query), after, limit)
	return lo.Map(rows, func(r failedRow, _ int) Failure {
		msg, _ := r.decode() // a row that cannot be read says so in its error
		return Failure{r.id, msg.MessageId, msg.RoutingKey, r.attempts, r.text.String, r.retryIn}
	}), o.wrap("list failures", err)
}

// Retry makes the failed messages with these IDs due now, and returns how many it found.
func (o *Outbox) Retry(ctx context.Context, ids ...int64) (int, error) {
	n, err := o.update(ctx, o.table.DB, ids, backingOff, `retry_at = {now}`)
	return n, o.wrap("retry", err)
}

// Discard deletes the failed messages with these IDs for good, and returns how many it found.
func (o *Outbox) Discard(ctx context.Context, ids ...int64) (int, error) {
	n, err := o.remove(ctx, o.table.DB, ids, backingOff)
	return n, o.wrap("discard", err)
}

// nanos returns SQL for the time between two timestamps, up to what a time.Duration holds.
// Reading a timestamp itself would depend on the driver's settings.
func (o *Outbox) nanos(from, to string) string {
	micros := o.table.Pick(
		`CAST(EXTRACT(EPOCH FROM `+to+` - `+from+`) * 1000000 AS bigint)`,
		`TIMESTAMPDIFF(MICROSECOND, `+from+`, `+to+`)`)
	return `LEAST(COALESCE(` + micros + `, 0), 9000000000000000) * 1000`
}
