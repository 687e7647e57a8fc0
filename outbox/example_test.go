package outbox_test

import (
	"context"
	"database/sql"
	"log"
	"os"
	"os/signal"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/outbox"
)

// The application's own.
var (
	db       *sql.DB
	producer *pubsub.Producer
)

func ExampleOutbox_Add() {
	box, err := outbox.New(db, outbox.Options{Dialect: outbox.Postgres})
	if err != nil {
		log.Fatal(err)
	}
	pay := func(ctx context.Context, order string) error {
		tx, err := db.BeginTx(ctx, nil)
		if err != nil {
			return err
		}
		defer func() { _ = tx.Rollback() }()
		if _, err := tx.ExecContext(ctx, "UPDATE orders SET paid = true WHERE id = $1", order); err != nil {
			return err
		}
		paid := pubsub.Message{RoutingKey: "order.paid", Publishing: amqp.Publishing{Body: []byte(order)}}
		if err := box.Add(ctx, tx, paid); err != nil {
			return err
		}
		return tx.Commit() // the change and the message, or neither
	}
	if err := pay(context.Background(), "42"); err != nil {
		log.Print(err)
	}
}

func ExampleRelay_Run() {
	box, err := outbox.New(db, outbox.Options{Dialect: outbox.Postgres})
	if err != nil {
		log.Fatal(err)
	}
	relay, err := box.NewRelay(producer, outbox.RelayOptions{})
	if err != nil {
		log.Fatal(err)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	if err := relay.Run(ctx); err != nil {
		log.Print(err) // the producer was closed first
	}
}
