// Dedupe handles a message once although it arrives twice.
package main

import (
	"context"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/dedupe"
	"github.com/pubsub/pubsub/examples/internal/example"
)

func main() { example.Run(run) }

func run(ctx context.Context, conn *pubsub.Connection) error {
	consumer, err := pubsub.NewConsumer(conn, "mailer", pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: "example.dedupe"}})
	if err != nil {
		return err
	}
	producer, err := pubsub.NewProducer(conn, "web", pubsub.ProducerOptions{})
	if err != nil {
		return err
	}
	for _, id := range []string{"mail-1", "mail-1", "mail-2"} {
		if err := producer.Publish(ctx, consumer.Queue(), amqp.Publishing{MessageId: id}); err != nil {
			return err
		}
	}

	// The keys are in memory. Several processes would share a Store in Redis or SQL.
	guard, err := dedupe.New(dedupe.Options{})
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	return consumer.Handle(ctx, func(_ context.Context, msg pubsub.Delivery) error {
		if fmt.Println("sending", msg.MessageId); msg.MessageId == "mail-2" {
			stop()
		}
		return nil
	}, pubsub.HandleOptions{Middleware: []pubsub.Middleware{guard.Middleware(nil)}})
}
