package main

import (
	"database/sql"
	"encoding/json"
	"slices"
	"strconv"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/outbox"
)

// relayBatch is the relay's default.
const relayBatch = 1000

func (d database) outbox(r *run, rowsAtEnd int) (*sql.DB, *outbox.Outbox) {
	db := d.open(r, rowsAtEnd)
	box, err := outbox.New(db, outbox.Options{Dialect: d.dialect, Table: r.queue})
	r.check(err)
	r.check(box.CreateTable(r.ctx))
	return db, box
}

func (r *run) addTo(db *sql.DB, box *outbox.Outbox, count int) error {
	msgs := slices.Repeat([]pubsub.Message{{RoutingKey: r.queue, Publishing: r.msg}}, count)
	return r.transact(db, func(tx *sql.Tx) error { return box.Add(r.ctx, tx, msgs...) })
}

func (d database) ourAdd(r *run) func() {
	db, box := d.outbox(r, r.n)
	return r.calls(storeWorkers, func(int, int) error { return r.addTo(db, box, 1) })
}

func (d database) ourRelay(r *run) func() {
	db, box := d.outbox(r, 0)
	for left := r.n; left > 0; left -= relayBatch {
		r.check(r.addTo(db, box, min(left, relayBatch)))
	}
	relay, err := box.NewRelay(r.producer(pubsub.ProducerOptions{}), outbox.RelayOptions{})
	r.check(err)
	return func() { r.check(relay.Flush(r.ctx)) }
}

// envelope is all that the hand-written outbox keeps beside a body.
type envelope struct {
	Key, ID string
	Time    time.Time
}

const (
	insertRows = "INSERT INTO %s (created_at, format, envelope, body) VALUES "
	oneRow     = "(now(), 1, ?, ?)"
)

func (r *run) row() []any {
	text, err := json.Marshal(envelope{r.queue, newID(), time.Now()})
	r.check(err)
	return []any{string(text), r.msg.Body}
}

func (d database) driverAdd(r *run) func() {
	db, _ := d.outbox(r, r.n)
	add := d.prepare(r, db, insertRows+oneRow)
	return r.calls(storeWorkers, func(int, int) error { return r.insert(db, add, r.row()...) })
}

func (d database) driverRelay(r *run) func() {
	db, _ := d.outbox(r, 0)
	for left := r.n; left > 0; left -= relayBatch {
		var args []any
		for range min(left, relayBatch) {
			args = append(args, r.row()...)
		}
		r.check(r.insert(db, d.prepare(r, db, insertRows+oneRow+strings.Repeat(", "+oneRow, len(args)/2-1)), args...))
	}
	ch := r.confirming(r.dial())
	next := d.prepare(r, db, "SELECT id, envelope, body FROM %s ORDER BY id LIMIT "+strconv.Itoa(relayBatch)+" FOR UPDATE SKIP LOCKED")
	return func() {
		for left := r.n; left > 0; left -= relayBatch {
			r.check(r.transact(db, func(tx *sql.Tx) error { return r.relayOnce(tx, next, ch) }))
		}
	}
}

func (r *run) relayOnce(tx *sql.Tx, next *sql.Stmt, ch confirming) error {
	rows, err := tx.StmtContext(r.ctx, next).QueryContext(r.ctx)
	r.check(err)
	defer rows.Close()
	var ids []string
	var confirmations []*amqp.DeferredConfirmation
	for rows.Next() {
		var id string
		var text, body sql.RawBytes
		var e envelope
		r.check(rows.Scan(&id, &text, &body))
		r.check(json.Unmarshal(text, &e))
		msg := amqp.Publishing{DeliveryMode: amqp.Persistent, MessageId: e.ID, Timestamp: e.Time, Body: body}
		ids, confirmations = append(ids, id), append(confirmations, ch.start("", e.Key, msg))
	}
	r.check(rows.Err())
	for _, c := range confirmations {
		ch.finish(c)
	}
	_, err = tx.ExecContext(r.ctx, "DELETE FROM "+r.queue+" WHERE id IN ("+strings.Join(ids, ",")+")")
	return err
}
