package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"hash/maphash"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"
)

// Hand-written amqp091-go. Like this library, it publishes and consumes on
// separate connections. Unlike it, it never reconnects or resends.

var errNacked = errors.New("the broker did not confirm a message")

func (r *run) dial() *amqp.Connection {
	conn, err := amqp.DialConfig(r.lab.address(r.route))
	r.check(err)
	r.closeLater(conn)
	return conn
}

func (r *run) channel(conn *amqp.Connection) *amqp.Channel {
	ch, err := conn.Channel()
	r.check(err)
	return ch
}

func (r *run) failOnReturn(ch *amqp.Channel) {
	returns := ch.NotifyReturn(make(chan amqp.Return, 1))
	r.spawn(1, func() {
		for returned := range returns {
			r.fail(fmt.Errorf("a message came back: %s", returned.ReplyText))
		}
	})
}

// confirming is a channel in confirm mode.
type confirming struct {
	*amqp.Channel
	r *run
}

func (r *run) confirming(conn *amqp.Connection) confirming {
	ch := r.channel(conn)
	r.check(ch.Confirm(false))
	r.failOnReturn(ch)
	return confirming{ch, r}
}

func (c confirming) start(exchange, key string, msg amqp.Publishing) *amqp.DeferredConfirmation {
	confirmation, err := c.PublishWithDeferredConfirmWithContext(c.r.ctx, exchange, key, true, false, msg)
	c.r.check(err)
	return confirmation
}

func (c confirming) finish(confirmation *amqp.DeferredConfirmation) {
	acked, err := confirmation.WaitContext(c.r.ctx)
	c.r.check(err)
	if !acked {
		c.r.check(errNacked)
	}
}

func (c confirming) send(queue string, msg amqp.Publishing) { c.finish(c.start("", queue, msg)) }

// stream publishes all the run's messages.
func (c confirming) stream(limit int, exchange, key string) {
	inFlight(c.r.n, limit, func() *amqp.DeferredConfirmation { return c.start(exchange, key, stamped(c.r.msg)) }, c.finish)
}

func driverSender(channels int) sender {
	return func(r *run) func(int, int) error {
		conn := r.dial()
		pool := lo.Times(channels, func(int) confirming { return r.confirming(conn) })
		return func(goroutine, _ int) error {
			pool[goroutine%channels].send(r.queue, stamped(r.msg))
			return nil
		}
	}
}

func driverJSONSender(r *run) func(int, int) error {
	ch := r.confirming(r.dial())
	return func(int, int) error {
		body, err := json.Marshal(anOrder)
		if err == nil {
			ch.send(r.queue, stamped(amqp.Publishing{ContentType: "application/json", Body: body}))
		}
		return err
	}
}

func driverAsync(limit int) setUp {
	return func(r *run) func() {
		ch := r.confirming(r.dial())
		return func() { ch.stream(limit, "", r.queue) }
	}
}

func driverDelayed(r *run) func() {
	ch, waiting := r.confirming(r.dial()), r.declareWaiting(r.queue+".delay.fixed", longDelay)
	return func() { ch.stream(window, "", waiting) }
}

func driverDeferred(r *run) func() {
	ch, waiting := r.confirming(r.dial()), r.declareWaiting(r.queue+".defer", deferral)
	r.check(ch.QueueBind(waiting, r.queue, sharedExchange, false, nil))
	consume := driverConsume(1, acking(nothing))(r)
	return func() {
		r.spawn(1, func() { ch.stream(window, sharedExchange, r.queue) })
		consume()
		r.awaitEmpty(waiting)
	}
}

// handling gets ready, and returns what is done with each delivery of ch.
type handling func(r *run, ch *amqp.Channel) func(amqp.Delivery) error

func (r *run) subscribe(ch *amqp.Channel) <-chan amqp.Delivery {
	r.check(ch.Qos(r.prefetchCount(), 0, false))
	deliveries, err := ch.Consume(r.queue, "", false, false, false, false, nil)
	r.check(err)
	return deliveries
}

func (r *run) handleAll(deliveries <-chan amqp.Delivery, handle func(amqp.Delivery) error) {
	for d := range deliveries {
		r.check(handle(d))
		r.tick()
	}
}

func driverConsume(workers int, h handling) setUp {
	return func(r *run) func() {
		ch := r.channel(r.dial())
		handle := h(r, ch)
		return func() {
			deliveries := r.subscribe(ch)
			r.spawn(workers, func() { r.handleAll(deliveries, handle) })
			r.wait()
		}
	}
}

// driverKeyed keeps each key in order by always giving it to the same worker.
func driverKeyed(workers int, do task) setUp {
	return func(r *run) func() {
		ch, seed := r.channel(r.dial()), maphash.MakeSeed()
		lanes := lo.Times(workers, func(int) chan amqp.Delivery { return make(chan amqp.Delivery, r.prefetchCount()) })
		return func() {
			deliveries := r.subscribe(ch)
			for _, lane := range lanes {
				r.spawn(1, func() { r.handleAll(lane, acking(do)(r, ch)) })
			}
			r.spawn(1, func() {
				for d := range deliveries {
					lanes[maphash.String(seed, d.CorrelationId)%uint64(workers)] <- d
				}
				for _, lane := range lanes {
					close(lane)
				}
			})
			r.wait()
		}
	}
}

func driverListener(r *run, arrived func()) {
	deliveries := r.subscribe(r.channel(r.dial()))
	r.spawn(1, func() {
		for d := range deliveries {
			arrived()
			r.check(d.Ack(false))
		}
	})
}

func acking(do task) handling {
	return func(*run, *amqp.Channel) func(amqp.Delivery) error {
		return func(d amqp.Delivery) error {
			if err := do(d.Body); err != nil {
				return err
			}
			return d.Ack(false)
		}
	}
}

func ackingReversed(r *run, ch *amqp.Channel) func(amqp.Delivery) error {
	return reversing(r, acking(nothing)(r, ch))
}

// endsGroup relies on knowing how many messages will come, which spares it the
// timer that an application would need.
func (r *run) endsGroup(d amqp.Delivery, size uint64) bool {
	return d.DeliveryTag%size == 0 || d.DeliveryTag == uint64(r.n)
}

func ackingEvery(size uint64) handling {
	return func(r *run, _ *amqp.Channel) func(amqp.Delivery) error {
		return func(d amqp.Delivery) error {
			if !r.endsGroup(d, size) {
				return nil
			}
			return d.Ack(true)
		}
	}
}

// copier declares a queue, and returns its name and what marks a copy for it.
type copier func(*run) (queue string, mark marker)

type marker func(h amqp.Table, exchange, key string)

func retryCopy(r *run) (string, marker) {
	return r.declareWaiting(r.queue+".retry.fixed", longDelay), func(h amqp.Table, _, _ string) {
		attempts, _ := h["attempts"].(int32)
		h["attempts"] = attempts + 1
	}
}

func deadCopy(r *run) (string, marker) {
	return r.declare(r.deadLetters(), deadLetterArgs()), func(h amqp.Table, exchange, key string) {
		h["cause"], h["attempts"], h["at"] = errRefusedByHandler.Error(), int32(0), time.Now()
		h["queue"], h["exchange"], h["routing-key"] = r.queue, exchange, key
	}
}

func copyOf(d amqp.Delivery, mark marker) amqp.Publishing {
	if d.Headers == nil {
		d.Headers = amqp.Table{}
	}
	mark(d.Headers, d.Exchange, d.RoutingKey)
	return amqp.Publishing{Headers: d.Headers, DeliveryMode: d.DeliveryMode, MessageId: d.MessageId, Timestamp: d.Timestamp, Body: d.Body}
}

// copying publishes a copy, waits for its confirm, and acknowledges.
func copying(c copier) handling {
	return func(r *run, _ *amqp.Channel) func(amqp.Delivery) error {
		out := r.confirming(r.dial())
		queue, mark := c(r)
		return func(d amqp.Delivery) error {
			out.send(queue, copyOf(d, mark))
			return d.Ack(false)
		}
	}
}

// pipelining is copying, with the waiting and acknowledging left to a second goroutine.
func pipelining(c copier) handling {
	type pending struct {
		tag          uint64
		confirmation *amqp.DeferredConfirmation
	}
	return func(r *run, in *amqp.Channel) func(amqp.Delivery) error {
		out, unconfirmed := r.confirming(r.dial()), make(chan pending, r.prefetchCount())
		queue, mark := c(r)
		r.spawn(1, func() {
			for range r.n {
				p := receive(r, unconfirmed)
				out.finish(p.confirmation)
				r.check(in.Ack(p.tag, false))
			}
		})
		return func(d amqp.Delivery) error {
			unconfirmed <- pending{d.DeliveryTag, out.start("", queue, copyOf(d, mark))}
			return nil
		}
	}
}

func committingEvery(size uint64) handling {
	return func(r *run, ch *amqp.Channel) func(amqp.Delivery) error {
		r.check(ch.Tx())
		r.failOnReturn(ch)
		queue, mark := retryCopy(r)
		return func(d amqp.Delivery) error {
			r.check(ch.PublishWithContext(r.ctx, "", queue, true, false, copyOf(d, mark)))
			if !r.endsGroup(d, size) {
				return nil
			}
			r.check(d.Ack(size > 1))
			return ch.TxCommit()
		}
	}
}
