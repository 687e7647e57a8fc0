// Package topology declares exchanges, queues and bindings, and keeps them on
// the broker as desired state.
package topology

import (
	"context"
	"errors"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/errs"
	"github.com/pubsub/pubsub/internal/message"
	"github.com/pubsub/pubsub/internal/socket"
)

// Step is one idempotent request to the broker. A no comes back as an
// *errs.Refusal.
type Step interface {
	Apply(*socket.Link) error
}

// Apply runs steps in order, until one fails or ctx ends. It does not abandon a
// step that is under way.
func Apply(ctx context.Context, link *socket.Link, steps ...Step) error {
	for _, step := range steps {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := step.Apply(link); err != nil {
			return err
		}
	}
	return nil
}

// Ownership says how far the library may go to have an exchange or queue.
type Ownership int

const (
	// Declared objects are the user's, and must match their description.
	Declared Ownership = iota
	// Existing objects are only checked for.
	Existing
	// Internal objects are the library's. They must match, but where declaring
	// is forbidden an operator may have made them.
	Internal
	// Adopted objects are the library's, but one that exists is taken as it is.
	Adopted
)

// establish declares an object or checks for it, as its ownership allows.
func (o Ownership) establish(link *socket.Link, declare, check func(*amqp.Channel) error) error {
	if o == Existing {
		return link.Call(check)
	}
	err := link.Call(declare)
	tolerable := o >= Internal && errs.HasCode(err, amqp.AccessRefused) ||
		o == Adopted && errs.HasCode(err, amqp.PreconditionFailed)
	if tolerable && link.Call(check) == nil {
		return nil
	}
	return err
}

// Exchange describes an exchange.
type Exchange struct {
	Name, Kind                    string
	Durable, AutoDelete, Internal bool
	Args                          amqp.Table
	Ownership                     Ownership
}

// Apply declares the exchange.
func (e Exchange) Apply(link *socket.Link) error {
	return e.explain(e.Ownership.establish(link,
		func(ch *amqp.Channel) error {
			return ch.ExchangeDeclare(e.Name, e.Kind, e.Durable, e.AutoDelete, e.Internal, false, e.Args)
		},
		func(ch *amqp.Channel) error {
			return ch.ExchangeDeclarePassive(e.Name, amqp.ExchangeDirect, false, false, false, false, nil)
		}))
}

// ExistingExchange returns the step that checks for an exchange.
func ExistingExchange(name string) Exchange { return Exchange{Name: name, Ownership: Existing} }

// Queue describes a queue.
type Queue struct {
	Name                           string
	Durable, AutoDelete, Exclusive bool
	Args                           amqp.Table
	Ownership                      Ownership
}

// Apply declares the queue.
func (q Queue) Apply(link *socket.Link) error {
	_, err := q.Declare(link)
	return err
}

// Declare declares the queue, and returns its name and counts.
func (q Queue) Declare(link *socket.Link) (state amqp.Queue, err error) {
	err = q.Ownership.establish(link,
		func(ch *amqp.Channel) (err error) {
			state, err = ch.QueueDeclare(q.Name, q.Durable, q.AutoDelete, q.Exclusive, false, q.Args)
			return err
		},
		func(ch *amqp.Channel) (err error) {
			state, err = ch.QueueDeclarePassive(q.Name, false, false, false, false, nil)
			return err
		})
	return state, q.explain(err)
}

// ExistingQueue returns the step that checks for a queue.
func ExistingQueue(name string) Queue { return Queue{Name: name, Ownership: Existing} }

// Binding routes from an exchange to a queue or to another exchange.
type Binding struct {
	Source, Destination, Key string
	ToExchange               bool
	Args                     amqp.Table
}

// Apply adds the binding.
func (b Binding) Apply(link *socket.Link) error {
	return b.explain("bind", link.Call(func(ch *amqp.Channel) error {
		if b.ToExchange {
			return ch.ExchangeBind(b.Destination, b.Key, b.Source, false, b.Args)
		}
		return ch.QueueBind(b.Destination, b.Key, b.Source, false, b.Args)
	}))
}

// ID is the same for two bindings exactly when they route alike.
func (b Binding) ID() string {
	id := fmt.Appendf(nil, "%q %q %q %t ", b.Source, b.Destination, b.Key, b.ToExchange)
	return string(message.AppendCanonical(id, b.Args))
}

// unbinding is the removal of a binding. It succeeds if there is none.
type unbinding Binding

// Apply removes the binding.
func (u unbinding) Apply(link *socket.Link) error {
	err := link.Call(func(ch *amqp.Channel) error {
		if u.ToExchange {
			return ch.ExchangeUnbind(u.Destination, u.Key, u.Source, false, u.Args)
		}
		return ch.QueueUnbind(u.Destination, u.Key, u.Source, u.Args)
	})
	if errs.HasCode(err, amqp.NotFound) {
		return nil
	}
	return Binding(u).explain("unbind", err)
}

// firstOf sums up the failures of independent steps, of which there can be
// thousands with one cause.
func firstOf(failures []error) error {
	switch len(failures) {
	case 0:
		return nil
	case 1, 2:
		return errors.Join(failures...)
	}
	return fmt.Errorf("%w (and %d more failures)", failures[0], len(failures)-1)
}
