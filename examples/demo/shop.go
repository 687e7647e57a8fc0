package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub"
)

var events = pubsub.Exchange{Name: "demo.events"}

type shop struct {
	conn     *pubsub.Connection
	producer *pubsub.Producer
	orders   *pubsub.Consumer
	ledger   *ledger
}

func binding(key string) []pubsub.Binding {
	return []pubsub.Binding{{Exchange: events.Name, RoutingKey: key}}
}

func openShop(ctx context.Context, uri string) (*shop, error) {
	// The demo shows the connection's events in place of its log.
	conn, err := pubsub.NewConnection("demo", pubsub.ConnectionOptions{URI: uri, Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		return nil, err
	}
	s := &shop{conn: conn, ledger: &ledger{handled: map[string]int{}, dead: map[string]int{}}}
	consume := func(opts pubsub.ConsumerOptions, h pubsub.Handler) *pubsub.Consumer {
		consumer, failure := pubsub.NewConsumer(conn, opts.Queue.Name, opts)
		if err = errors.Join(err, failure); failure == nil {
			go consumer.Handle(ctx, h, pubsub.HandleOptions{Concurrency: 4}) //nolint:errcheck // the options are valid
		}
		return consumer
	}
	s.orders = consume(pubsub.ConsumerOptions{
		Queue: pubsub.Queue{Name: "demo.orders"}, Exchanges: []pubsub.Exchange{events}, Bindings: binding("order.placed"),
		RetryStrategy: pubsub.NewExponentialRetryStrategy(2, 300*time.Millisecond, 2),
	}, s.handle)
	consume(pubsub.ConsumerOptions{
		Queue: pubsub.Queue{Name: "demo.surveys"}, Bindings: binding("order.shipped"), Defer: time.Second,
	}, s.handle)
	consume(pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: "demo.orders.deadLetter", Existing: true}}, s.handleDead)
	if err == nil {
		s.producer, err = pubsub.NewProducer(conn, "checkout", pubsub.ProducerOptions{Exchange: events})
	}
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return s, nil
}

func (s *shop) handle(_ context.Context, msg pubsub.Delivery) error {
	var err error
	switch body := string(msg.Body); {
	case body == "flaky" && msg.Attempts() < 2, body == "bulk flaky" && msg.Attempts() < 1:
		err = errors.New("the payment service timed out")
	case body == "broken":
		err = errors.New("no such customer")
	}
	if msg.Type != "bulk" {
		outcome := "done"
		if err != nil {
			outcome = err.Error()
		}
		say("%s got %q, attempt %d: %s", msg.Queue(), msg.Body, msg.Attempts()+1, outcome)
	}
	if err == nil {
		s.ledger.count(s.ledger.handled, msg.MessageId)
	}
	return err
}

func (s *shop) handleDead(_ context.Context, msg pubsub.Delivery) error {
	say("%s holds %q, with the cause: %v", msg.Queue(), msg.Body, msg.Headers["x-pubsub-dead-cause"])
	s.ledger.count(s.ledger.dead, msg.MessageId)
	return nil
}

// publish enters a message in the ledger once the broker has accepted it.
func (s *shop) publish(ctx context.Context, key string, p amqp.Publishing) error {
	msg, err := pubsub.Message{RoutingKey: key, Publishing: p}.Prepare() // for its id
	if err == nil {
		err = s.producer.PublishMessage(ctx, msg)
	}
	if err == nil {
		s.ledger.accept(msg.MessageId)
	}
	return err
}

// show publishes one message and follows it to its end.
func (s *shop) show(ctx context.Context, key, body string) error {
	say("publishing %q as %s", body, key)
	if err := s.publish(ctx, key, amqp.Publishing{Body: []byte(body)}); err != nil {
		return err
	}
	return s.ledger.await(ctx)
}

func (s *shop) plainOrder(ctx context.Context) error  { return s.show(ctx, "order.placed", "lamp") }
func (s *shop) flakyOrder(ctx context.Context) error  { return s.show(ctx, "order.placed", "flaky") }
func (s *shop) brokenOrder(ctx context.Context) error { return s.show(ctx, "order.placed", "broken") }
func (s *shop) shipment(ctx context.Context) error    { return s.show(ctx, "order.shipped", "lamp") }

func (s *shop) swapBinding(ctx context.Context) error {
	if err := s.orders.SetBindings(ctx, binding("order.paid")); err != nil {
		return err
	}
	say("demo.orders now takes order.paid, and no longer order.placed")
	if err := s.show(ctx, "order.placed", "chair"); !errors.Is(err, pubsub.ErrUnroutable) {
		return errors.Join(errors.New("the old binding is still there"), err)
	}
	say("the publisher is told: %v", pubsub.ErrUnroutable)
	return s.show(ctx, "order.paid", "chair")
}

func (s *shop) outage(ctx context.Context, b *broker) error {
	const publishers, each = 20, 250
	changes := s.conn.Events(ctx)
	<-changes // the current state
	say("publishing %d orders from %d goroutines; every tenth is retried", publishers*each, publishers)
	results, halfway := make(chan error, publishers), make(chan struct{})
	for publisher := range publishers {
		go func() {
			var err error
			for i := 0; i < each && err == nil; i++ {
				if publisher == 0 && i == each/2 {
					close(halfway)
				}
				body := map[bool]string{true: "bulk flaky", false: "bulk"}[i%10 == 0]
				err = s.publish(ctx, "order.paid", amqp.Publishing{Type: "bulk", Body: []byte(body)})
			}
			results <- err
		}()
	}
	select {
	case <-halfway:
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := b.fail(); err != nil {
		return err
	}
	say("event: %s; the publishers wait", (<-changes).Kind)
	if err := b.recover(ctx); err != nil {
		return err
	}
	say("event: %s", (<-changes).Kind)
	for range publishers {
		if err := <-results; err != nil {
			return fmt.Errorf("a publish failed: %w", err)
		}
	}
	say("every publish succeeded; %d were resent", s.producer.Stats().Resent)
	return s.ledger.await(ctx)
}
