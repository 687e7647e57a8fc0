// Outbox sends a payment from one transaction to another, so that it is booked
// exactly once. It needs PostgreSQL in DATABASE_URL.
package main

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"os"

	_ "github.com/jackc/pgx/v5/stdlib" // the driver
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/dedupe"
	"github.com/pubsub/pubsub/examples/internal/example"
	"github.com/pubsub/pubsub/outbox"
)

func main() { example.Run(run) }

const queue = "example.payments"

func run(ctx context.Context, conn *pubsub.Connection) error {
	db, err := sql.Open("pgx", os.Getenv("DATABASE_URL"))
	if err != nil {
		return err
	}
	defer db.Close()
	consumer, err := pubsub.NewConsumer(conn, "ledger", pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: queue}})
	if err != nil {
		return err
	}
	if err := send(ctx, db, conn); err != nil {
		return err
	}
	return receive(ctx, db, consumer)
}

func send(ctx context.Context, db *sql.DB, conn *pubsub.Connection) error {
	box, boxErr := outbox.New(db, outbox.Options{Dialect: outbox.Postgres, Table: "example_outbox"})
	producer, producerErr := pubsub.NewProducer(conn, "relay", pubsub.ProducerOptions{})
	if err := errors.Join(boxErr, producerErr); err != nil {
		return err
	}
	relay, err := box.NewRelay(producer, outbox.RelayOptions{})
	if err := errors.Join(err, box.CreateTable(ctx)); err != nil {
		return err
	}

	tx, err := db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer tx.Rollback() //nolint:errcheck // it does nothing after a commit
	// The payment is added twice, as if a relay had died before deleting its row.
	payment := pubsub.Message{RoutingKey: queue, Publishing: amqp.Publishing{MessageId: rand.Text(), Body: []byte("19.99")}}
	last := pubsub.Message{RoutingKey: queue, Publishing: amqp.Publishing{Body: []byte("5.00")}}
	if err := box.Add(ctx, tx, payment, payment, last); err != nil {
		return err
	}
	if err := tx.Commit(); err != nil {
		return err
	}
	return relay.Flush(ctx) // a service calls relay.Run in the background
}

func receive(ctx context.Context, db *sql.DB, consumer *pubsub.Consumer) error {
	inbox, err := dedupe.NewInbox(db, dedupe.InboxOptions{Dialect: dedupe.Postgres, Table: "example_inbox"})
	if err != nil {
		return err
	}
	_, err = db.ExecContext(ctx, "CREATE TABLE IF NOT EXISTS example_bookings (amount numeric)")
	if err := errors.Join(err, inbox.CreateTable(ctx)); err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	return consumer.Handle(ctx, func(ctx context.Context, msg pubsub.Delivery) error {
		if fmt.Println("booking", string(msg.Body)); string(msg.Body) == "5.00" {
			stop()
		}
		_, err := dedupe.Tx(ctx).ExecContext(ctx, "INSERT INTO example_bookings VALUES ($1)", string(msg.Body))
		return err
	}, pubsub.HandleOptions{Middleware: []pubsub.Middleware{inbox.Middleware(nil)}})
}
