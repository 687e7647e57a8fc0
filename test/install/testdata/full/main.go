// Full is a stranger's program. It uses all three modules, publishes one message to
// the queue that its argument names, and consumes it.
package main

import (
	"context"
	"fmt"
	"os"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/dedupe"
	"github.com/pubsub/pubsub/dedupe/redisstore"
	"github.com/pubsub/pubsub/otelpubsub"
)

var _ dedupe.Store = (*redisstore.Store)(nil)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func main() {
	conn := must(pubsub.NewConnection("stranger", pubsub.ConnectionOptions{
		URI: os.Getenv("PUBSUB_URI"), Instrumentation: must(otelpubsub.New(otelpubsub.Options{})),
	}))
	defer conn.Close()
	consumer := must(pubsub.NewConsumer(conn, "stranger", pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: os.Args[1]}}))
	producer := must(pubsub.NewProducer(conn, "stranger", pubsub.ProducerOptions{}))
	must(0, producer.Publish(context.Background(), consumer.Queue(), amqp.Publishing{Body: []byte("hello")}))
	msg := <-consumer.Consume()
	must(0, msg.Ack(false))
	fmt.Println("handled", string(msg.Body))
}
