// Defer puts off first deliveries from both ends: with a consumer's Defer, and with
// a message's Delay.
package main

import (
	"context"
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/mo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/examples/internal/example"
)

func main() { example.Run(run) }

func run(ctx context.Context, conn *pubsub.Connection) error {
	signups := pubsub.Exchange{Name: "example.signups"}
	consumer, err := pubsub.NewConsumer(conn, "mailer", pubsub.ConsumerOptions{
		Queue:     pubsub.Queue{Name: "example.mails"},
		Exchanges: []pubsub.Exchange{signups},
		Bindings:  []pubsub.Binding{{Exchange: signups.Name, RoutingKey: "#"}},
		Defer:     300 * time.Millisecond, // for all that comes through the bindings
	})
	if err != nil {
		return err
	}
	producer, err := pubsub.NewProducer(conn, "web", pubsub.ProducerOptions{Exchange: signups})
	if err != nil {
		return err
	}
	start := time.Now()
	err = producer.PublishBatch(ctx, []pubsub.Message{
		// The default exchange leads straight to the queue.
		{Exchange: mo.Some(""), RoutingKey: "example.mails", Delay: time.Second, Publishing: amqp.Publishing{Body: []byte("reminder")}},
		{RoutingKey: "user.created", Publishing: amqp.Publishing{Body: []byte("welcome")}},
	})
	if err != nil {
		return err
	}
	for range 2 {
		msg := <-consumer.Consume()
		fmt.Printf("%s after %.1f s\n", msg.Body, time.Since(start).Seconds())
		_ = msg.Ack(false)
	}
	return nil
}
