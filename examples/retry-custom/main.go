// Retry-custom plugs in a strategy that looks at the message.
package main

import (
	"context"
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/examples/internal/example"
)

func main() { example.Run(run) }

// patientWithPayments retries payments twice, and nothing else.
type patientWithPayments struct{}

func (patientWithPayments) NextBackOff(msg *amqp.Delivery, attempts int) (time.Duration, bool) {
	return 100 * time.Millisecond, string(msg.Body) == "payment" && attempts < 2
}

func run(ctx context.Context, conn *pubsub.Connection) error {
	consumer, err := example.Consumer(ctx, conn, pubsub.ConsumerOptions{
		Queue:         pubsub.Queue{Name: "example.custom"},
		RetryStrategy: patientWithPayments{},
	}, "newsletter", "payment")
	if err != nil {
		return err
	}
	for msg := range consumer.Consume() {
		fmt.Println(string(msg.Body), "attempt", msg.Attempts())
		if _ = msg.Reject(false); consumer.Stats().DeadLettered == 2 {
			break
		}
	}
	return nil
}
