package topology

import (
	"math"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"
)

// Queue arguments that the driver has no constants for.
const (
	deadLetterExchangeArg = "x-dead-letter-exchange"
	deadLetterKeyArg      = "x-dead-letter-routing-key"
	deadLetterStrategyArg = "x-dead-letter-strategy"
	deliveryLimitArg      = "x-delivery-limit"
)

// deliveryLimit is RabbitMQ 4's default. Without a limit, 3.10 would requeue
// messages at the back, out of order.
const deliveryLimit = int32(20)

// noDeliveryLimit is not -1, which makes RabbitMQ 3.10 drop a message on its
// first requeue.
const noDeliveryLimit = int32(math.MaxInt32)

// DeadLetterName returns the name of a queue's dead-letter queue.
func DeadLetterName(queue string) string { return queue + ".deadLetter" }

// DeferName returns the name of a queue's defer queue, and of the exchange in
// front of that.
func DeferName(queue string) string { return queue + ".defer" }

// DeadLetterQueue describes the dead-letter queue of a queue of the given type.
// They match because dead-lettering from a classic to a quorum queue loses
// messages during a restart.
func DeadLetterQueue(queue, queueType string) Queue {
	args := amqp.Table{amqp.QueueTypeArg: queueType}
	if queueType == amqp.QueueTypeQuorum {
		args[deliveryLimitArg] = noDeliveryLimit // looking at a dead letter requeues it
	}
	return Queue{Name: DeadLetterName(queue), Durable: true, Args: args, Ownership: Adopted}
}

// WaitingQueue describes a queue that holds each message for ttl and then hands
// it to an exchange, with its own routing key if key is empty.
func WaitingQueue(name string, ttl time.Duration, exchange, key string) Queue {
	args := amqp.Table{
		amqp.QueueTypeArg:       amqp.QueueTypeQuorum,
		amqp.QueueMessageTTLArg: (ttl + time.Millisecond - 1).Milliseconds(),
	}
	deadLetterTo(args, exchange, key)
	return Queue{Name: name, Durable: true, Args: args, Ownership: Internal}
}

// KeepGivenUp adds the arguments that keep what the broker gives up on, where
// the user's own do not say otherwise: it goes to a dead-letter queue, or,
// without one, the broker never gives up.
func (q Queue) KeepGivenUp(deadLetter bool) {
	_, own := q.Args[deadLetterExchangeArg]
	if deadLetter && !own {
		deadLetterTo(q.Args, amqp.DefaultExchange, DeadLetterName(q.Name))
	}
	if q.Args[amqp.QueueTypeArg] == amqp.QueueTypeQuorum {
		setDefault(q.Args, deliveryLimitArg, lo.Ternary(deadLetter || own, deliveryLimit, noDeliveryLimit))
	}
}

func deadLetterTo(args amqp.Table, exchange, key string) {
	args[deadLetterExchangeArg] = exchange
	if key != "" {
		args[deadLetterKeyArg] = key
	}
	if args[amqp.QueueTypeArg] == amqp.QueueTypeQuorum {
		// Without reject-publish the broker accepts at-least-once, and ignores it.
		setDefault(args, deadLetterStrategyArg, "at-least-once")
		setDefault(args, amqp.QueueOverflowArg, amqp.QueueOverflowRejectPublish)
	}
}

func setDefault[T string | int32](args amqp.Table, name string, value T) {
	if _, set := args[name]; !set {
		args[name] = value
	}
}

// Fanout describes one of the library's own fanout exchanges.
func Fanout(name string) Exchange {
	return Exchange{Name: name, Kind: amqp.ExchangeFanout, Durable: true, Ownership: Internal}
}

// OrElse returns the exchange with an alternate, which gets what it cannot route.
func (e Exchange) OrElse(alternate string) Exchange {
	e.Args = amqp.Table{"alternate-exchange": alternate}
	return e
}
