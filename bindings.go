package pubsub

import (
	"cmp"
	"context"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"

	"github.com/pubsub/pubsub/internal/message"
	"github.com/pubsub/pubsub/internal/topology"
)

// Binding routes messages from an exchange to a consumer's queue. Two bindings
// are the same if all three fields are.
//
// A consumer's bindings are desired state. Online, a change is applied before the
// call returns. Offline, it is recorded, the call returns nil, and it is applied
// before consuming resumes. A call that returns an error has not changed the
// desired state. What it had bound is unbound again, also if an earlier deployment
// had bound the same, and what it had unbound is bound again.
type Binding struct {
	Exchange, RoutingKey string
	// Args are what a headers exchange matches on. It ignores names that start
	// with "x-", other than x-match.
	Args amqp.Table
}

func (b Binding) resolve(field string) (topology.Binding, error) {
	args, err := ownArgs(field+".Args", b.Args)
	if b.Exchange == "" {
		err = fmt.Errorf("%s.Exchange is required: the default exchange reaches every queue by its name, and takes no bindings", field)
	}
	return topology.Binding{Source: b.Exchange, Key: b.RoutingKey, Args: args},
		cmp.Or(err, checkName(field+".Exchange", b.Exchange), message.CheckLength(field+".RoutingKey", b.RoutingKey))
}

func resolveBindings(bindings []Binding) ([]topology.Binding, error) {
	return resolveAll("Bindings", bindings, Binding.resolve)
}

// AddBinding starts routing messages to the queue. The exchange must exist.
func (c *Consumer) AddBinding(ctx context.Context, b Binding) error {
	binding, err := b.resolve("Binding")
	return c.rebind("add binding", err, func() error { return c.subscription.Add(ctx, binding) })
}

// RemoveBinding stops routing messages to the queue. Those already in it are
// still delivered. It also removes a binding that an earlier deployment left on
// the broker, and succeeds if there is none.
func (c *Consumer) RemoveBinding(ctx context.Context, b Binding) error {
	binding, err := b.resolve("Binding")
	return c.rebind("remove binding", err, func() error { return c.subscription.Remove(ctx, binding) })
}

// SetBindings replaces the bindings that Bindings returns. It adds before it
// removes, so a message that both the old and the new set match is never missed.
func (c *Consumer) SetBindings(ctx context.Context, bs []Binding) error {
	bindings, err := resolveBindings(bs)
	return c.rebind("set bindings", err, func() error { return c.subscription.Set(ctx, bindings) })
}

func (c *Consumer) rebind(operation string, invalid error, change func() error) error {
	err := invalid
	if err == nil {
		err = change()
	}
	return c.wrap(inField(operation, err))
}

// Bindings returns a copy of the desired bindings, oldest first.
func (c *Consumer) Bindings() []Binding {
	return lo.Map(c.subscription.Bindings(), func(b topology.Binding, _ int) Binding {
		return Binding{Exchange: b.Source, RoutingKey: b.Key, Args: message.Clone(b.Args)}
	})
}
