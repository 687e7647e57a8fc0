package pubsub_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub"
)

func Example() {
	conn, err := pubsub.NewConnection("shop", pubsub.ConnectionOptions{URI: brokerURI()})
	if err != nil {
		log.Panic(err)
	}
	defer conn.Close()

	events := pubsub.Exchange{Name: "product.event", Kind: pubsub.ExchangeKindTopic}
	consumer, err := pubsub.NewConsumer(conn, "indexer", pubsub.ConsumerOptions{
		Queue:         pubsub.Queue{Name: "product.onEdit"},
		Exchanges:     []pubsub.Exchange{events},
		Bindings:      []pubsub.Binding{{Exchange: events.Name, RoutingKey: "product.*"}},
		RetryStrategy: pubsub.NewExponentialRetryStrategy(3, 20*time.Millisecond, 2),
	})
	if err != nil {
		log.Panic(err)
	}
	producer, err := pubsub.NewProducer(conn, "catalog", pubsub.ProducerOptions{Exchange: events})
	if err != nil {
		log.Panic(err)
	}
	if err := producer.Publish(context.Background(), "product.created", amqp.Publishing{Body: []byte("lamp")}); err != nil {
		log.Panic(err)
	}

	for msg := range consumer.Consume() {
		fmt.Println(msg.RoutingKey, string(msg.Body), "attempt", msg.Attempts())
		if msg.Attempts() == 0 {
			_ = msg.Reject(false) // back in 20 ms
			continue
		}
		_ = msg.Ack(false)
		break
	}
	// Output:
	// product.created lamp attempt 0
	// product.created lamp attempt 1
}

func ExampleConsumer_Handle() {
	conn, consumer := exampleQueue("emails", "flaky", "invalid")
	defer conn.Close()

	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	_ = consumer.Handle(ctx, func(_ context.Context, msg pubsub.Delivery) error {
		switch {
		case string(msg.Body) == "invalid":
			return pubsub.Permanent(errors.New("no such address"))
		case msg.Attempts() == 0:
			return pubsub.RetryAfter(errors.New("the mail server is busy"), 200*time.Millisecond)
		}
		stop()
		return nil
	}, pubsub.HandleOptions{Concurrency: 4, Timeout: time.Minute})

	stats := consumer.Stats()
	fmt.Println("acked", stats.Acked, "retried", stats.Retried, "dead", stats.DeadLettered)
	// Output: acked 1 retried 1 dead 1
}

func ExampleHandleOptions_orderingKey() {
	conn, consumer := exampleQueue("accounts", "ann:open", "bob:open", "ann:deposit", "ann:close")
	defer conn.Close()

	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	account := func(msg pubsub.Delivery) string { return string(msg.Body[:3]) }
	_ = consumer.Handle(ctx, func(_ context.Context, msg pubsub.Delivery) error {
		if account(msg) == "ann" {
			fmt.Println(string(msg.Body))
		}
		if string(msg.Body) == "ann:close" {
			stop()
		}
		return nil
	}, pubsub.HandleOptions{Concurrency: 8, OrderingKey: account})
	// Output:
	// ann:open
	// ann:deposit
	// ann:close
}

func ExampleConsumer_HandleBatch() {
	conn, consumer := exampleQueue("rows", "1", "", "3")
	defer conn.Close()

	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	_ = consumer.HandleBatch(ctx, func(_ context.Context, msgs []pubsub.Delivery) []error {
		defer stop()
		results := make([]error, len(msgs))
		for i, msg := range msgs {
			if len(msg.Body) == 0 {
				results[i] = pubsub.Permanent(errors.New("the row is empty"))
			}
		}
		return results
	}, pubsub.HandleBatchOptions{Size: 3, Wait: time.Minute})

	fmt.Println("acked", consumer.Stats().Acked, "dead", consumer.Stats().DeadLettered)
	// Output: acked 2 dead 1
}

func ExampleMiddleware() {
	conn, consumer := exampleQueue("audited", "hello")
	defer conn.Close()

	logging := func(next pubsub.Handler) pubsub.Handler {
		return func(ctx context.Context, msg pubsub.Delivery) error {
			err := next(ctx, msg)
			fmt.Println(msg.Queue(), "handled with error", err)
			return err
		}
	}
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	_ = consumer.Handle(ctx, func(context.Context, pubsub.Delivery) error { stop(); return nil },
		pubsub.HandleOptions{Middleware: []pubsub.Middleware{logging}})
	// Output: audited handled with error <nil>
}

func ExampleProducerMiddleware() {
	conn, consumer := exampleQueue("tenants")
	defer conn.Close()

	tenant := func(next pubsub.PublishFunc) pubsub.PublishFunc {
		return func(ctx context.Context, msg pubsub.Message) error {
			msg.Headers["tenant"] = "acme"
			return next(ctx, msg)
		}
	}
	producer, err := pubsub.NewProducer(conn, "api", pubsub.ProducerOptions{Middleware: []pubsub.ProducerMiddleware{tenant}})
	if err != nil {
		log.Panic(err)
	}
	producer.PublishAsync(context.Background(), pubsub.Message{RoutingKey: "tenants"})

	msg := <-consumer.Consume()
	fmt.Println(msg.Headers["tenant"], msg.Ack(false))
	// Output: acme <nil>
}

func ExampleJSON() {
	conn, consumer := exampleQueue("orders")
	defer conn.Close()
	producer, err := pubsub.NewProducer(conn, "checkout", pubsub.ProducerOptions{})
	if err != nil {
		log.Panic(err)
	}

	type Order struct{ ID, Cents int }
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	if err := pubsub.PublishJSON(ctx, producer, "orders", Order{ID: 7, Cents: 1999}); err != nil {
		log.Panic(err)
	}
	_ = consumer.Handle(ctx, pubsub.JSON(func(_ context.Context, order Order, _ pubsub.Delivery) error {
		fmt.Printf("%+v\n", order)
		stop()
		return nil
	}), pubsub.HandleOptions{})
	// Output: {ID:7 Cents:1999}
}

func ExampleConsumer_Pause() {
	conn, consumer := exampleQueue("reports", "monthly")
	defer conn.Close()

	ctx := context.Background()
	fmt.Println(consumer.Pause(ctx), consumer.Stats().State)
	fmt.Println(consumer.SetPrefetch(ctx, 1), consumer.Resume(ctx), consumer.Stats().State)
	msg := <-consumer.Consume()
	fmt.Println(string(msg.Body), msg.Ack(false))
	// Output:
	// <nil> paused
	// <nil> <nil> ready
	// monthly <nil>
}

func ExampleConnection_Shutdown() {
	conn, consumer := exampleQueue("uploads", "video")

	started := make(chan struct{})
	go func() {
		_ = consumer.Handle(context.Background(), func(ctx context.Context, msg pubsub.Delivery) error {
			close(started)
			time.Sleep(50 * time.Millisecond)
			fmt.Println("finished", string(msg.Body), ctx.Err())
			return nil
		}, pubsub.HandleOptions{})
	}()

	<-started
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	fmt.Println("shut down", conn.Shutdown(ctx))
	// Output:
	// finished video <nil>
	// shut down <nil>
}

func ExampleConnection_Declare() {
	conn, err := pubsub.NewConnection("shop", pubsub.ConnectionOptions{URI: brokerURI()})
	if err != nil {
		log.Panic(err)
	}
	defer conn.Close()

	// Both services share these options.
	billing := pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: "billing"}}

	ctx := context.Background()
	if err := conn.Declare(ctx, pubsub.Topology{Consumers: []pubsub.ConsumerOptions{billing}}); err != nil {
		log.Panic(err)
	}
	producer, err := pubsub.NewProducer(conn, "checkout", pubsub.ProducerOptions{})
	if err != nil {
		log.Panic(err)
	}
	fmt.Println("published:", producer.Publish(ctx, "billing", amqp.Publishing{Body: []byte("early")}))

	consumer, err := pubsub.NewConsumer(conn, "billing", billing)
	if err != nil {
		log.Panic(err)
	}
	msg := <-consumer.Consume()
	fmt.Println(string(msg.Body), msg.Ack(false))
	// Output:
	// published: <nil>
	// early <nil>
}
