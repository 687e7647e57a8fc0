// Package testdb shares one PostgreSQL and one MariaDB server among a package's tests.
package testdb

import (
	"context"
	"crypto/rand"
	"database/sql"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/go-sql-driver/mysql"
	_ "github.com/jackc/pgx/v5/stdlib" // the "pgx" driver
	_ "github.com/lib/pq"              // the "postgres" driver

	"github.com/pubsub/pubsub/internal/sqltable"
	"github.com/pubsub/pubsub/internal/testserver"
	"github.com/pubsub/pubsub/pubsubtest"
)

// Target is a database and a way to reach it.
type Target struct {
	Name    string
	Dialect sqltable.Dialect
	Driver  string
	params  string
	server  *server
}

// The targets. The last two differ in driver, or in the flags that change what a driver reports.
var (
	Postgres     = Target{"postgres", sqltable.Postgres, "pgx", "", postgres}
	MariaDB      = Target{"mariadb", sqltable.MySQL, "mysql", "", mariadb}
	PostgresPQ   = Target{"postgres-pq", sqltable.Postgres, "postgres", "&timezone=Asia/Tokyo", postgres}
	MariaDBFlags = Target{
		"mariadb-flags", sqltable.MySQL, "mysql",
		"?clientFoundRows=true&interpolateParams=true&parseTime=true&charset=latin1&time_zone=%27-08%3A00%27", mariadb,
	}
)

var (
	postgres = &server{start: testserver.StartPostgres}
	mariadb  = &server{start: testserver.StartMariaDB, ownDSN: os.Getenv("PUBSUB_TEST_MYSQL_DSN")}
)

type server struct {
	start func(context.Context) (*testserver.Server, error)
	// ownDSN names a server to use instead, such as MySQL itself. It has no parameters, and the
	// tests leave their tables in it.
	ownDSN string

	once    sync.Once
	started *testserver.Server
	err     error
}

// Main runs a package's tests, and then closes the servers and the broker that they shared.
func Main(m *testing.M) {
	_ = mysql.SetLogger(new(mysql.NopLogger)) // it prints every connection that a test cuts
	pubsubtest.Main(m)
	for _, s := range []*server{postgres, mariadb} {
		if s.started != nil {
			_ = s.started.Close()
		}
	}
}

// DSN starts the server on first use. Under -short it skips the test.
func (t Target) DSN(tb testing.TB) string {
	tb.Helper()
	if testing.Short() {
		tb.Skip("needs a database")
	}
	s := t.server
	if s.ownDSN != "" {
		return s.ownDSN + t.params
	}
	s.once.Do(func() { s.started, s.err = s.start(context.Background()) })
	if s.err != nil {
		tb.Fatal(s.err)
	}
	return s.started.DSN() + t.params
}

// Open returns a pool that closes with the test.
func (t Target) Open(tb testing.TB) *sql.DB {
	tb.Helper()
	return t.open(tb, t.DSN(tb))
}

// Proxied returns a fault proxy in front of the server, and the DSN that goes through it.
func (t Target) Proxied(tb testing.TB) (*pubsubtest.Proxy, string) {
	tb.Helper()
	dsn := t.DSN(tb)
	_, addr, _ := strings.Cut(dsn, "@")
	addr = strings.TrimPrefix(addr[:strings.IndexAny(addr, ")/")], "tcp(")
	proxy := pubsubtest.NewProxy(tb, "amqp://"+addr) // it forwards any bytes
	return proxy, strings.Replace(dsn, addr, proxy.Addr(), 1)
}

// OpenProxied is Open through a fault proxy.
func (t Target) OpenProxied(tb testing.TB) (*sql.DB, *pubsubtest.Proxy) {
	tb.Helper()
	proxy, dsn := t.Proxied(tb)
	db := t.open(tb, dsn)
	tb.Cleanup(func() { _ = proxy.Close() }) // first, or a frozen link would hold up closing the pool
	return db, proxy
}

func (t Target) open(tb testing.TB, dsn string) *sql.DB {
	tb.Helper()
	db, err := sql.Open(t.Driver, dsn)
	if err != nil {
		tb.Fatal(err)
	}
	db.SetMaxIdleConns(8)
	tb.Cleanup(func() { _ = db.Close() })
	return db
}

// Name returns a table or queue name that no other test has.
func Name() string { return "t_" + strings.ToLower(rand.Text()) }

// Each runs test as a parallel subtest for each target, by default all four.
func Each(t *testing.T, test func(*testing.T, Target), targets ...Target) {
	t.Helper()
	if len(targets) == 0 {
		targets = []Target{Postgres, PostgresPQ, MariaDB, MariaDBFlags}
	}
	t.Parallel()
	for _, target := range targets {
		t.Run(target.Name, func(t *testing.T) {
			t.Parallel()
			test(t, target)
		})
	}
}
