package ladder

import (
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/errs"
	"github.com/pubsub/pubsub/internal/socket"
	"github.com/pubsub/pubsub/internal/topology"
)

// This file is what a ladder is on the broker. Waiting messages depend on these
// names and arguments, so they can never change.

func (l *Ladder) rungName(r rung) string { return l.prefix + label(r.ttl()) }

func (l *Ladder) exitBinding() topology.Binding {
	return topology.Binding{Source: l.exchanges[0], Destination: l.target, ToExchange: l.kind == ExchangeDelay}
}

// checkExit binds the target again, in case it was deleted and declared anew. A
// consumer does that for its own queue, through Foundation.
func (l *Ladder) checkExit() topology.Step {
	if l.kind == Retry {
		return topology.ExistingExchange(l.exchanges[0])
	}
	return l.exitBinding()
}

func (l *Ladder) declareExit() []topology.Step {
	exit := topology.Fanout(l.exchanges[0])
	if l.kind != ExchangeDelay {
		return []topology.Step{targetQueue(l.target), exit, l.exitBinding()}
	}
	// A rung keeps a message that has no route, and 32 of those stall it. This
	// queue is a route for all, and keeps none. It is replicated, because a rung
	// waits for every route to confirm.
	sink := topology.Queue{
		Name: l.prefix + "unrouted", Durable: true, Ownership: topology.Internal,
		Args: amqp.Table{amqp.QueueTypeArg: amqp.QueueTypeQuorum, amqp.QueueMaxLenArg: int32(0)},
	}
	return []topology.Step{
		topology.ExistingExchange(l.target),
		exit, l.exitBinding(), sink, topology.Binding{Source: exit.Name, Destination: sink.Name},
	}
}

// targetQueue checks for the queue before anything is declared on its behalf.
type targetQueue string

func (q targetQueue) Apply(link *socket.Link) error {
	err := topology.ExistingQueue(string(q)).Apply(link)
	if errs.HasCode(err, amqp.NotFound) {
		what := fmt.Sprintf("a delay needs queue %q to exist", string(q))
		return fmt.Errorf("%w: %w", errs.ErrUnroutable, &errs.Refusal{What: what, Cure: "declare it first", Err: errs.ChannelException(err)})
	}
	return err
}

func (l *Ladder) declareDecade(decade int) []topology.Step {
	exchange := topology.Exchange{Name: l.exchanges[decade+1], Kind: amqp.ExchangeHeaders, Durable: true, Ownership: topology.Internal}
	return []topology.Step{exchange.OrElse(l.exchanges[decade])}
}

func (l *Ladder) declareRung(r rung) []topology.Step {
	queue := topology.WaitingQueue(l.rungName(r), r.ttl(), l.exchanges[r.decade], "")
	return []topology.Step{queue, topology.Binding{
		Source: l.exchanges[r.decade+1], Destination: queue.Name,
		Args: amqp.Table{"x-match": "all", digitHeaders[r.decade]: int32(r.digit)},
	}}
}
