// Package stores tests dedupe and outbox on real databases.
package stores

import (
	"context"
	"database/sql"
	"errors"
	"log/slog"
	"testing"
	"time"

	"github.com/pubsub/pubsub/test/internal/testdb"
)

func TestMain(m *testing.M) { testdb.Main(m) }

const patience = time.Minute

var (
	quiet     = slog.New(slog.DiscardHandler)
	errFailed = errors.New("the work failed")
)

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func eventually(tb testing.TB, what string, holds func() bool) {
	tb.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			tb.Fatalf("gave up waiting until %s", what)
		}
	}
}

func exec(tb testing.TB, db *sql.DB, query string) {
	tb.Helper()
	_, err := db.ExecContext(tb.Context(), query)
	check(tb, err)
}

// count counts the rows of a table, which a WHERE clause may follow.
func count(tb testing.TB, db *sql.DB, from string) (n int) {
	tb.Helper()
	check(tb, db.QueryRowContext(tb.Context(), "SELECT COUNT(*) FROM "+from).Scan(&n))
	return n
}

func expectRows(tb testing.TB, db *sql.DB, from string, want int) {
	tb.Helper()
	if got := count(tb, db, from); got != want {
		tb.Fatalf("%d rows in %s, want %d", got, from, want)
	}
}

func begin(tb testing.TB, db *sql.DB) *sql.Tx {
	tb.Helper()
	tx, err := db.BeginTx(tb.Context(), nil)
	check(tb, err)
	return tx
}

// returnsWithItsContext fails the test if call, given a short deadline, hangs or claims success.
func returnsWithItsContext(tb testing.TB, call func(context.Context) error) {
	tb.Helper()
	ctx, cancel := context.WithTimeout(tb.Context(), 300*time.Millisecond)
	defer cancel()
	result := make(chan error, 1)
	go func() { result <- call(ctx) }()
	select {
	case err := <-result:
		if !errors.Is(err, context.DeadlineExceeded) {
			tb.Errorf("got %v", err)
		}
	case <-time.After(8 * time.Second): // less than any timeout of the library's own
		tb.Error("the call outlived its context")
	}
}
