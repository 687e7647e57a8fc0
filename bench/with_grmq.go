package main

import (
	"context"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/txix-open/grmq"
	"github.com/txix-open/grmq/consumer"
	"github.com/txix-open/grmq/publisher"
	"github.com/txix-open/grmq/retry"
)

// These put grmq's consumer and publisher together as its Client does. The
// Client itself would dial inside the timing, and offers no confirmed publish.

func grmqPublisher(r *run, conn *amqp.Connection) *grmq.Publisher {
	p := grmq.NewPublisher(publisher.New("", ""), r.channel(conn), grmq.NoopObserver{})
	r.check(p.Run())
	return p
}

func grmqSender(r *run) func(int, int) error {
	p := grmqPublisher(r, r.dial())
	return func(int, int) error {
		msg := stamped(r.msg)
		return p.PublishWithConfirmation(r.ctx, "", r.queue, &msg)
	}
}

func grmqConsumer(r *run, handle consumer.HandlerFunc, opts ...consumer.Option) *grmq.Consumer {
	conn := r.dial()
	config := consumer.New(handle, r.queue, append(opts, consumer.WithPrefetchCount(r.prefetchCount()))...)
	var retries *grmq.Publisher
	if config.RetryPolicy != nil {
		retries = grmqPublisher(r, conn)
	}
	return grmq.NewConsumer(config, r.channel(conn), retries, grmq.NoopObserver{})
}

func grmqSettle(r *run, settle func(*consumer.Delivery) error, opts ...consumer.Option) func() {
	c := grmqConsumer(r, func(_ context.Context, d *consumer.Delivery) {
		r.note(settle(d))
		r.tick()
	}, opts...)
	return func() {
		r.check(c.Run())
		r.wait()
	}
}

func grmqConsume(workers int) setUp {
	return func(r *run) func() { return grmqSettle(r, (*consumer.Delivery).Ack, consumer.WithConcurrency(workers)) }
}

func grmqRetry(workers int) setUp {
	return func(r *run) func() {
		// Left to itself, grmq declares a classic queue, which can lose what falls due.
		step := retry.WithDelay(longDelay, 3)
		r.declareWaiting(step.QueueName(r.queue), longDelay)
		return grmqSettle(r, (*consumer.Delivery).Retry,
			consumer.WithConcurrency(workers), consumer.WithRetryPolicy(retry.NewPolicy(true, step)))
	}
}

func grmqListener(r *run, arrived func()) {
	r.check(grmqConsumer(r, func(_ context.Context, d *consumer.Delivery) {
		arrived()
		r.note(d.Ack())
	}).Run())
}
