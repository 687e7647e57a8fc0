package sqltable

import (
	"context"
	"database/sql"
	"runtime"
	"strings"
	"sync/atomic"
	"time"
)

// prepareTimeout bounds an attempt to prepare a Statement.
const prepareTimeout = 5 * time.Second

// Statement is a statement that runs for every message. With MySQL it is prepared once for each
// connection, which otherwise takes a round trip each time. With PostgreSQL that is left to the
// driver: a named statement does not pass every connection pooler.
type Statement struct {
	db        *sql.DB
	query     string
	prepared  atomic.Pointer[sql.Stmt]
	requested atomic.Bool
}

// Statement returns a statement for a template, as SQL takes it. It needs no closing.
func (t *Table) Statement(template string) *Statement {
	s := &Statement{db: t.DB, query: t.SQL(template)}
	s.requested.Store(t.Dialect == Postgres)
	return s
}

// Exec runs the statement as the function Exec does: in tx, or on its own if that is nil.
func (s *Statement) Exec(ctx context.Context, tx *sql.Tx, args ...any) (int, error) {
	return affected(ctx, func() (sql.Result, error) { return s.Run(ctx, tx, args...) })
}

// Run is Exec on the caller's goroutine. It does not read args after it has returned, but leaves
// it to the driver to return when ctx ends.
func (s *Statement) Run(ctx context.Context, tx *sql.Tx, args ...any) (sql.Result, error) {
	prepared := s.prepared.Load()
	if prepared == nil && s.requested.CompareAndSwap(false, true) {
		go s.prepare() // not waited for, since tx may hold the pool's last connection
	}
	defer runtime.KeepAlive(s)
	switch {
	case prepared == nil && tx == nil:
		return s.db.ExecContext(ctx, s.query, args...)
	case tx == nil:
		return prepared.ExecContext(ctx, args...)
	case prepared != nil:
		inTx := tx.StmtContext(ctx, prepared)
		defer inTx.Close()
		// database/sql refuses a transaction from another pool before anything runs, with no sentinel.
		if result, err := inTx.ExecContext(ctx, args...); err == nil || !strings.HasPrefix(err.Error(), "sql: Tx.Stmt:") {
			return result, err
		}
	}
	return tx.ExecContext(ctx, s.query, args...)
}

func (s *Statement) prepare() {
	ctx, cancel := context.WithTimeout(context.Background(), prepareTimeout)
	defer cancel()
	prepared, err := s.db.PrepareContext(ctx, s.query) //nolint:sqlclosecheck // by the cleanup
	if err != nil {
		s.requested.Store(false) // running it reports the cause
		return
	}
	runtime.AddCleanup(s, func(prepared *sql.Stmt) { go prepared.Close() }, prepared)
	s.prepared.Store(prepared)
}
