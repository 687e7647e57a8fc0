// Producer publishes in each of the three ways, and shows what a failure says.
package main

import (
	"context"
	"errors"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/examples/internal/example"
)

func main() { example.Run(run) }

func run(ctx context.Context, conn *pubsub.Connection) error {
	events := pubsub.Exchange{Name: "example.shop"}
	// With the queue in place, messages wait for a consumer that starts later.
	err := conn.Declare(ctx, pubsub.Topology{
		Exchanges: []pubsub.Exchange{events},
		Queues:    []pubsub.Queue{{Name: "example.orders"}},
		Bindings:  []pubsub.QueueBinding{{Queue: "example.orders", Exchange: events.Name, RoutingKey: "order.*"}},
	})
	if err != nil {
		return err
	}
	producer, err := pubsub.NewProducer(conn, "checkout", pubsub.ProducerOptions{Exchange: events})
	if err != nil {
		return err
	}

	lamp := amqp.Publishing{Body: []byte("lamp")}
	fmt.Println("one:", producer.Publish(ctx, "order.placed", lamp))

	confirmation := producer.PublishAsync(ctx, pubsub.Message{RoutingKey: "order.paid", Publishing: lamp})
	fmt.Println("async:", confirmation.Wait(ctx))

	err = producer.PublishBatch(ctx, []pubsub.Message{
		{RoutingKey: "order.shipped", Publishing: lamp},
		{RoutingKey: "nobody.listens", Publishing: lamp},
	})
	if batch, ok := errors.AsType[*pubsub.BatchError](err); ok {
		fmt.Println("batch:", batch.Errors[0], "and unroutable:", errors.Is(batch.Errors[1], pubsub.ErrUnroutable))
		return nil
	}
	return err
}
