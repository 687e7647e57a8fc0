package pubsub

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"
	"github.com/samber/mo"

	"github.com/pubsub/pubsub/internal/intake"
	"github.com/pubsub/pubsub/internal/ladder"
	"github.com/pubsub/pubsub/internal/message"
	"github.com/pubsub/pubsub/internal/socket"
	"github.com/pubsub/pubsub/internal/topology"
)

// ConsumerOptions configures a Consumer.
type ConsumerOptions struct {
	// Queue is the queue to consume from.
	Queue Queue
	// Exchanges are declared before the bindings, so that it does not matter
	// whether the producer or the consumer starts first.
	Exchanges []Exchange
	// Bindings are the first bindings. See AddBinding for changing them.
	Bindings []Binding
	// Prefetch is how many deliveries can be unsettled at once, up to 65,535; 0 is
	// no limit. Default 128, or more if Handle or HandleBatch needs more.
	Prefetch mo.Option[int]
	// EnableDeadLetter keeps what is given up in the queue <name>.deadLetter, with
	// its cause. Default true for a durable, named queue. With false, the broker
	// drops such a message, or follows the queue's own x-dead-letter-exchange.
	//
	// For an Existing queue, the dead-letter queue is declared when it is first
	// needed, or at the start if this is set to true.
	EnableDeadLetter mo.Option[bool]
	// RetryStrategy decides when a rejected message comes back. By default it is
	// dead-lettered at once. It needs a durable, named queue.
	RetryStrategy RetryStrategy
	// RetryConsistency defaults to EventuallyConsistentRetry.
	RetryConsistency RetryConsistency
	// Defer delays the first delivery of all that arrives through the bindings,
	// in the queue <name>.defer. It needs a durable, named queue.
	Defer time.Duration
	// AutoAck acknowledges each delivery as it is handed out, so a crash loses
	// those being worked on. Settling one returns ErrAlreadySettled.
	AutoAck bool
	// ExclusiveConsumer refuses other consumers on the queue. Only classic queues
	// can do that, so it makes classic the default Type.
	ExclusiveConsumer bool
	// ConsumeArgs are optional arguments of the subscription, such as x-priority.
	ConsumeArgs amqp.Table
}

// RetryConsistency is how a retry's copy and the acknowledgement of its original
// are tied together. Either way, if the copy is refused, the original stays in
// its queue.
type RetryConsistency int

const (
	// EventuallyConsistentRetry acknowledges the original once its copy is
	// confirmed. A connection lost in between makes a duplicate.
	EventuallyConsistentRetry RetryConsistency = iota
	// ConsistentRetry puts both into one transaction, so a lost connection makes
	// no duplicate. The consumer gets a socket of its own, which a broker alarm
	// can block. Never limit the length of the retry queues: the broker does not
	// report a full one to a transaction, and the library's own check can miss it.
	ConsistentRetry
)

const defaultPrefetch = 128

func checkPrefetch(prefetch int) error {
	if prefetch < 0 || prefetch > math.MaxUint16 {
		return fmt.Errorf("Prefetch is %d, and must be between 0 (no limit) and %d", prefetch, math.MaxUint16)
	}
	return nil
}

// consumerPlan is ConsumerOptions, checked and turned into what must be on the broker.
type consumerPlan struct {
	layout      topology.Layout
	ladder      *ladder.Ladder      // nil if the queue can have none
	deadLetters *intake.DeadLetters // nil if they are off
	consumeArgs amqp.Table
}

func (o ConsumerOptions) resolve(s *socket.Socket) (consumerPlan, error) {
	deadLetter := o.EnableDeadLetter.OrElse(o.Queue.lasting())
	queue, deadLetterQueue, queueErr := o.Queue.resolve("Queue", deadLetter,
		lo.Ternary(o.ExclusiveConsumer, "ExclusiveConsumer: use Queue.SingleActiveConsumer", ""))
	exchanges, exchangesErr := resolveExchanges(o.Exchanges)
	bindings, bindingsErr := resolveBindings(o.Bindings)
	consumeArgs, argsErr := ownArgs("ConsumeArgs", o.ConsumeArgs)
	ladderErr := message.CheckLength("Queue.Name with the retry ladder's longest suffix", ladder.LongestName(ladder.Retry, queue.Name))
	if err := cmp.Or(
		queueErr, exchangesErr, bindingsErr, argsErr, checkPrefetch(o.Prefetch.OrEmpty()),
		checkDelay("Defer", o.Defer), inField("RetryStrategy", checkStrategy(o.RetryStrategy)), o.checkCombinations(),
		lo.Ternary(o.RetryStrategy != nil || o.Defer > 0, ladderErr, nil),
	); err != nil {
		return consumerPlan{}, err
	}

	plan := consumerPlan{consumeArgs: consumeArgs, layout: topology.Layout{
		Exchanges: exchanges, Queue: queue, Lasting: o.Queue.lasting() && ladderErr == nil, Defer: o.Defer, Bindings: bindings,
	}}
	if dead, enabled := deadLetterQueue.Get(); enabled {
		plan.deadLetters = &intake.DeadLetters{Socket: s, Queue: dead}
		// Whoever consumes an existing queue may not be allowed to declare any.
		if !o.Queue.Existing || o.EnableDeadLetter.IsPresent() {
			plan.layout.Helpers = append(plan.layout.Helpers, dead)
		}
	}
	if plan.layout.Lasting { // with or without a strategy, since Postpone needs none
		plan.ladder = ladder.New(s, ladder.Retry, queue.Name)
		plan.layout.Helpers = append(plan.layout.Helpers, plan.ladder.Foundation(knownDelays(o.RetryStrategy)))
	}
	return plan, nil
}

func (o ConsumerOptions) checkCombinations() error {
	const needsLasting = " needs a durable, named queue that is neither Exclusive nor AutoDelete"
	switch lasting := o.Queue.lasting(); {
	case o.RetryConsistency != EventuallyConsistentRetry && o.RetryConsistency != ConsistentRetry:
		return fmt.Errorf("RetryConsistency is %d: use EventuallyConsistentRetry or ConsistentRetry", o.RetryConsistency)
	case o.RetryStrategy != nil && !lasting:
		return errors.New("RetryStrategy" + needsLasting)
	case o.RetryConsistency == ConsistentRetry && !lasting:
		return errors.New("RetryConsistency" + needsLasting)
	case o.Defer > 0 && !lasting:
		return errors.New("Defer" + needsLasting)
	case o.EnableDeadLetter.OrEmpty() && o.Queue.Name == "":
		return errors.New("EnableDeadLetter needs a named queue")
	case o.AutoAck && o.RetryStrategy != nil:
		return errors.New("AutoAck leaves nothing for RetryStrategy to retry: unset one of them")
	case o.AutoAck && o.RetryConsistency == ConsistentRetry:
		return errors.New("AutoAck leaves nothing for RetryConsistency to protect: unset one of them")
	case o.ExclusiveConsumer && o.Queue.SingleActiveConsumer:
		return errors.New("ExclusiveConsumer and Queue.SingleActiveConsumer exclude each other")
	}
	return nil
}
