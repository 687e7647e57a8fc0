// Retry-lazy takes each delay from the failure, as from an HTTP Retry-After header.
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
		Queue:         pubsub.Queue{Name: "example.lazy"},
		RetryStrategy: pubsub.NewLazyRetryStrategy(5),
	}, "call the API")
	if err != nil {
		return err
	}
	for msg := range consumer.Consume() {
		if wait := callAPI(msg.Attempts()); wait > 0 {
			fmt.Println("rate limited for", wait)
			_ = msg.RejectWithRetry(wait)
			continue
		}
		fmt.Println("done")
		return msg.Ack(false)
	}
	return nil
}

func callAPI(attempts int) (retryAfter time.Duration) {
	return time.Duration(2-attempts) * 150 * time.Millisecond
}
