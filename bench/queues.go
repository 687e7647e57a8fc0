package main

import (
	"fmt"
	"math"
	"math/rand/v2"
	"strconv"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"

	"github.com/pubsub/pubsub"
)

// longDelay outlasts a run, so that what waits can be counted. It has one
// non-zero digit, and so is one queue in this library too.
const longDelay = 500 * time.Second

func (r *run) deadLetters() string { return r.queue + ".deadLetter" }

// argsLeadingTo returns the arguments of a queue that dead-letters to another.
// They are this library's, so every contender has the same queues.
func (r *run) argsLeadingTo(queue string) amqp.Table {
	args := amqp.Table{amqp.QueueTypeArg: r.queueType(), "x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}
	if !r.classic {
		args["x-dead-letter-strategy"] = "at-least-once"
		args[amqp.QueueOverflowArg] = amqp.QueueOverflowRejectPublish
		args["x-delivery-limit"] = int32(20)
	}
	return args
}

func deadLetterArgs() amqp.Table {
	return amqp.Table{amqp.QueueTypeArg: amqp.QueueTypeQuorum, "x-delivery-limit": int32(math.MaxInt32)}
}

func (r *run) administer(f func(*amqp.Channel) error) {
	ch, err := r.lab.admin.Channel()
	r.check(err)
	defer ch.Close()
	r.check(f(ch))
}

func (r *run) declare(name string, args amqp.Table) string {
	r.administer(func(ch *amqp.Channel) error { return declareOn(ch, name, args) })
	return name
}

func declareOn(ch *amqp.Channel, name string, args amqp.Table) error {
	_, err := ch.QueueDeclare(name, true, false, false, false, args)
	return err
}

func (r *run) declareQueue() { r.declare(r.queue, r.argsLeadingTo(r.deadLetters())) }

// declareWaiting declares a queue that holds messages, and then hands them to the run's.
func (r *run) declareWaiting(name string, delay time.Duration) string {
	args := r.argsLeadingTo(r.queue)
	args[amqp.QueueMessageTTLArg] = delay.Milliseconds()
	return r.declare(name, args)
}

func (r *run) fill() {
	conn, err := pubsub.NewConnection("fill", pubsub.ConnectionOptions{URI: r.lab.broker.URI()})
	r.check(err)
	defer conn.Close()
	producer, err := pubsub.NewProducer(conn, "fill", pubsub.ProducerOptions{})
	r.check(err)
	random := rand.New(rand.NewPCG(1, 2))
	const chunk = 20_000
	for left := r.n; left > 0; left -= chunk {
		r.check(producer.PublishBatch(r.ctx, lo.Times(min(left, chunk), func(int) pubsub.Message {
			msg := pubsub.Message{RoutingKey: r.queue, Publishing: r.msg}
			if r.keys > 0 {
				msg.CorrelationId = strconv.Itoa(random.IntN(r.keys))
			}
			return msg
		})))
	}
	r.expect("messages before the start", r.held(r.queue), r.n)
}

// held returns the broker's count of a queue's messages, unacknowledged ones included.
func (r *run) held(queue string) int {
	info, err := r.lab.broker.Queue(r.ctx, queue)
	r.check(err)
	return info.Ready + info.Unacked
}

func (r *run) heldUnder(prefix string) int {
	names, err := r.lab.broker.Queues(r.ctx)
	r.check(err)
	return lo.SumBy(names, func(name string) int {
		if !strings.HasPrefix(name, prefix) {
			return 0
		}
		return r.held(name)
	})
}

func (r *run) expect(what string, got, want int) {
	if got != want {
		r.check(fmt.Errorf("%w: %d %s, not %d", errMiscount, got, what, want))
	}
}

// awaitEmpty needs no pause, since each look takes a few milliseconds.
func (r *run) awaitEmpty(queue string) {
	last, changed := 0, time.Now()
	for held := r.held(queue); held > 0; held = r.held(queue) {
		if held != last {
			last, changed = held, time.Now()
		} else if time.Since(changed) > r.lab.patience {
			r.expect("messages left in the queue", held, 0)
		}
	}
}

func (r *run) purge(queue string) {
	r.administer(func(ch *amqp.Channel) error {
		_, err := ch.QueuePurge(queue, false)
		return err
	})
}
