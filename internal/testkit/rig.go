// Package testkit holds what the project's own broker tests share.
package testkit

import (
	"context"
	"crypto/rand"
	"log/slog"
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/pubsubtest"
)

// Rig is one test's view of a broker. All that it makes is closed when the test
// ends, and its names are the test's own.
type Rig struct {
	T      testing.TB
	URI    string
	Broker *pubsubtest.Broker // nil from New
	// Queue and Exchange are names that no other test uses.
	Queue, Exchange string
	// Logs has what the rig's connections have logged.
	Logs *Logs
}

// New returns a Rig on the shared broker, which may be the user's own.
func New(tb testing.TB) *Rig { return at(tb, pubsubtest.SharedURI(tb)) }

// Shared returns a Rig on the shared node, which it can inspect but must not stop.
func Shared(tb testing.TB) *Rig { return On(tb, pubsubtest.SharedBroker(tb)) }

// On returns a Rig on the given node.
func On(tb testing.TB, broker *pubsubtest.Broker) *Rig {
	r := at(tb, broker.URI())
	r.Broker = broker
	return r
}

func at(tb testing.TB, uri string) *Rig {
	id := strings.ToLower(rand.Text()[:10])
	r := &Rig{T: tb, URI: uri, Queue: "q-" + id, Exchange: "x-" + id, Logs: new(Logs)}
	tb.Cleanup(func() {
		if tb.Failed() {
			tb.Logf("library log:\n%s", r.Logs)
		}
	})
	return r
}

// Ctx returns a context that ends after Patience, or with the test.
func (r *Rig) Ctx() context.Context { return r.Within(Patience) }

// Must fails the test if err is not nil.
func (r *Rig) Must(err error) {
	r.T.Helper()
	if err != nil {
		r.T.Fatal(err)
	}
}

// Options fills in the rig's URI and logger where they are unset.
func (r *Rig) Options(opts pubsub.ConnectionOptions) pubsub.ConnectionOptions {
	if opts.URI == "" {
		opts.URI = r.URI
	}
	if opts.Logger == nil {
		opts.Logger = slog.New(slog.NewTextHandler(r.Logs, nil))
	}
	return opts
}

// Connect returns a connection with default options.
func (r *Rig) Connect() *pubsub.Connection {
	r.T.Helper()
	return r.ConnectWith(pubsub.ConnectionOptions{})
}

// ConnectWith returns a connection that is named after the rig's Queue.
func (r *Rig) ConnectWith(opts pubsub.ConnectionOptions) *pubsub.Connection {
	r.T.Helper()
	conn, err := pubsub.NewConnection(r.Queue, r.Options(opts))
	r.Must(err)
	r.T.Cleanup(func() { _ = conn.Close() })
	return conn
}

// Proxied returns a connection that goes through a new fault proxy.
func (r *Rig) Proxied() (*pubsub.Connection, *pubsubtest.Proxy) {
	r.T.Helper()
	proxy := pubsubtest.NewProxy(r.T, r.URI)
	return r.ConnectWith(pubsub.ConnectionOptions{URI: proxy.URI()}), proxy
}

// Producer returns a producer.
func (r *Rig) Producer(conn *pubsub.Connection, opts pubsub.ProducerOptions) *pubsub.Producer {
	r.T.Helper()
	p, err := pubsub.NewProducer(conn, "producer", opts)
	r.Must(err)
	return p
}

// Consumer returns a consumer, of the rig's Queue unless opts names another or
// is exclusive.
func (r *Rig) Consumer(conn *pubsub.Connection, opts pubsub.ConsumerOptions) *pubsub.Consumer {
	r.T.Helper()
	if opts.Queue.Name == "" && !opts.Queue.Exclusive {
		opts.Queue.Name = r.Queue
	}
	c, err := pubsub.NewConsumer(conn, "consumer", opts)
	r.Must(err)
	return c
}

// Topic returns the rig's Exchange as a topic exchange.
func (r *Rig) Topic() pubsub.Exchange { return pubsub.Exchange{Name: r.Exchange} }

// Key returns a binding to the rig's Exchange.
func (r *Rig) Key(key string) pubsub.Binding {
	return pubsub.Binding{Exchange: r.Exchange, RoutingKey: key}
}

// Bound returns opts with the rig's Topic declared, and bound with the given keys.
func (r *Rig) Bound(opts pubsub.ConsumerOptions, keys ...string) pubsub.ConsumerOptions {
	opts.Exchanges = append(opts.Exchanges, r.Topic())
	for _, key := range keys {
		opts.Bindings = append(opts.Bindings, r.Key(key))
	}
	return opts
}

// Pair returns a producer to the rig's Topic, and a consumer of all of it.
func (r *Rig) Pair(conn *pubsub.Connection, opts pubsub.ConsumerOptions) (*pubsub.Producer, *pubsub.Consumer) {
	r.T.Helper()
	return r.Producer(conn, pubsub.ProducerOptions{Exchange: r.Topic()}), r.Consumer(conn, r.Bound(opts, "#"))
}

// Send publishes one message for each body.
func (r *Rig) Send(p *pubsub.Producer, key string, bodies ...string) {
	r.T.Helper()
	msgs := make([]pubsub.Message, len(bodies))
	for i, body := range bodies {
		msgs[i] = Text(key, body)
	}
	r.Must(p.PublishBatch(r.Ctx(), msgs))
}

// Text returns a message with a key and a body.
func Text(key, body string) pubsub.Message {
	return pubsub.Message{RoutingKey: key, Publishing: amqp.Publishing{Body: []byte(body)}}
}

// Next returns the consumer's next delivery.
func (r *Rig) Next(c *pubsub.Consumer) pubsub.Delivery {
	r.T.Helper()
	return Receive(r.T, c.Consume())
}

// Expect acknowledges the next deliveries, which must have these bodies.
func (r *Rig) Expect(c *pubsub.Consumer, bodies ...string) {
	r.T.Helper()
	for _, want := range bodies {
		d := r.Next(c)
		Equal(r.T, "next body", string(d.Body), want)
		r.Must(d.Ack(false))
	}
}
