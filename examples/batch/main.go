// Batch handles messages together, with a result for each.
package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/examples/internal/example"
)

func main() { example.Run(run) }

func run(ctx context.Context, conn *pubsub.Connection) error {
	consumer, err := example.Consumer(ctx, conn, pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: "example.batch"}}, "row", "", "row")
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	err = consumer.HandleBatch(ctx, func(_ context.Context, msgs []pubsub.Delivery) []error {
		defer stop()
		results := make([]error, len(msgs))
		for i, msg := range msgs {
			if len(msg.Body) == 0 {
				results[i] = pubsub.Permanent(errors.New("the row is empty"))
			}
		}
		return results
	}, pubsub.HandleBatchOptions{Size: 3, Wait: 10 * time.Second})
	fmt.Println("acked:", consumer.Stats().Acked, "dead letters:", consumer.Stats().DeadLettered)
	return err
}
