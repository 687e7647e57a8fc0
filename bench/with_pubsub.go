package main

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/samber/mo"

	"github.com/pubsub/pubsub"
)

func (r *run) connectionOptions() pubsub.ConnectionOptions {
	uri, config := r.lab.address(r.route)
	return pubsub.ConnectionOptions{URI: uri, Config: config, Instrumentation: r.instrumentation}
}

func (r *run) connection() *pubsub.Connection {
	conn, err := pubsub.NewConnection("bench", r.connectionOptions())
	r.check(err)
	r.closeLater(conn)
	return conn
}

func (r *run) producer(opts pubsub.ProducerOptions) *pubsub.Producer {
	p, err := pubsub.NewProducer(r.connection(), "bench", opts)
	r.check(err)
	return p
}

// tuning changes a consumer's options. It can be nil.
type tuning func(*pubsub.ConsumerOptions)

func (r *run) consumer(tune tuning) *pubsub.Consumer {
	opts := pubsub.ConsumerOptions{
		Queue:    pubsub.Queue{Name: r.queue, Type: pubsub.QueueType(r.queueType())},
		Prefetch: mo.Some(r.prefetchCount()),
	}
	if tune != nil {
		tune(&opts)
	}
	c, err := pubsub.NewConsumer(r.connection(), "bench", opts)
	r.check(err)
	return c
}

func defaultPrefetch(opts *pubsub.ConsumerOptions) { opts.Prefetch = mo.None[int]() }

func retrying(consistency pubsub.RetryConsistency) tuning {
	return func(opts *pubsub.ConsumerOptions) {
		opts.RetryStrategy, opts.RetryConsistency = pubsub.NewConstantRetryStrategy(3, longDelay), consistency
	}
}

// ourConsume keeps the consumer paused until the clock starts, so that nothing
// is prefetched before then.
func ourConsume(r *run, tune tuning, consume func(*pubsub.Consumer) error) func() {
	c := r.consumer(tune)
	r.check(c.Pause(r.ctx))
	return func() {
		r.spawn(1, func() { r.check(consume(c)) })
		r.check(c.Resume(r.ctx))
		r.wait()
	}
}

var errRefusedByHandler = errors.New("the handler gave up")

func ourAck(d pubsub.Delivery) error        { return d.Ack(false) }
func ourReject(d pubsub.Delivery) error     { return d.Reject(false) }
func ourDeadLetter(d pubsub.Delivery) error { return d.DeadLetter(errRefusedByHandler) }

func ourRange(tune tuning, settle func(pubsub.Delivery) error) setUp {
	return func(r *run) func() {
		return ourConsume(r, tune, func(c *pubsub.Consumer) error {
			for d := range c.Consume() {
				r.check(settle(d))
				r.tick()
			}
			return nil
		})
	}
}

func ourReversed(r *run) func() { return ourRange(nil, reversing(r, ourAck))(r) }

func ourHandler(r *run, opts pubsub.HandleOptions, h pubsub.Handler) func() {
	return ourConsume(r, nil, func(c *pubsub.Consumer) error { return c.Handle(r.ctx, h, opts) })
}

func ourHandle(opts pubsub.HandleOptions, do task) setUp {
	return func(r *run) func() {
		return ourHandler(r, opts, func(_ context.Context, d pubsub.Delivery) error {
			r.note(do(d.Body))
			r.tick()
			return nil
		})
	}
}

func ourJSONHandle(r *run) func() {
	return ourHandler(r, pubsub.HandleOptions{}, pubsub.JSON(func(context.Context, order, pubsub.Delivery) error {
		r.tick()
		return nil
	}))
}

const handlerBatch = 100

func ourHandleBatch(r *run) func() {
	// A last batch that is not full would wait, and time nothing but that.
	r.n = max(r.n/handlerBatch, 1) * handlerBatch
	return ourConsume(r, nil, func(c *pubsub.Consumer) error {
		return c.HandleBatch(r.ctx, func(_ context.Context, msgs []pubsub.Delivery) []error {
			r.tickBy(len(msgs))
			return nil
		}, pubsub.HandleBatchOptions{Size: handlerBatch})
	})
}

func keyed(workers int) pubsub.HandleOptions {
	return pubsub.HandleOptions{Concurrency: workers, OrderingKey: func(d pubsub.Delivery) string { return d.CorrelationId }}
}

func passHandler(next pubsub.Handler) pubsub.Handler {
	return func(ctx context.Context, d pubsub.Delivery) error { return next(ctx, d) }
}

func passPublish(next pubsub.PublishFunc) pubsub.PublishFunc {
	return func(ctx context.Context, msg pubsub.Message) error { return next(ctx, msg) }
}

func ourListener(r *run, arrived func()) {
	c := r.consumer(nil)
	r.spawn(1, func() {
		for d := range c.Consume() {
			arrived()
			r.check(d.Ack(false))
		}
	})
}

func ourSenderWith(opts pubsub.ProducerOptions) sender {
	return func(r *run) func(int, int) error {
		p := r.producer(opts)
		return func(int, int) error { return p.Publish(r.ctx, r.queue, r.msg) }
	}
}

var ourSender = ourSenderWith(pubsub.ProducerOptions{})

func ourJSONSender(r *run) func(int, int) error {
	p := r.producer(pubsub.ProducerOptions{})
	return func(int, int) error { return pubsub.PublishJSON(r.ctx, p, r.queue, anOrder) }
}

func (r *run) publishAsync(p *pubsub.Producer, msg pubsub.Message) {
	inFlight(r.n, window,
		func() *pubsub.Confirmation { return p.PublishAsync(r.ctx, msg) },
		func(c *pubsub.Confirmation) { r.check(c.Wait(r.ctx)) })
}

func ourAsync(middleware ...pubsub.ProducerMiddleware) setUp {
	return func(r *run) func() {
		p := r.producer(pubsub.ProducerOptions{Middleware: middleware})
		return func() { r.publishAsync(p, pubsub.Message{RoutingKey: r.queue, Publishing: r.msg}) }
	}
}

func ourBatches(r *run) func() {
	const size = 10_000
	p := r.producer(pubsub.ProducerOptions{})
	batch := slices.Repeat([]pubsub.Message{{RoutingKey: r.queue, Publishing: r.msg}}, size)
	return func() {
		for left := r.n; left > 0; left -= size {
			r.check(p.PublishBatch(r.ctx, batch[:min(left, size)]))
		}
	}
}

func ourDelayed(r *run) func() {
	p := r.producer(pubsub.ProducerOptions{})
	msg := pubsub.Message{RoutingKey: r.queue, Delay: longDelay, Publishing: r.msg}
	// The first use declares the queue to wait in.
	r.check(p.PublishMessage(r.ctx, msg))
	r.purge(r.queue + ".delay.500s")
	return func() { r.publishAsync(p, msg) }
}

const (
	deferral = 20 * time.Millisecond
	// sharedExchange is on every broker, and loses a run's bindings with its queues.
	sharedExchange = "amq.direct"
)

func ourDeferred(r *run) func() {
	p := r.producer(pubsub.ProducerOptions{Exchange: pubsub.Exchange{Name: sharedExchange}})
	consume := ourRange(func(opts *pubsub.ConsumerOptions) {
		opts.Defer, opts.Bindings = deferral, []pubsub.Binding{{Exchange: sharedExchange, RoutingKey: r.queue}}
	}, ourAck)(r)
	return func() {
		r.spawn(1, func() { r.publishAsync(p, pubsub.Message{RoutingKey: r.queue, Publishing: r.msg}) })
		consume()
		r.awaitEmpty(r.queue + ".defer")
	}
}
