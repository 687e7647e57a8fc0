package stores

import (
	"context"
	"database/sql"
	"errors"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/pubsub/pubsub/dedupe"
	"github.com/pubsub/pubsub/dedupe/dedupetest"
	"github.com/pubsub/pubsub/test/internal/testdb"
)

func newStore(tb testing.TB, target testdb.Target, db *sql.DB, table string) *dedupe.SQLStore {
	tb.Helper()
	store, err := dedupe.NewSQLStore(db, dedupe.SQLStoreOptions{Dialect: target.Dialect, Table: table, Logger: quiet})
	check(tb, err)
	check(tb, store.CreateTable(tb.Context()))
	return store
}

func newGuard(tb testing.TB, opts dedupe.Options) *dedupe.Guard {
	tb.Helper()
	opts.Logger = quiet
	guard, err := dedupe.New(opts)
	check(tb, err)
	return guard
}

func succeed(context.Context) error { return nil }

func TestSQLStoreConforms(t *testing.T) {
	testdb.Each(t, func(t *testing.T, target testdb.Target) {
		dedupetest.TestStore(t, newStore(t, target, target.Open(t), testdb.Name()))
	})
}

func TestManyProcessesCanCreateATableAtOnce(t *testing.T) {
	testdb.Each(t, func(t *testing.T, target testdb.Target) {
		db, schema := target.Open(t), testdb.Name()
		exec(t, db, "CREATE SCHEMA "+schema)
		store, err := dedupe.NewSQLStore(db, dedupe.SQLStoreOptions{Dialect: target.Dialect, Table: schema + ".order"}) // a reserved word
		check(t, err)
		var wg sync.WaitGroup
		for range 8 {
			wg.Go(func() {
				if err := store.CreateTable(t.Context()); err != nil {
					t.Error(err)
				}
			})
		}
		wg.Wait()
		exec(t, db, store.Schema())
		check(t, store.Complete(t.Context(), "first write prunes", "a", time.Hour))
		check(t, store.Complete(t.Context(), "k", "a", time.Millisecond))
		eventually(t, "the row is pruned", func() bool {
			_, err := store.Prune(t.Context())
			check(t, err)
			return count(t, db, schema+".order") == 1
		})
	})
}

func TestSQLStorePrunesAsItGoes(t *testing.T) {
	testdb.Each(t, func(t *testing.T, target testdb.Target) {
		db, table := target.Open(t), testdb.Name()
		store := newStore(t, target, db, table)
		check(t, store.Complete(t.Context(), "kept", "a", time.Hour))
		for i := range 600 {
			check(t, store.Complete(t.Context(), strconv.Itoa(i), "a", time.Millisecond))
		}
		if n := count(t, db, table); n > 300 {
			t.Errorf("%d rows are left", n)
		}
		if state, err := store.Claim(t.Context(), "kept", "b", time.Hour); state != dedupe.Done {
			t.Errorf("got %v, %v", state, err)
		}
	}, testdb.Postgres, testdb.MariaDB)
}

func TestGuardWaitsOutADatabaseOutage(t *testing.T) {
	testdb.Each(t, func(t *testing.T, target testdb.Target) {
		db, proxy := target.OpenProxied(t)
		guard := newGuard(t, dedupe.Options{Store: newStore(t, target, db, testdb.Name())})
		proxy.BlackHole()
		returnsWithItsContext(t, func(ctx context.Context) error { return guard.Do(ctx, "other", succeed) })
		proxy.Refuse()
		if err := guard.Do(t.Context(), "k", succeed); !errors.Is(err, dedupe.ErrUnavailable) || guard.Stats().Ran != 0 {
			t.Fatalf("got %v, %+v", err, guard.Stats())
		}
		proxy.Restore()
		eventually(t, "the work runs", func() bool { return guard.Do(t.Context(), "k", succeed) == nil })
		if stats := guard.Stats(); stats.Ran != 1 {
			t.Errorf("stats %+v", stats)
		}
	})
}
