package main

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	_ "github.com/go-sql-driver/mysql" // driver "mysql"
	_ "github.com/jackc/pgx/v5/stdlib" // driver "pgx"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/redis/go-redis/v9"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/dedupe"
	"github.com/pubsub/pubsub/dedupe/redisstore"
	"github.com/pubsub/pubsub/internal/testserver"
)

// The hand-written stores use this library's tables, so the indexes are the
// same. They never renew a lease, prune, or meet a duplicate.
const (
	storeWorkers = 16
	lease        = 30 * time.Second
	retention    = 72 * time.Hour
)

var errDuplicate = errors.New("a key was taken, though no message came twice")

func storeScenarios() []scenario {
	deduped := func(name, title string, own, byHand setUp) scenario {
		return duel("dedupe/"+name, title+", 16 workers", consuming, load{},
			entry(ours, "Middleware", own), entry(driver, "by hand", byHand))
	}
	scenarios := []scenario{
		deduped("memory", "Dedupe in memory", ourMemoryGuard, driverMemoryGuard),
		deduped("redis", "Dedupe in Redis", ourRedisGuard, driverRedisGuard),
	}
	for _, d := range databases {
		name := strings.ToLower(d.name)
		scenarios = append(scenarios,
			deduped(name, "Dedupe in "+d.name, d.ourGuard, d.driverGuard),
			deduped(name+"-inbox", "Inbox in "+d.name, d.ourInbox, d.driverInbox),
			duel("outbox/"+name+"-add", "Add to an outbox in "+d.name+", 16 goroutines", job{}, load{},
				entry(ours, "Add", d.ourAdd), entry(driver, "by hand", d.driverAdd)),
			duel("outbox/"+name+"-relay", "Relay an outbox in "+d.name, publishing, load{},
				entry(ours, "Flush", d.ourRelay), entry(driver, "by hand", d.driverRelay)))
	}
	return scenarios
}

func (r *run) server(name string, start func(context.Context) (*testserver.Server, error)) *testserver.Server {
	if r.lab.stores[name] == nil {
		s, err := start(r.ctx)
		r.check(err)
		r.lab.stores[name], r.lab.opened = s, append(r.lab.opened, s)
	}
	return r.lab.stores[name]
}

// expectLater adds a store's own count to the run's proof.
func (r *run) expectLater(what string, count func() int, want int) {
	r.proofs = append(r.proofs, func() { r.expect(what, count(), want) })
}

func ourDeduped(r *run, m pubsub.Middleware) func() {
	return ourHandle(pubsub.HandleOptions{Concurrency: storeWorkers, Middleware: []pubsub.Middleware{m}}, nothing)(r)
}

func (r *run) guard(store dedupe.Store) *dedupe.Guard {
	g, err := dedupe.New(dedupe.Options{Store: store})
	r.check(err)
	return g
}

func driverDeduped(r *run, once func(key string) error) func() {
	return driverConsume(storeWorkers, func(*run, *amqp.Channel) func(amqp.Delivery) error {
		return func(d amqp.Delivery) error {
			r.check(once(r.queue + ":" + d.MessageId))
			return d.Ack(false)
		}
	})(r)
}

func ourMemoryGuard(r *run) func() {
	g := r.guard(nil)
	r.expectLater("keys", func() int { return int(g.Stats().Ran) }, r.n)
	return ourDeduped(r, g.Middleware(nil))
}

func driverMemoryGuard(r *run) func() {
	var done sync.Map
	return driverDeduped(r, func(key string) error {
		if _, taken := done.LoadOrStore(key, false); taken {
			return errDuplicate
		}
		done.Store(key, true)
		return nil
	})
}

func (r *run) redis() *redis.Client {
	client := redis.NewClient(&redis.Options{Addr: r.server("Redis", testserver.StartRedis).Addr()})
	r.closeLater(client)
	r.check(client.FlushDB(r.ctx).Err())
	r.expectLater("keys", func() int { return int(client.DBSize(r.ctx).Val()) }, r.n)
	return client
}

func ourRedisGuard(r *run) func() {
	return ourDeduped(r, r.guard(redisstore.New(r.redis())).Middleware(nil))
}

var completeScript = redis.NewScript(`
if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('SET', KEYS[1], 'done', 'PX', ARGV[2]) end
return 0`)

func driverRedisGuard(r *run) func() {
	client := r.redis()
	return driverDeduped(r, func(key string) error {
		owner := newID()
		claimed, err := client.SetNX(r.ctx, key, owner, lease).Result()
		r.check(err)
		if !claimed {
			return errDuplicate
		}
		return completeScript.Run(r.ctx, client, []string{key}, owner, retention.Milliseconds()).Err()
	})
}

// database is a SQL server that the stores and the outbox run on.
type database struct {
	name, driver string
	dialect      dedupe.Dialect
	start        func(context.Context) (*testserver.Server, error)
}

var databases = []database{
	{"PostgreSQL", "pgx", dedupe.Postgres, testserver.StartPostgres},
	{"MariaDB", "mysql", dedupe.MySQL, testserver.StartMariaDB},
}

// open connects, for a table with the name of the run's queue that must end with so many rows.
func (d database) open(r *run, rows int) *sql.DB {
	db, err := sql.Open(d.driver, r.server(d.name, d.start).DSN())
	r.check(err)
	r.closeLater(db)
	r.cleanup(func() { _, _ = db.Exec("DROP TABLE IF EXISTS " + r.queue) }) // the server is thrown away anyway
	db.SetMaxIdleConns(storeWorkers)
	for range storeWorkers { // held all at once, so that the pool is full before the clock starts
		conn, err := db.Conn(r.ctx)
		r.check(err)
		defer conn.Close()
	}
	r.expectLater("rows", func() (count int) {
		r.check(db.QueryRowContext(r.ctx, "SELECT count(*) FROM "+r.queue).Scan(&count))
		return count
	}, rows)
	return db
}

// prepare takes a statement with %s for the table and ? for each parameter.
func (d database) prepare(r *run, db *sql.DB, query string) *sql.Stmt {
	query = fmt.Sprintf(query, r.queue)
	for i := 1; d.dialect == dedupe.Postgres && strings.Contains(query, "?"); i++ {
		query = strings.Replace(query, "?", fmt.Sprint("$", i), 1)
	}
	stmt, err := db.PrepareContext(r.ctx, query)
	r.check(err)
	return stmt
}

func (r *run) transact(db *sql.DB, f func(*sql.Tx) error) error {
	tx, err := db.BeginTx(r.ctx, nil)
	if err != nil {
		return err
	}
	if err := f(tx); err != nil {
		return errors.Join(err, tx.Rollback())
	}
	return tx.Commit()
}

func (r *run) insert(db *sql.DB, stmt *sql.Stmt, args ...any) error {
	return r.transact(db, func(tx *sql.Tx) error {
		_, err := tx.StmtContext(r.ctx, stmt).ExecContext(r.ctx, args...)
		return err
	})
}

func (d database) store(r *run) (*sql.DB, *dedupe.SQLStore) {
	db := d.open(r, r.n)
	store, err := dedupe.NewSQLStore(db, dedupe.SQLStoreOptions{Dialect: d.dialect, Table: r.queue})
	r.check(err)
	r.check(store.CreateTable(r.ctx))
	return db, store
}

func (d database) ourGuard(r *run) func() {
	_, store := d.store(r)
	return ourDeduped(r, r.guard(store).Middleware(nil))
}

func (d database) driverGuard(r *run) func() {
	db, _ := d.store(r)
	claim := d.prepare(r, db, "INSERT INTO %s (key_hash, owner, done, expires_at) VALUES (?, ?, false, ?)")
	complete := d.prepare(r, db, "UPDATE %s SET done = true, expires_at = ? WHERE key_hash = ? AND owner = ?")
	return driverDeduped(r, func(key string) error {
		hash, owner := sha256.Sum256([]byte(key)), []byte(newID())
		_, err := claim.ExecContext(r.ctx, hash[:], owner, time.Now().Add(lease))
		r.check(err)
		_, err = complete.ExecContext(r.ctx, time.Now().Add(retention), hash[:], owner)
		return err
	})
}

func (d database) inbox(r *run) (*sql.DB, *dedupe.Inbox) {
	db := d.open(r, r.n)
	inbox, err := dedupe.NewInbox(db, dedupe.InboxOptions{Dialect: d.dialect, Table: r.queue})
	r.check(err)
	r.check(inbox.CreateTable(r.ctx))
	return db, inbox
}

func (d database) ourInbox(r *run) func() {
	_, inbox := d.inbox(r)
	return ourDeduped(r, inbox.Middleware(nil))
}

func (d database) driverInbox(r *run) func() {
	db, _ := d.inbox(r)
	mark := d.prepare(r, db, "INSERT INTO %s (key_hash, expires_at) VALUES (?, ?)")
	return driverDeduped(r, func(key string) error {
		hash := sha256.Sum256([]byte(key))
		return r.insert(db, mark, hash[:], time.Now().Add(retention))
	})
}
