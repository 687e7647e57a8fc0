package stores

import (
	"context"
	"database/sql"
	"errors"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pubsub/pubsub/dedupe"
	"github.com/pubsub/pubsub/pubsubtest"
	"github.com/pubsub/pubsub/test/internal/testdb"
)

// ledger is an inbox, and a table in which each effect leaves a row.
type ledger struct {
	*dedupe.Inbox
	db               *sql.DB
	markers, effects string
}

// newLedger waits long by default, so that a loaded machine does not look like a busy key.
func newLedger(tb testing.TB, target testdb.Target, db *sql.DB, opts dedupe.InboxOptions) ledger {
	tb.Helper()
	opts.Dialect, opts.Table, opts.Logger = target.Dialect, testdb.Name(), quiet
	if opts.Wait == 0 {
		opts.Wait = patience
	}
	inbox, err := dedupe.NewInbox(db, opts)
	check(tb, err)
	check(tb, inbox.CreateTable(tb.Context()))
	l := ledger{inbox, db, opts.Table, testdb.Name()}
	exec(tb, db, "CREATE TABLE "+l.effects+" (n int)")
	return l
}

func (l ledger) effect(ctx context.Context, tx *sql.Tx) error {
	_, err := tx.ExecContext(ctx, "INSERT INTO "+l.effects+" VALUES (1)")
	return err
}

// hold leaves a transaction open that has marked key and had its effect.
func (l ledger) hold(t *testing.T, key string) *sql.Tx {
	t.Helper()
	tx := begin(t, l.db)
	if first, err := l.Mark(t.Context(), tx, key); !first {
		t.Fatalf("Mark = %v, %v", first, err)
	}
	check(t, l.effect(t.Context(), tx))
	return tx
}

func TestInboxKeysCompareExactly(t *testing.T) {
	testdb.Each(t, func(t *testing.T, target testdb.Target) {
		l := newLedger(t, target, target.Open(t), dedupe.InboxOptions{})
		long := strings.Repeat("k", 1<<20)
		keys := []string{"a", "A", "a ", "á", "a\x00", "\xff", "\xfe", "😀", "😁", "'; --", long + "1", long + "2", ""}
		for range 2 {
			for _, key := range keys {
				check(t, l.Do(t.Context(), key, l.effect))
			}
		}
		expectRows(t, l.db, l.effects, len(keys)+1) // the empty key runs twice
		if got := l.Stats(); got != (dedupe.Stats{Ran: 12, Duplicates: 12, Unkeyed: 2}) {
			t.Errorf("stats %+v", got)
		}
	})
}

func TestInboxUndoesFailedWorkAndRunsItAgain(t *testing.T) {
	testdb.Each(t, func(t *testing.T, target testdb.Target) {
		db := target.Open(t)
		db.SetMaxOpenConns(1) // a leaked connection would hang the test
		l := newLedger(t, target, db, dedupe.InboxOptions{})
		for _, fail := range []func(context.Context, *sql.Tx) error{
			func(context.Context, *sql.Tx) error { return errFailed },
			func(context.Context, *sql.Tx) error { panic(errFailed) },
			func(_ context.Context, tx *sql.Tx) error { return tx.Rollback() },
			func(ctx context.Context, tx *sql.Tx) error {
				_, err := tx.ExecContext(ctx, "SELECT no_such_column")
				return err
			},
		} {
			err := errFailed
			func() {
				defer func() { _ = recover() }()
				err = l.Do(t.Context(), "k", func(ctx context.Context, tx *sql.Tx) error {
					check(t, l.effect(ctx, tx))
					return fail(ctx, tx)
				})
			}()
			if err == nil || errors.Is(err, dedupe.ErrUnavailable) {
				t.Fatalf("got %v, want the work's own failure", err)
			}
		}
		check(t, l.Do(t.Context(), "k", l.effect))
		expectRows(t, db, l.effects, 1)
	})
}

func TestRefusedCommitIsTheWorksFault(t *testing.T) {
	testdb.Each(t, func(t *testing.T, target testdb.Target) {
		l := newLedger(t, target, target.Open(t), dedupe.InboxOptions{})
		exec(t, l.db, "ALTER TABLE "+l.effects+" ADD UNIQUE (n) DEFERRABLE INITIALLY DEFERRED")
		check(t, l.Do(t.Context(), "a", l.effect))
		if err := l.Do(t.Context(), "b", l.effect); err == nil || errors.Is(err, dedupe.ErrUnavailable) {
			t.Errorf("a deferred constraint: got %v", err)
		}
		err := l.Do(t.Context(), "c", func(ctx context.Context, tx *sql.Tx) error {
			_, _ = tx.ExecContext(ctx, "SELECT no_such_column")
			return nil
		})
		if err == nil || errors.Is(err, dedupe.ErrUnavailable) {
			t.Errorf("a swallowed error: got %v", err)
		}
		expectRows(t, l.db, l.markers, 1)
	}, testdb.Postgres, testdb.PostgresPQ)
}

func TestRacingInboxWorkHasOneEffect(t *testing.T) {
	testdb.Each(t, func(t *testing.T, target testdb.Target) {
		for _, level := range []sql.IsolationLevel{sql.LevelDefault, sql.LevelSerializable} {
			l := newLedger(t, target, target.Open(t), dedupe.InboxOptions{Isolation: level})
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			var tries [20]atomic.Int32
			var wg sync.WaitGroup
			for range 4 {
				wg.Go(func() {
					for i := 0; i < len(tries) && ctx.Err() == nil; {
						err := l.Do(ctx, strconv.Itoa(i), func(ctx context.Context, tx *sql.Tx) error {
							if err := l.effect(ctx, tx); err != nil || tries[i].Add(1) > 1 {
								return err
							}
							return errFailed
						})
						if err == nil {
							i++
						}
					}
				})
			}
			wg.Wait()
			cancel()
			expectRows(t, l.db, l.effects, len(tries))
		}
	}, testdb.Postgres, testdb.MariaDB)
}

func TestKeyInAnOpenTransactionIsBusyNotDone(t *testing.T) {
	testdb.Each(t, func(t *testing.T, target testdb.Target) {
		l := newLedger(t, target, target.Open(t), dedupe.InboxOptions{Wait: 200 * time.Millisecond})
		for key, end := range map[string]func(*sql.Tx) error{"commits": (*sql.Tx).Commit, "fails": (*sql.Tx).Rollback} {
			tx := l.hold(t, key)
			if err := l.Do(t.Context(), key, l.effect); !errors.Is(err, dedupe.ErrBusy) {
				t.Fatalf("got %v", err)
			}
			check(t, end(tx))
			eventually(t, "the key is settled", func() bool { return l.Do(t.Context(), key, l.effect) == nil })
		}
		expectRows(t, l.db, l.effects, 2)
	})
}

// INSERT IGNORE turns many errors into "no row written", which the inbox takes for a duplicate.
func TestLockTimeoutIsNotTakenForADuplicate(t *testing.T) {
	testdb.Each(t, func(t *testing.T, target testdb.Target) {
		l := newLedger(t, target, target.Open(t), dedupe.InboxOptions{})
		l.hold(t, "k")
		tx := begin(t, l.db)
		_, err := tx.ExecContext(t.Context(), "SET innodb_lock_wait_timeout = 1")
		check(t, err)
		if first, err := l.Mark(t.Context(), tx, "k"); !errors.Is(err, dedupe.ErrUnavailable) {
			t.Errorf("Mark = %v, %v", first, err)
		}
	}, testdb.MariaDB)
}

func TestLostConnectionIsNotTheWorksFault(t *testing.T) {
	testdb.Each(t, func(t *testing.T, target testdb.Target) {
		db, proxy := target.OpenProxied(t)
		l := newLedger(t, target, db, dedupe.InboxOptions{})
		unavailable := func(when string, work func(context.Context, *sql.Tx) error) {
			t.Helper()
			if err := l.Do(t.Context(), "k", work); !errors.Is(err, dedupe.ErrUnavailable) {
				t.Fatalf("%s: got %v", when, err)
			}
		}
		proxy.Refuse()
		unavailable("before", l.effect)
		proxy.Restore()
		unavailable("during", func(ctx context.Context, tx *sql.Tx) error {
			proxy.Cut()
			return l.effect(ctx, tx)
		})
		unavailable("at the commit", func(ctx context.Context, tx *sql.Tx) error {
			defer proxy.Cut()
			return l.effect(ctx, tx)
		})
		eventually(t, "the work commits", func() bool { return l.Do(t.Context(), "k", l.effect) == nil })
		expectRows(t, db, l.effects, 1)
	})
}

func TestCommitWhoseAnswerIsLostIsNotRepeated(t *testing.T) {
	testdb.Each(t, func(t *testing.T, target testdb.Target) {
		db, proxy := target.OpenProxied(t)
		l, direct := newLedger(t, target, db, dedupe.InboxOptions{}), target.Open(t)
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		result := make(chan error, 1)
		go func() {
			result <- l.Do(ctx, "k", func(ctx context.Context, tx *sql.Tx) error {
				defer proxy.Drop(pubsubtest.ToClient)
				return l.effect(ctx, tx)
			})
		}()
		eventually(t, "the commit lands", func() bool { return count(t, direct, l.effects) == 1 })
		cancel()
		if err := <-result; err == nil { // and it returns, though the driver still waits
			t.Fatal("an unanswered commit counted as a success")
		}
		proxy.Cut()
		eventually(t, "the key is found done", func() bool { return l.Do(t.Context(), "k", l.effect) == nil })
		expectRows(t, direct, l.effects, 1)
	})
}

func TestInboxPrunesOnlyOldMarkersAndWaitsForNobody(t *testing.T) {
	testdb.Each(t, func(t *testing.T, target testdb.Target) {
		db := target.Open(t)
		l := newLedger(t, target, db, dedupe.InboxOptions{Retention: time.Millisecond})
		lasting, err := dedupe.NewInbox(db, dedupe.InboxOptions{Dialect: target.Dialect, Table: l.markers, Prefix: "other:", Wait: patience})
		check(t, err)
		check(t, lasting.Do(t.Context(), "0", l.effect))
		for i := range 300 {
			check(t, l.Do(t.Context(), strconv.Itoa(i), l.effect))
		}
		expectRows(t, db, l.effects, 301)
		if n := count(t, db, l.markers); n > 150 {
			t.Errorf("%d markers are left", n)
		}
		l.hold(t, "open")
		eventually(t, "one marker is left", func() bool {
			_, err := l.Prune(t.Context())
			check(t, err)
			return count(t, db, l.markers) == 1
		})
		check(t, lasting.Do(t.Context(), "0", l.effect))
		expectRows(t, db, l.effects, 301)
	}, testdb.Postgres, testdb.MariaDB)
}
