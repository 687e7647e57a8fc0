package pubsub

import (
	"context"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/intake"
	"github.com/pubsub/pubsub/internal/socket"
)

// Instrumentation observes a Connection and its producers and consumers. Module
// otelpubsub implements it for OpenTelemetry.
//
// Each Start is followed by exactly one End, which gets the context that Start
// returned: a child of the one it was given. The methods are called concurrently,
// often on the library's own goroutines, and must not block.
type Instrumentation interface {
	// PublishStart is called for each message that reaches a producer, after its
	// middleware. Retries and dead letters are not publishes, but outcomes.
	PublishStart(ctx context.Context, start PublishStart) context.Context
	// PublishEnd is called with the message's result.
	PublishEnd(ctx context.Context, end PublishEnd)
	// ProcessStart is called when a delivery is handed to the application, not
	// when it is prefetched. What it returns becomes the delivery's Context.
	ProcessStart(ctx context.Context, start ProcessStart) context.Context
	// ProcessEnd is called when the delivery is settled or goes stale.
	ProcessEnd(ctx context.Context, end ProcessEnd)
	// ConnectionEvent is called for each Event, in order.
	ConnectionEvent(event Event)
}

// Source says where a message is being published or processed.
type Source struct {
	// Connection is the connection's name.
	Connection string
	// Name is the producer's or the consumer's.
	Name string
	// Addr is the host and port of the node. It is empty during an outage.
	Addr string
}

// PublishStart describes a message that is about to be published.
type PublishStart struct {
	Source
	// Exchange is where it goes.
	Exchange string
	// Message has its defaults, but is not checked yet. Its Headers are a table
	// of its own, and what is added to it is sent.
	Message Message
}

// PublishEnd describes the result of a publish.
type PublishEnd struct {
	Err error
}

// ProcessStart describes a delivery that the application has just got.
type ProcessStart struct {
	Source
	Queue string
	// Delivery is only for reading.
	Delivery *amqp.Delivery
	// Attempts is the number of retries so far.
	Attempts int
}

// ProcessEnd describes how a delivery ended.
type ProcessEnd struct {
	Outcome Outcome
	// Err is the cause of a retry, dead letter or discard.
	Err error
}

// Outcome is what became of a delivery.
type Outcome string

// The outcomes.
const (
	OutcomeAck      Outcome = "ack"
	OutcomeRequeue  Outcome = "requeue"
	OutcomeRetry    Outcome = "retry"
	OutcomePostpone Outcome = "postpone"
	// OutcomeDeadLetter means that it went to the library's dead-letter queue.
	OutcomeDeadLetter Outcome = "dead_letter"
	// OutcomeDiscard means that it was given up with EnableDeadLetter off.
	OutcomeDiscard Outcome = "discard"
	// OutcomeStale means that its channel went first, and it is delivered again.
	OutcomeStale Outcome = "stale"
)

var outcomes = [...]Outcome{
	intake.Acked: OutcomeAck, intake.Requeued: OutcomeRequeue, intake.Retried: OutcomeRetry,
	intake.Postponed: OutcomePostpone, intake.DeadLettered: OutcomeDeadLetter,
	intake.Discarded: OutcomeDiscard, intake.Stale: OutcomeStale,
}

func (c *Connection) source(name string, s *socket.Socket) Source {
	source := Source{Connection: c.name, Name: name}
	if link := s.Current(); link != nil {
		source.Addr = link.Addr()
	}
	return source
}

// observer passes a consumer's deliveries to the Instrumentation.
type observer struct{ *Consumer }

func (o observer) Start(ctx context.Context, d *amqp.Delivery, queue string, attempts int) context.Context {
	return o.conn.instrumentation.ProcessStart(ctx, ProcessStart{
		Source: o.conn.source(o.name, o.socket), Queue: queue, Delivery: d, Attempts: attempts,
	})
}

func (o observer) End(ctx context.Context, outcome intake.Outcome, cause error) {
	o.conn.instrumentation.ProcessEnd(ctx, ProcessEnd{Outcome: outcomes[outcome], Err: cause})
}
