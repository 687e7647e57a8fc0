// Bindings changes what a consumer receives while it runs.
package main

import (
	"context"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/examples/internal/example"
)

func main() { example.Run(run) }

func run(ctx context.Context, conn *pubsub.Connection) error {
	prices := pubsub.Exchange{Name: "example.prices"}
	// A queue without a name is this process's own.
	consumer, err := pubsub.NewConsumer(conn, "ticker", pubsub.ConsumerOptions{Exchanges: []pubsub.Exchange{prices}})
	if err != nil {
		return err
	}
	producer, err := pubsub.NewProducer(conn, "market", pubsub.ProducerOptions{Exchange: prices, AllowUnroutable: true})
	if err != nil {
		return err
	}

	for _, watched := range []string{"tea", "coffee"} {
		binding := pubsub.Binding{Exchange: prices.Name, RoutingKey: "price." + watched}
		if err := consumer.AddBinding(ctx, binding); err != nil {
			return err
		}
		for _, key := range []string{"price.tea", "price.coffee"} {
			if err := producer.Publish(ctx, key, amqp.Publishing{}); err != nil {
				return err
			}
		}
		msg := <-consumer.Consume()
		fmt.Println("watching", watched, "got", msg.RoutingKey)
		_ = msg.Ack(false)
		if err := consumer.RemoveBinding(ctx, binding); err != nil {
			return err
		}
	}
	return nil
}
