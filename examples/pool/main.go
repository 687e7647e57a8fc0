// Pool runs typed handlers on several workers, keeping each account in order.
package main

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/examples/internal/example"
)

func main() { example.Run(run) }

type entry struct {
	Account string
	Cents   int
}

func run(ctx context.Context, conn *pubsub.Connection) error {
	consumer, err := example.Consumer(ctx, conn, pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: "example.pool"}},
		`{"Account": "a", "Cents": 500}`, `{"Account": "b", "Cents": 70}`, `{"Account": "a", "Cents": -200}`)
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var booked atomic.Int64
	return consumer.Handle(ctx, pubsub.JSON(func(_ context.Context, e entry, _ pubsub.Delivery) error {
		fmt.Println("account", e.Account, "books", e.Cents)
		if booked.Add(1) == 3 {
			stop()
		}
		return nil
	}), pubsub.HandleOptions{
		Concurrency: 8,
		OrderingKey: func(msg pubsub.Delivery) string {
			e, _ := pubsub.JSONCodec[entry]{}.Unmarshal(msg.Body) // the handler dead-letters a bad body
			return e.Account
		},
	})
}
