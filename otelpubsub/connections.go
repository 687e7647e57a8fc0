package otelpubsub

import (
	"maps"
	"sync"
	"time"

	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"

	"github.com/pubsub/pubsub"
)

// maxConnections is how many connections it takes for the closed ones to be forgotten.
const maxConnections = 1000

// ConnectionEvent updates the connection's metrics.
func (in *Instrumentation) ConnectionEvent(event pubsub.Event) { in.connections.update(event) }

// connections follows each connection's events. A closed one keeps its totals, so
// that they are still collected, and go on if its name is used again.
type connections struct {
	mu     sync.Mutex // guards byName
	byName map[string]connection
}

type connection struct {
	last       pubsub.EventKind
	since      time.Time // of last
	lost       bool      // it has been up, and is not now
	gaveUp     bool
	reconnects int64
	blocked    time.Duration // up to since
}

func (c connection) isUp() bool {
	return c.last == pubsub.EventConnected || c.last == pubsub.EventBlocked || c.last == pubsub.EventUnblocked
}

func (c connection) blockedFor(now time.Time) time.Duration {
	if c.last == pubsub.EventBlocked {
		return c.blocked + now.Sub(c.since)
	}
	return c.blocked
}

func (cs *connections) update(event pubsub.Event) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	c, known := cs.byName[event.Connection]
	if !known && len(cs.byName) >= maxConnections {
		maps.DeleteFunc(cs.byName, func(_ string, c connection) bool { return c.last == pubsub.EventClosed })
	}
	if event.Kind == pubsub.EventConnected && c.lost {
		c.reconnects++
	}
	c.lost = event.Kind == pubsub.EventDisconnected && (c.lost || c.isUp())
	c.gaveUp = event.Kind == pubsub.EventClosed && event.Err != nil
	// A collection may have seen a later time than the event's, and a total must not fall.
	now := time.Now()
	c.blocked, c.last, c.since = c.blockedFor(now), event.Kind, now
	cs.byName[event.Connection] = c
}

func (cs *connections) observe(o metric.Observer, m *metrics) {
	cs.mu.Lock()
	now, byName := time.Now(), maps.Clone(cs.byName)
	cs.mu.Unlock()
	for name, c := range byName {
		with := metric.WithAttributes(semconv.MessagingSystemNameRabbitMQ, connectionKey.String(text(name)))
		o.ObserveInt64(m.reconnects, c.reconnects, with)
		o.ObserveFloat64(m.blockedTime, c.blockedFor(now).Seconds(), with)
		// One that was closed on purpose must not look like an outage.
		if c.last != pubsub.EventClosed || c.gaveUp {
			o.ObserveInt64(m.up, oneIf(c.isUp()), with)
			o.ObserveInt64(m.blocked, oneIf(c.last == pubsub.EventBlocked), with)
		}
	}
}

func oneIf(condition bool) int64 {
	if condition {
		return 1
	}
	return 0
}
