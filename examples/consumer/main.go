// Consumer ranges over a queue. The loop would go on across any reconnect.
package main

import (
	"context"
	"fmt"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/examples/internal/example"
)

func main() { example.Run(run) }

func run(ctx context.Context, conn *pubsub.Connection) error {
	consumer, err := example.Consumer(ctx, conn, pubsub.ConsumerOptions{
		Queue: pubsub.Queue{Name: "example.consumer"},
	}, "hello", "world", "bye")
	if err != nil {
		return err
	}
	for msg := range consumer.Consume() {
		fmt.Println("got", string(msg.Body))
		_ = msg.Ack(false) // it fails only if the broker is going to redeliver the message
		if string(msg.Body) == "bye" {
			break
		}
	}
	return nil
}
