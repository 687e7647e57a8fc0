// Package outbox publishes a message if, and only if, a database transaction commits.
//
// [Outbox.Add] writes the message as a row, in the caller's own transaction. A [Relay] publishes
// the committed rows and deletes each once the broker has confirmed it. A relay that dies in
// between leaves the row to be published again with the same MessageId, which is what package
// dedupe needs to make the effect happen once.
package outbox

import (
	"context"
	"database/sql"
	"embed"
	"errors"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/message"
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

// One INSERT takes this many rows or, unless it is a single row, this many bytes.
const (
	insertRows  = 100
	insertBytes = 1 << 20
)

// Options configures an Outbox.
type Options struct {
	// Dialect is Postgres or MySQL. It has no default.
	Dialect Dialect
	// Table is the table's name, in lower case, optionally after a schema and a dot.
	// Default "pubsub_outbox".
	Table string
	// Inject adds headers that come from Add's context, such as the trace. It gets a private,
	// non-nil copy of each message's headers. Default none.
	Inject func(ctx context.Context, headers amqp.Table)
}

// Outbox is a table of messages that wait to be published. It is safe for concurrent use and
// needs no closing.
type Outbox struct {
	table     *sqltable.Table
	inject    func(context.Context, amqp.Table)
	insertOne *sqltable.Statement
}

// New returns an outbox in db, without using db yet. Make its table with CreateTable or Schema.
func New(db *sql.DB, opts Options) (*Outbox, error) {
	table, err := sqltable.New(db, opts.Dialect, opts.Table, "pubsub_outbox", schemas)
	if err != nil {
		return nil, fmt.Errorf("outbox: %w", err)
	}
	return &Outbox{table: table, inject: opts.Inject, insertOne: table.Statement(insertQuery(1))}, nil
}

// Schema returns the SQL that creates the table, for a migration tool.
func (o *Outbox) Schema() string { return o.table.Schema() }

// CreateTable creates the table unless it exists. Many processes may call it at once.
func (o *Outbox) CreateTable(ctx context.Context) error {
	return o.wrap("create", o.table.Create(ctx))
}

// Add writes msgs in tx, to be published in this order once tx commits. An unset MessageId and
// Timestamp are fixed now. An unset Exchange is that of the relay's producer, and a Delay starts
// when the relay publishes. msgs is not modified.
//
// If any message is invalid, the error matches pubsub.ErrInvalidMessage, nothing is written and
// tx is still usable. After any other error, roll tx back.
func (o *Outbox) Add(ctx context.Context, tx *sql.Tx, msgs ...pubsub.Message) error {
	if tx == nil {
		return o.wrap("add", errors.New("the transaction is nil"))
	}
	rows := make([]row, len(msgs))
	for i, msg := range msgs {
		msg, err := o.prepare(ctx, msg)
		if err == nil {
			rows[i], err = encode(msg)
		}
		if err != nil {
			return o.wrap(fmt.Sprintf("add message %d of %d", i+1, len(msgs)), err)
		}
	}
	for len(rows) > 0 {
		n := fitting(rows[:min(len(rows), insertRows)], insertBytes)
		if err := o.insert(ctx, tx, rows[:n]); err != nil {
			return o.wrap("add", err)
		}
		rows = rows[n:]
	}
	return nil
}

func (o *Outbox) prepare(ctx context.Context, msg pubsub.Message) (pubsub.Message, error) {
	msg, err := msg.Prepare()
	if err != nil || o.inject == nil {
		return msg, err
	}
	if msg.Headers = message.Clone(msg.Headers); msg.Headers == nil {
		msg.Headers = amqp.Table{}
	}
	o.inject(ctx, msg.Headers)
	return msg.Prepare()
}

// insert calls the driver directly: the bodies are the caller's, and must not be read after Add returns.
func (o *Outbox) insert(ctx context.Context, tx *sql.Tx, rows []row) error {
	args := make([]any, 0, 3*len(rows))
	for _, r := range rows {
		args = append(args, r.format, string(r.envelope), r.body)
	}
	var err error
	if len(rows) == 1 {
		_, err = o.insertOne.Run(ctx, tx, args...)
	} else {
		_, err = tx.ExecContext(ctx, o.table.SQL(insertQuery(len(rows))), args...)
	}
	return err
}

func insertQuery(rows int) string {
	return `INSERT INTO {table} (created_at, format, envelope, body) VALUES ` + sqltable.List("({now}, ?, ?, ?)", rows)
}

func (o *Outbox) wrap(operation string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("outbox: table %s: %s: %w", o.table.Name, operation, err)
}
