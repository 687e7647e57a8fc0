package main

import (
	"time"

	wmlog "github.com/ThreeDotsLabs/watermill"
	wmamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
)

// plainMarshaler sends the same properties as the other contenders. The default
// one puts the id into a header, which costs the client and the broker more.
type plainMarshaler struct{}

func (plainMarshaler) Marshal(msg *message.Message) (amqp.Publishing, error) {
	p := amqp.Publishing{DeliveryMode: amqp.Persistent, MessageId: msg.UUID, Timestamp: time.Now(), Body: msg.Payload}
	if attempts := msg.Metadata.Get("attempts"); attempts != "" {
		p.Headers = amqp.Table{"attempts": attempts}
	}
	return p, nil
}

func (plainMarshaler) Unmarshal(d amqp.Delivery) (*message.Message, error) {
	return message.NewMessage(d.MessageId, d.Body), nil
}

// declared keeps Subscribe from declaring the queue again.
type declared struct{ wmamqp.TopologyBuilder }

func (declared) BuildTopology(*amqp.Channel, wmamqp.BuildTopologyParams, wmamqp.Config, wmlog.LoggerAdapter) error {
	return nil
}

func watermillConfig(r *run) wmamqp.Config {
	uri, _ := r.lab.address(r.route)
	config := wmamqp.NewDurableQueueConfig(uri)
	config.Marshaler, config.TopologyBuilder = plainMarshaler{}, declared{config.TopologyBuilder}
	return config
}

// watermillPublisher needs a channel for each caller: one has one message in flight.
func watermillPublisher(r *run, channels int) *wmamqp.Publisher {
	config := watermillConfig(r)
	config.Publish.ConfirmDelivery, config.Publish.Mandatory, config.Publish.ChannelPoolSize = true, true, channels
	p, err := wmamqp.NewPublisher(config, wmlog.NopLogger{})
	r.check(err)
	r.closeLater(p)
	return p
}

func watermillSender(channels int) sender {
	return func(r *run) func(int, int) error {
		p := watermillPublisher(r, channels)
		return func(int, int) error { return p.Publish(r.queue, message.NewMessage(newID(), r.msg.Body)) }
	}
}

// watermillSubscriber shares the prefetch among subscriptions. They are the only
// way to work in parallel, as each hands out one message at a time. Opening many is
// slow, so they subscribe at once, and get their first prefetch before the start.
func watermillSubscriber(r *run, subscriptions int, handle func(*message.Message)) (start func()) {
	config := watermillConfig(r)
	config.Consume.Qos.PrefetchCount = r.prefetchCount() / subscriptions
	s, err := wmamqp.NewSubscriber(config, wmlog.NopLogger{})
	r.check(err)
	r.closeLater(s)
	started := make(chan struct{})
	for range subscriptions {
		messages, err := s.Subscribe(r.ctx, r.queue)
		r.check(err)
		r.spawn(1, func() {
			receive(r, started)
			for msg := range messages {
				handle(msg)
				msg.Ack()
			}
		})
	}
	return func() { close(started) }
}

func watermillHandle(r *run, subscriptions int, handle func(*message.Message) error) func() {
	start := watermillSubscriber(r, subscriptions, func(msg *message.Message) {
		r.check(handle(msg))
		r.tick()
	})
	return func() {
		start()
		r.wait()
	}
}

func watermillConsume(subscriptions int) setUp {
	return func(r *run) func() {
		return watermillHandle(r, subscriptions, func(*message.Message) error { return nil })
	}
}

// watermillRetry publishes the copy by hand: watermill-amqp has no retry that waits on the broker.
func watermillRetry(subscriptions int) setUp {
	return func(r *run) func() {
		p := watermillPublisher(r, subscriptions)
		waiting, _ := retryCopy(r)
		return watermillHandle(r, subscriptions, func(msg *message.Message) error {
			msg.Metadata.Set("attempts", "1")
			return p.Publish(waiting, msg)
		})
	}
}

func watermillListener(r *run, arrived func()) {
	watermillSubscriber(r, 1, func(*message.Message) { arrived() })()
}
