package dedupe

import (
	"cmp"
	"context"
	"database/sql"
	"embed"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"time"

	"github.com/pubsub/pubsub/internal/report"
	"github.com/pubsub/pubsub/internal/sqltable"
)

// Dialect is a family of SQL databases.
type Dialect = sqltable.Dialect

// The dialects.
const (
	// Postgres is PostgreSQL.
	Postgres = sqltable.Postgres
	// MySQL is MySQL 8.0 or MariaDB 10.6, or later.
	MySQL = sqltable.MySQL
)

//go:embed schema/*.sql
var schemas embed.FS

// Writers prune as they go, so there is no goroutine to start or stop. A round removes up to
// twice what was written since the last, so the table cannot outgrow the pruning.
const (
	pruneBatch    = 500
	pruneWrites   = pruneBatch / 2
	pruneInterval = time.Minute
	pruneTimeout  = 5 * time.Second
)

// keyTable is a table of keys that expire: what SQLStore and Inbox have in common.
type keyTable struct {
	table   *sqltable.Table
	pruning *report.Condition

	mu     sync.Mutex // guards writes and pruned
	writes int
	pruned time.Time
}

func newKeyTable(db *sql.DB, dialect Dialect, name, defaultName string, log *slog.Logger) (*keyTable, error) {
	table, err := sqltable.New(db, dialect, name, defaultName, schemas)
	if err != nil {
		return nil, fmt.Errorf("dedupe: %w", err)
	}
	log = cmp.Or(log, slog.Default()).With("table", table.Name)
	return &keyTable{table: table, pruning: report.New(log, "dedupe: cannot prune", "dedupe: pruning works again")}, nil
}

// Schema returns the SQL that creates the table, for a migration tool.
func (t *keyTable) Schema() string { return t.table.Schema() }

// CreateTable creates the table unless it exists. Many processes may call it at once.
func (t *keyTable) CreateTable(ctx context.Context) error {
	if err := t.table.Create(ctx); err != nil {
		return fmt.Errorf("dedupe: create table %s: %w", t.table.Name, err)
	}
	return nil
}

// Prune deletes every expired row and returns their number. Ordinary use prunes as it goes;
// this is for a table that has fallen idle.
func (t *keyTable) Prune(ctx context.Context) (int, error) {
	for total := 0; ; {
		n, err := t.pruneOnce(ctx)
		if err != nil {
			return total, fmt.Errorf("dedupe: prune table %s: %w", t.table.Name, err)
		}
		if total += n; n < pruneBatch {
			return total, nil
		}
	}
}

// pruneDue counts a write, and reports whether its writer should prune.
func (t *keyTable) pruneDue() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.writes++; t.writes < pruneWrites && time.Since(t.pruned) < pruneInterval {
		return false
	}
	t.writes, t.pruned = 0, time.Now()
	return true
}

// tidy is one round of pruning, on which the writer's own success does not depend.
func (t *keyTable) tidy(ctx context.Context) {
	limited, cancel := context.WithTimeout(ctx, pruneTimeout)
	defer cancel()
	if _, err := t.pruneOnce(limited); ctx.Err() == nil {
		t.pruning.Set(err)
	}
}

func (t *keyTable) pruneOnce(ctx context.Context) (int, error) {
	const expired = `FROM {table} {by index} WHERE expires_at <= {now}
		ORDER BY expires_at LIMIT ? FOR UPDATE SKIP LOCKED`
	if t.table.Dialect == Postgres {
		return sqltable.Exec(ctx, t.table.DB, t.table.SQL(`DELETE FROM {table} WHERE key_hash = ANY(ARRAY(SELECT key_hash `+expired+`))`), pruneBatch)
	}
	var n int
	err := t.table.InTx(ctx, func(tx *sql.Tx) error {
		keys, err := sqltable.Select(ctx, tx, func(key *string) []any { return []any{key} },
			t.table.SQL(`SELECT HEX(key_hash) `+expired), pruneBatch)
		if err != nil || len(keys) == 0 {
			return err
		}
		n, err = sqltable.Exec(ctx, tx, t.table.SQL(`{delete listed} ON key_hash = UNHEX(item)`), `["`+strings.Join(keys, `","`)+`"]`)
		return err
	})
	if err != nil {
		return 0, err
	}
	return n, nil
}

// keyHash returns key as the key_hash column holds it.
func keyHash(key string) []byte {
	id := digestOf(key)
	return id[:]
}
