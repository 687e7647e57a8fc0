// Retry-exponential rejects a message until its retries run out.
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
		Queue:         pubsub.Queue{Name: "example.exponential"},
		RetryStrategy: pubsub.NewExponentialRetryStrategy(3, 100*time.Millisecond, 2),
	}, "job")
	if err != nil {
		return err
	}
	for msg := range consumer.Consume() {
		fmt.Println("attempt", msg.Attempts())
		_ = msg.Reject(false) // back in 100, 200 and 400 ms, then to example.exponential.deadLetter
		if msg.Attempts() == 3 {
			break
		}
	}
	fmt.Println("dead letters:", consumer.Stats().DeadLettered)
	return nil
}
