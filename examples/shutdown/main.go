// Shutdown lets a running handler finish before the process ends.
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
	consumer, err := example.Consumer(ctx, conn, pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: "example.shutdown"}}, "video", "video")
	if err != nil {
		return err
	}
	// A service would wait for SIGTERM, which ends ctx. Here the first job ends it.
	ctx, terminate := context.WithCancel(ctx)
	defer terminate()
	handled := make(chan error, 1)
	go func() {
		handled <- consumer.Handle(ctx, func(ctx context.Context, msg pubsub.Delivery) error {
			terminate()
			select {
			case <-time.After(300 * time.Millisecond):
				fmt.Println("finished one", string(msg.Body))
				return nil
			case <-ctx.Done(): // only if the grace period runs out
				return ctx.Err()
			}
		}, pubsub.HandleOptions{})
	}()

	<-ctx.Done()
	grace, cancel := context.WithTimeout(context.Background(), 20*time.Second)
	defer cancel()
	if err := conn.Shutdown(grace); err != nil {
		return err
	}
	fmt.Println("shut down; the other is back in the queue")
	return <-handled
}
