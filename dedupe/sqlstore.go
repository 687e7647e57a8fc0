package dedupe

import (
	"context"
	"database/sql"
	"log/slog"
	"time"

	"github.com/pubsub/pubsub/internal/sqltable"
)

// SQLStoreOptions configures a SQLStore.
type SQLStoreOptions struct {
	// Dialect is Postgres or MySQL. It has no default.
	Dialect Dialect
	// Table is the table's name, in lower case, optionally after a schema and a dot.
	// Default "pubsub_dedupe".
	Table string
	// Logger hears when pruning fails. Default slog.Default().
	Logger *slog.Logger
}

// SQLStore is a Store in PostgreSQL, MySQL or MariaDB. Leases run on the database's clock.
// If the work itself is a change to that database, an Inbox is stronger and cheaper.
type SQLStore struct {
	*keyTable
	claim, complete, renew *sqltable.Statement
	read                   string
}

// NewSQLStore returns a store in db, without using db yet. Make its table with CreateTable or Schema.
func NewSQLStore(db *sql.DB, opts SQLStoreOptions) (*SQLStore, error) {
	keys, err := newKeyTable(db, opts.Dialect, opts.Table, "pubsub_dedupe", opts.Logger)
	if err != nil {
		return nil, err
	}
	t := keys.table
	return &SQLStore{
		keyTable: keys,
		claim:    upsert(t, "FALSE", t.Pick(" AND NOT held.done", " AND NOT done")),
		complete: upsert(t, "TRUE", ""),
		renew: t.Statement(`UPDATE {table} {by key} SET expires_at = {now+?}
			WHERE key_hash = ? AND owner = ? AND NOT done AND expires_at > {now}`),
		read: t.SQL(`SELECT owner, done FROM {table} WHERE key_hash = ?`),
	}, nil
}

// upsert returns a statement that writes a row unless a live one is in its way. The owner's
// own row is not in its way if it also meets the condition own.
func upsert(t *sqltable.Table, done, own string) *sqltable.Statement {
	values := ` (key_hash, owner, done, expires_at) VALUES (?, ?, ` + done + `, {now+?}) `
	if t.Dialect == Postgres {
		return t.Statement(`INSERT INTO {table} AS held` + values + `ON CONFLICT (key_hash) DO UPDATE
			SET owner = excluded.owner, done = excluded.done, expires_at = excluded.expires_at
			WHERE held.expires_at <= {now} OR held.owner = excluded.owner` + own)
	}
	// Each assignment sees those before it. In this order none of them changes the condition.
	free := `expires_at <= {now} OR owner = VALUES(owner)` + own
	return t.Statement(`INSERT INTO {table}` + values + `ON DUPLICATE KEY UPDATE
		done = IF(` + free + `, VALUES(done), done),
		owner = IF(` + free + `, VALUES(owner), owner),
		expires_at = IF(` + free + `, VALUES(expires_at), expires_at)`)
}

// Claim implements Store.
func (s *SQLStore) Claim(ctx context.Context, key, owner string, lease time.Duration) (State, error) {
	hash := keyHash(key)
	written, err := s.claim.Exec(ctx, nil, hash, []byte(owner), lease.Microseconds())
	if err != nil {
		return 0, err
	}
	// What MySQL counts as affected depends on a connection flag, so there the row must tell.
	// INSERT IGNORE would tell, but racing claims deadlock on its shared locks.
	if written > 0 && s.table.Dialect == Postgres {
		return Yours, nil
	}
	type row struct {
		owner string
		done  bool
	}
	switch rows, err := sqltable.Select(ctx, s.table.DB, func(r *row) []any { return []any{&r.owner, &r.done} }, s.read, hash); {
	case err != nil:
		return 0, err
	case len(rows) == 1 && rows[0].done:
		return Done, nil
	case len(rows) == 1 && rows[0].owner == owner:
		return Yours, nil
	}
	return Busy, nil
}

// Renew implements Store.
func (s *SQLStore) Renew(ctx context.Context, key, owner string, lease time.Duration) (bool, error) {
	written, err := s.renew.Exec(ctx, nil, lease.Microseconds(), keyHash(key), []byte(owner))
	return written > 0, err
}

// Complete implements Store.
func (s *SQLStore) Complete(ctx context.Context, key, owner string, retention time.Duration) error {
	_, err := s.complete.Exec(ctx, nil, keyHash(key), []byte(owner), retention.Microseconds())
	if err == nil && s.pruneDue() {
		s.tidy(ctx)
	}
	return err
}

// Release implements Store. It ends the lease and leaves the row to be pruned, because MySQL
// deadlocks the inserts that race for a key that was just deleted.
func (s *SQLStore) Release(ctx context.Context, key, owner string) error {
	_, err := s.Renew(ctx, key, owner, -time.Second)
	return err
}
