package main

import (
	"strconv"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"

	"github.com/pubsub/pubsub"
)

func binding(i int) pubsub.Binding {
	return pubsub.Binding{Exchange: sharedExchange, RoutingKey: strconv.Itoa(i)}
}

func (r *run) bindings() int {
	bindings, err := r.lab.broker.Bindings(r.ctx, r.queue)
	r.check(err)
	return len(bindings)
}

var (
	bound   = job{proof: func(r *run) { r.expect("bindings", r.bindings(), r.n) }}
	unbound = job{proof: func(r *run) { r.expect("bindings", r.bindings(), 0) }}
)

func ourBind(r *run) func() {
	c := r.consumer(nil)
	return r.calls(1, func(_, i int) error { return c.AddBinding(r.ctx, binding(i)) })
}

func ourSetBindings(r *run) func() {
	c, all := r.consumer(nil), lo.Times(r.n, binding)
	return func() { r.check(c.SetBindings(r.ctx, all)) }
}

func ourUnbind(r *run) func() {
	c := r.consumer(func(opts *pubsub.ConsumerOptions) { opts.Bindings = lo.Times(r.n, binding) })
	bound.proof(r)
	return r.calls(1, func(_, i int) error { return c.RemoveBinding(r.ctx, binding(i)) })
}

func (r *run) bindOn(ch *amqp.Channel, i int) error {
	return ch.QueueBind(r.queue, binding(i).RoutingKey, sharedExchange, false, nil)
}

func driverBind(r *run) func() {
	ch := r.channel(r.dial())
	return r.calls(1, func(_, i int) error { return r.bindOn(ch, i) })
}

func driverUnbind(r *run) func() {
	ch := r.channel(r.dial())
	for i := range r.n {
		r.check(r.bindOn(ch, i))
	}
	bound.proof(r)
	return r.calls(1, func(_, i int) error { return ch.QueueUnbind(r.queue, binding(i).RoutingKey, sharedExchange, nil) })
}

// restarts times the whole life of a program whose queues exist already. It
// declares them, subscribes, publishes one message to out, and closes.
func restarts(live func(r *run, out string) error) setUp {
	return func(r *run) func() {
		r.declare(r.deadLetters(), deadLetterArgs())
		out := r.declare(r.queue+".out", deadLetterArgs())
		return r.calls(1, func(int, int) error { return live(r, out) })
	}
}

func ourLife(r *run, out string) error {
	conn := r.connection()
	_, err := pubsub.NewConsumer(conn, "bench", pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: r.queue}})
	r.check(err)
	p, err := pubsub.NewProducer(conn, "bench", pubsub.ProducerOptions{})
	r.check(err)
	r.check(p.Publish(r.ctx, out, r.msg))
	return conn.Close()
}

func driverLife(r *run, out string) error {
	consuming, publishing := r.dial(), r.dial()
	ch := r.channel(consuming)
	r.check(declareOn(ch, r.deadLetters(), deadLetterArgs()))
	r.check(declareOn(ch, r.queue, r.argsLeadingTo(r.deadLetters())))
	r.subscribe(ch)
	r.confirming(publishing).send(out, stamped(r.msg))
	r.check(consuming.Close())
	return publishing.Close()
}
