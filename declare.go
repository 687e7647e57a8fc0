package pubsub

import (
	"cmp"
	"context"
	"errors"
	"slices"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"

	"github.com/pubsub/pubsub/internal/topology"
)

// Topology is a set of exchanges, queues and bindings, declared in the order of
// its fields.
type Topology struct {
	Exchanges []Exchange
	// Queues are declared as a consumer with default options would declare them,
	// so a durable one comes with its dead-letter queue. They need names.
	Queues []Queue
	// Consumers declares all that NewConsumer would for the same options, without
	// consuming. A publisher uses it so that its early messages wait in the
	// queue. Either side may declare first.
	Consumers        []ConsumerOptions
	Bindings         []QueueBinding
	ExchangeBindings []ExchangeBinding
}

// QueueBinding routes messages from an exchange to a queue.
type QueueBinding struct {
	Queue, Exchange, RoutingKey string
	Args                        amqp.Table
}

// ExchangeBinding routes messages from one exchange to another.
type ExchangeBinding struct {
	Source, Destination, RoutingKey string
	Args                            amqp.Table
}

// Declare declares a topology, and restores it after every reconnect.
//
// Online, it is in place when Declare returns, and a refusal is returned and
// forgotten. Offline, it is recorded, Declare returns nil, and it is declared
// before this connection's producers and consumers go on; Ready waits for it.
func (c *Connection) Declare(ctx context.Context, t Topology) error {
	steps, err := t.resolve(c)
	if err == nil {
		err = c.keeper.Declare(ctx, steps)
	}
	return c.wrap(inField("declare", err))
}

func (t Topology) resolve(c *Connection) ([]topology.Named, error) {
	exchanges, exchangesErr := resolveExchanges(t.Exchanges)
	queues, queuesErr := resolveAll("Queues", t.Queues, func(q Queue, field string) ([]topology.Queue, error) {
		queue, deadLetters, err := q.resolve(field, q.lasting() && !q.Existing, "")
		all := []topology.Queue{queue}
		deadLetters.ForEach(func(dead topology.Queue) { all = append(all, dead) })
		return all, cmp.Or(requireName(field+".Name", q.Name), err)
	})
	consumers, consumersErr := resolveAll("Consumers", t.Consumers, func(o ConsumerOptions, field string) (topology.Layout, error) {
		if o.Queue.exclusive() {
			return topology.Layout{}, errors.New(field + ": only its own consumer can declare an exclusive or server-named Queue")
		}
		plan, err := o.resolve(c.sockets.Main())
		return plan.layout, inField(field, err)
	})
	bindings, bindingsErr := resolveAll("Bindings", t.Bindings, func(b QueueBinding, field string) (topology.Binding, error) {
		binding, err := Binding{b.Exchange, b.RoutingKey, b.Args}.resolve(field)
		binding.Destination = b.Queue
		return binding, cmp.Or(requireName(field+".Queue", b.Queue), err)
	})
	links, linksErr := resolveAll("ExchangeBindings", t.ExchangeBindings, func(b ExchangeBinding, field string) (topology.Binding, error) {
		binding, err := Binding{b.Source, b.RoutingKey, b.Args}.resolve(field)
		binding.Destination, binding.ToExchange = b.Destination, true
		return binding, cmp.Or(requireName(field+".Source", b.Source), requireName(field+".Destination", b.Destination), err)
	})
	return slices.Concat(named(exchanges), named(lo.Flatten(queues)), named(consumers), named(bindings), named(links)),
		cmp.Or(exchangesErr, queuesErr, consumersErr, bindingsErr, linksErr)
}

func named[T topology.Named](steps []T) []topology.Named {
	return lo.Map(steps, func(step T, _ int) topology.Named { return step })
}
