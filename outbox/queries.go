package outbox

import (
	"context"
	"database/sql"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/samber/lo"

	"github.com/pubsub/pubsub/internal/sqltable"
)

// A row in line has the Unix epoch as its retry_at, so one index gives both lanes in order and
// neither reads the other's rows. Comparing with the next year spares any question of time zones.
const (
	inLine     = `retry_at < '1971-01-01'`
	backingOff = `retry_at >= '1971-01-01'`
	dueAgain   = backingOff + ` AND retry_at <= {now}`
)

// idInArray is for PostgreSQL, where one parameter makes one prepared statement whatever the count.
const idInArray = `id = ANY(CAST(? AS bigint[]))`

// idsPerStatement stays below the 1,000 at which MariaDB turns a list into a join.
const idsPerStatement = 999

const rowSize = `OCTET_LENGTH(envelope) + OCTET_LENGTH(body)`

func (o *Outbox) lockQuery(where string, skipLocked bool) string {
	return o.table.SQL(`SELECT id, attempts, format, ` + rowSize + `,
		CASE WHEN ` + rowSize + ` <= ? THEN envelope END, CASE WHEN ` + rowSize + ` <= ? THEN body END
		FROM {table} {by index} WHERE ` + where + ` ORDER BY retry_at, id LIMIT ? FOR UPDATE` + lo.Ternary(skipLocked, " SKIP LOCKED", ""))
}

// lock takes the next rows for tx. Those of up to small bytes come whole, and the others without
// their envelope and body, so that the size of what is read is known beforehand.
func (o *Outbox) lock(ctx context.Context, tx *sql.Tx, query string, limit, small int, lifetime time.Duration) ([]row, error) {
	if o.table.Dialect == Postgres {
		// The timeout frees the rows of a relay that has frozen or been cut off. The rest is
		// because a queue's statistics are always stale: a plan made for an empty table would
		// sort or scan a whole backlog for every batch.
		_, err := sqltable.Exec(ctx, tx, `SELECT set_config('idle_in_transaction_session_timeout', $1, true),
			set_config('enable_sort', 'off', true), set_config('enable_seqscan', 'off', true)`,
			strconv.FormatInt(lifetime.Milliseconds(), 10))
		if err != nil {
			return nil, err
		}
	}
	return sqltable.Select(ctx, tx,
		func(r *row) []any { return []any{&r.id, &r.attempts, &r.format, &r.size, &r.envelope, &r.body} }, query, small, small, limit)
}

// complete reads what lock has left out of rows.
func (o *Outbox) complete(ctx context.Context, tx *sql.Tx, rows []row, small int) error {
	large := map[int64]*row{}
	for i, r := range rows {
		if r.size > small {
			large[r.id] = &rows[i]
		}
	}
	return o.forIDs(lo.Keys(large), func(where string, args []any) error {
		contents, err := sqltable.Select(ctx, tx, func(r *row) []any { return []any{&r.id, &r.envelope, &r.body} },
			o.table.SQL(`SELECT id, envelope, body FROM {table} {by key} WHERE `+where), args...)
		for _, c := range contents {
			large[c.id].envelope, large[c.id].body = c.envelope, c.body
		}
		return err
	})
}

// record deletes the rows that were confirmed, and notes in the others what went wrong.
func (o *Outbox) record(ctx context.Context, tx *sql.Tx, result outcome) error {
	if _, err := o.remove(ctx, tx, result.confirmed, "TRUE"); err != nil {
		return fmt.Errorf("delete published rows: %w", err)
	}
	for s, ids := range result.kept {
		set, args := `last_error = ?`, []any{s.text}
		if s.counted {
			set += `, attempts = LEAST(attempts, 2147483646) + 1`
		}
		if s.backoff > 0 {
			set, args = set+`, retry_at = {now+?}`, append(args, s.backoff.Microseconds())
		}
		if _, err := o.update(ctx, tx, ids, "TRUE", set, args...); err != nil {
			return fmt.Errorf("record failures: %w", err)
		}
	}
	return nil
}

// remove deletes those of the rows that meet a condition, and counts them.
func (o *Outbox) remove(ctx context.Context, q sqltable.Querier, ids []int64, condition string) (int, error) {
	if len(ids) == 0 {
		return 0, nil
	}
	query := o.table.Pick(`DELETE FROM {table} WHERE `+idInArray, `{delete listed} ON id = CAST(item AS SIGNED)`)
	return sqltable.Exec(ctx, q, o.table.SQL(query+` AND `+condition), o.array(ids))
}

// update changes those of the rows that meet a condition, and counts them.
func (o *Outbox) update(ctx context.Context, q sqltable.Querier, ids []int64, condition, set string, values ...any) (int, error) {
	total := 0
	err := o.forIDs(ids, func(where string, args []any) error {
		query := `UPDATE {table} {by key} SET ` + set + ` WHERE ` + where + ` AND ` + condition
		n, err := sqltable.Exec(ctx, q, o.table.SQL(query), slices.Concat(values, args)...)
		total += n
		return err
	})
	return total, err
}

// forIDs calls fn with conditions that together match ids, and their parameters.
func (o *Outbox) forIDs(ids []int64, fn func(where string, args []any) error) error {
	if o.table.Dialect == Postgres && len(ids) > 0 {
		return fn(idInArray, []any{o.array(ids)})
	}
	for some := range slices.Chunk(ids, idsPerStatement) {
		if err := fn(`id IN (`+sqltable.List("?", len(some))+`)`, lo.ToAnySlice(some)); err != nil {
			return err
		}
	}
	return nil
}

// array returns ids as one parameter: a PostgreSQL array, or JSON. As text it suits every driver.
func (o *Outbox) array(ids []int64) string {
	list := strings.Join(lo.Map(ids, func(id int64, _ int) string { return strconv.FormatInt(id, 10) }), ",")
	return o.table.Pick("{", "[") + list + o.table.Pick("}", "]")
}
