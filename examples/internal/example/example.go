// Package example is what the examples share: a connection, and a way to give a
// queue something to do.
package example

import (
	"cmp"
	"context"
	"errors"
	"log"
	"os"
	"os/signal"
	"syscall"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub"
)

// Run connects to the broker in PUBSUB_URI and calls run. Its context ends on
// SIGINT or SIGTERM.
func Run(run func(context.Context, *pubsub.Connection) error) {
	uri := cmp.Or(os.Getenv("PUBSUB_URI"), "amqp://guest:guest@localhost:5672/")
	conn, err := pubsub.NewConnection("example", pubsub.ConnectionOptions{URI: uri})
	if err != nil {
		log.Fatal(err)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err = errors.Join(run(ctx, conn), conn.Close())
	if stop(); err != nil {
		log.Fatal(err)
	}
}

// Consumer returns a consumer whose queue holds the given messages.
func Consumer(ctx context.Context, conn *pubsub.Connection, opts pubsub.ConsumerOptions, bodies ...string) (*pubsub.Consumer, error) {
	consumer, err := pubsub.NewConsumer(conn, "worker", opts)
	if err != nil {
		return nil, err
	}
	producer, err := pubsub.NewProducer(conn, "feeder", pubsub.ProducerOptions{})
	if err != nil {
		return nil, err
	}
	defer producer.Close()
	for _, body := range bodies {
		if err := producer.Publish(ctx, consumer.Queue(), amqp.Publishing{Body: []byte(body)}); err != nil {
			return nil, err
		}
	}
	return consumer, nil
}
