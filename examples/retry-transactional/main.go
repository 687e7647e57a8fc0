// Retry-transactional commits each retry together with the acknowledgement of its
// original, so that a lost connection cannot leave both.
package main

import (
	"context"
	"fmt"
	"time"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/examples/internal/example"
)

func main() { example.Run(run) }

func run(ctx context.Context, conn *pubsub.Connection) error {
	consumer, err := example.Consumer(ctx, conn, pubsub.ConsumerOptions{
		Queue:            pubsub.Queue{Name: "example.transactional"},
		RetryStrategy:    pubsub.NewConstantRetryStrategy(3, 100*time.Millisecond),
		RetryConsistency: pubsub.ConsistentRetry,
	}, "transfer")
	if err != nil {
		return err
	}
	for msg := range consumer.Consume() {
		fmt.Println(string(msg.Body), "attempt", msg.Attempts())
		if msg.Attempts() > 0 {
			return msg.Ack(false)
		}
		_ = msg.Reject(false)
	}
	return nil
}
