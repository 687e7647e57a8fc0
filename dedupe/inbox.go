package dedupe

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/pubsub/pubsub/internal/sqltable"
)

// InboxOptions configures an Inbox.
type InboxOptions struct {
	// Dialect is Postgres or MySQL. It has no default.
	Dialect Dialect
	// Table is the table's name, in lower case, optionally after a schema and a dot.
	// Default "pubsub_inbox".
	Table string
	// Prefix goes before every key, to keep apart the applications or virtual hosts that
	// share a table. Default none.
	Prefix string
	// Isolation is the level of the transactions that Do begins. Default: the database's.
	Isolation sql.IsolationLevel
	// Wait is how long Do waits for another transaction that has the same key. Default 1 s.
	Wait time.Duration
	// Postpone is how long Middleware puts a message off when its key is busy or the
	// database fails. Default 2 s.
	Postpone time.Duration
	// Retention is the least time that a marker is kept. Default 3 days.
	Retention time.Duration
	// Logger hears of database failures. Default slog.Default().
	Logger *slog.Logger
}

// Inbox makes a change to a SQL database exactly once for each key. It writes a marker in the
// transaction that makes the change, so the two commit or vanish together. It is safe for
// concurrent use and needs no closing.
type Inbox struct {
	*keyTable
	monitor                   *monitor
	prefix                    string
	isolation                 sql.IsolationLevel
	wait, postpone, retention time.Duration
	insert, insertBriefly     *sqltable.Statement
}

// NewInbox returns an inbox in db, without using db yet. Make its table with CreateTable or Schema.
func NewInbox(db *sql.DB, opts InboxOptions) (*Inbox, error) {
	keys, err := newKeyTable(db, opts.Dialect, opts.Table, "pubsub_inbox", opts.Logger)
	if err != nil {
		return nil, err
	}
	t := keys.table
	in := &Inbox{
		keyTable:  keys,
		monitor:   newMonitor(opts.Logger),
		prefix:    opts.Prefix,
		isolation: opts.Isolation,
		wait:      cmp.Or(opts.Wait, defaultWait),
		postpone:  cmp.Or(opts.Postpone, defaultPostpone),
		retention: cmp.Or(opts.Retention, defaultRetention),
	}
	// MariaDB goes on waiting for a lock after its client has left, unless it is told not to.
	// MySQL reads this as a comment.
	limit := fmt.Sprintf("/*M! SET STATEMENT innodb_lock_wait_timeout = %d FOR */ ", min(in.wait, time.Hour*24)/time.Second+1)
	const row = `INTO {table} (key_hash, expires_at) VALUES (?, {now+?})`
	insert := t.Pick(`INSERT `+row+` ON CONFLICT DO NOTHING`, `INSERT IGNORE `+row)
	in.insert, in.insertBriefly = t.Statement(insert), t.Statement(t.Pick("", limit)+insert)
	err = errors.Join(
		atLeast("Wait", in.wait, time.Millisecond),
		atLeast("Postpone", in.postpone, time.Millisecond),
		atLeast("Retention", in.retention, time.Millisecond),
	)
	if err != nil {
		return nil, err
	}
	return in, nil
}

// Stats returns the inbox's counters.
func (in *Inbox) Stats() Stats { return in.monitor.stats() }

// Do runs fn in a transaction and commits it, unless one has already committed for key. An
// empty key always runs. fn must neither commit nor roll back, and must return the error of any
// statement that fails.
//
// nil means that the change is committed, now or earlier. ErrBusy and ErrUnavailable mean that
// Do should be called again, which with a key is safe even if a commit's answer was lost. Any other
// error is fn's, ctx's, or the database's refusal to commit what fn did.
func (in *Inbox) Do(ctx context.Context, key string, fn func(context.Context, *sql.Tx) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	s, first, err := in.begin(ctx, key)
	if err != nil {
		return err
	}
	defer s.close(ctx)
	if !first {
		return nil
	}
	if err := in.end(ctx, s, fn(ctx, s.tx)); err != nil {
		return err
	}
	s.close(ctx) // pruning needs a connection, and the pool may have only this one
	if in.pruneDue() {
		in.tidy(ctx)
	}
	return nil
}

// Mark is Do for a caller that manages the transaction itself. It writes key's marker in tx, and
// reports whether this is the first time: if not, skip the work. While another transaction has
// the same key, it waits as long as ctx and the database allow. After an error, roll tx back.
func (in *Inbox) Mark(ctx context.Context, tx *sql.Tx, key string) (first bool, err error) {
	if tx == nil {
		return false, errors.New("dedupe: the transaction is nil")
	}
	if first, err = in.mark(ctx, tx, in.insert, key); err != nil {
		return false, in.monitor.unavailable(ctx, err)
	}
	if in.pruneDue() {
		// Not in tx, whose locks would last, and not waited for, since tx may hold the pool's
		// last connection. pruneTimeout ends it.
		go in.tidy(context.WithoutCancel(ctx))
	}
	return first, nil
}

func (in *Inbox) mark(ctx context.Context, tx *sql.Tx, insert *sqltable.Statement, key string) (bool, error) {
	if key == "" {
		in.monitor.unkeyed.Add(1)
		return true, nil
	}
	written, err := insert.Exec(ctx, tx, keyHash(in.prefix+key), in.retention.Microseconds())
	if err != nil {
		return false, err
	}
	in.monitor.store.Set(nil)
	if written == 0 {
		in.monitor.duplicates.Add(1)
		return false, nil
	}
	in.monitor.ran.Add(1)
	return true, nil
}

// begin opens a session and writes the marker in it. The database makes the insert wait for any
// other transaction with the same key, and then says whether that one committed.
func (in *Inbox) begin(ctx context.Context, key string) (s *session, first bool, err error) {
	if s, err = openSession(ctx, in.table.DB, in.isolation); err != nil {
		return nil, false, in.monitor.unavailable(ctx, err)
	}
	waiting, cancel := context.WithTimeout(ctx, in.wait)
	defer cancel()
	if first, err = in.mark(waiting, s.tx, in.insertBriefly, key); err == nil {
		return s, first, nil
	}
	busy := waiting.Err() != nil
	s.close(waiting)
	if busy {
		in.monitor.busy.Add(1)
		return nil, false, errors.Join(ErrBusy, ctx.Err())
	}
	return nil, false, in.monitor.unavailable(ctx, err)
}

// end commits if the work succeeded, and decides whose fault a failure is. A statement that the
// database refused is the message's; a connection that died under it is not.
func (in *Inbox) end(ctx context.Context, s *session, err error) error {
	if err == nil {
		if err = s.commit(ctx); err == nil {
			return nil
		}
		err = fmt.Errorf("dedupe: commit: %w", err)
	}
	// Drivers close the connection to stop a statement, so work that timed out proves nothing.
	timedOut := ctx.Err() != nil || errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled)
	if timedOut || s.alive(ctx) {
		return err
	}
	return in.monitor.unavailable(ctx, err)
}
