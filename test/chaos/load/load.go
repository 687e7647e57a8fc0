// Package load is the traffic of a chaos run: producers and consumers that use the library in every way, and write
// what they see into a ledger. The two sides share only the topology.
package load

import (
	"context"
	"log/slog"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/mo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/test/chaos/ledger"
)

// The delays of retries and publishes. The long one passes through two waiting queues.
const (
	shortDelay = 100 * time.Millisecond
	longDelay  = 2*time.Second + shortDelay
)

// The connection options that are not the defaults, so that faults of seconds end a connection.
const (
	Heartbeat    = 2 * time.Second
	stallTimeout = 5 * time.Second
)

// Lane is one queue, and how it is consumed.
type Lane struct {
	Name        string
	Type        pubsub.QueueType
	Consistency pubsub.RetryConsistency
	Defer       time.Duration
}

// QuorumLanes are both retry modes and Defer, on quorum queues.
func QuorumLanes() []Lane {
	return []Lane{
		{Name: "quorum", Type: pubsub.QueueTypeQuorum},
		{Name: "quorumTx", Type: pubsub.QueueTypeQuorum, Consistency: pubsub.ConsistentRetry},
		{Name: "deferred", Type: pubsub.QueueTypeQuorum, Defer: time.Second},
	}
}

// AllLanes adds both retry modes on classic queues.
func AllLanes() []Lane {
	return append(QuorumLanes(),
		Lane{Name: "classic", Type: pubsub.QueueTypeClassic},
		Lane{Name: "classicTx", Type: pubsub.QueueTypeClassic, Consistency: pubsub.ConsistentRetry})
}

// Config is what both sides need to know.
type Config struct {
	// URIs are the nodes, in the order in which they are tried.
	URIs []string
	// Dir is the ledger's folder.
	Dir   string
	Seed  uint64
	Lanes []Lane
}

var exchange = pubsub.Exchange{Name: "chaos"}

func (l Lane) key() string { return l.Name + ".event" }

// binding returns one of two bindings that each match the lane's key.
func (l Lane) binding(turn int) []pubsub.Binding {
	return []pubsub.Binding{{Exchange: exchange.Name, RoutingKey: l.Name + []string{".*", ".#"}[turn%2]}}
}

func (c Config) connect(name string, log *slog.Logger) (*pubsub.Connection, error) {
	return pubsub.NewConnection(name, pubsub.ConnectionOptions{
		URI: c.URIs[0], FailoverURIs: c.URIs[1:], Config: amqp.Config{Heartbeat: Heartbeat},
		StallTimeout: mo.Some(stallTimeout), LazyConnection: true, Logger: log,
	})
}

// timed makes a call with a deadline, and records how that was kept.
func timed(w *ledger.Writer, name string, limit time.Duration, call func(context.Context) error) error {
	deadline := time.Now().Add(limit)
	ctx, cancel := context.WithDeadline(context.Background(), deadline)
	defer cancel()
	err := call(ctx)
	w.Add(ledger.Record{Kind: ledger.Call, ID: name, At: time.Now(), Wait: time.Since(deadline)})
	return err
}
