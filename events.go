package pubsub

import (
	"context"
	"sync"
	"time"

	"github.com/pubsub/pubsub/internal/socket"
)

// EventKind says what happened to a Connection.
type EventKind string

// The kinds of Event.
const (
	// EventConnected means that every socket is connected.
	EventConnected EventKind = "connected"
	// EventDisconnected means that a socket is down and being redialled, or that
	// a lazy connection is not up yet.
	EventDisconnected EventKind = "disconnected"
	// EventBlocked means that a broker alarm is holding up publishing.
	EventBlocked EventKind = "blocked"
	// EventUnblocked means that publishing is no longer held up.
	EventUnblocked EventKind = "unblocked"
	// EventClosed is the last event.
	EventClosed EventKind = "closed"
)

// Event is a change in the state of a Connection.
type Event struct {
	Kind EventKind
	// Connection is the connection's name.
	Connection string
	// Addr is the host and port of the node, or of the last one.
	Addr string
	// Err is why the connection is down, or closed if it gave up.
	Err error
	// Reason is the broker's text for an alarm.
	Reason string
	Time   time.Time
}

// eventBuffer is how many events a slow reader can fall behind without a gap.
const eventBuffer = 32

// Events returns a channel that starts with the current state and then yields
// each change. It is closed when ctx ends, or after EventClosed.
//
// A slow reader never holds up the library. It misses the oldest events, and
// always learns the latest state.
func (c *Connection) Events(ctx context.Context) <-chan Event { return c.events.subscribe(ctx) }

// broadcaster turns the sockets' state into events.
type broadcaster struct {
	name            string
	instrumentation Instrumentation

	mu      sync.Mutex // guards the rest
	state   socket.Summary
	readers map[chan Event]func() bool // each with the function that detaches it from its context
}

func (b *broadcaster) start(name string, instrumentation Instrumentation) {
	b.name, b.instrumentation, b.readers = name, instrumentation, map[chan Event]func() bool{}
}

func (b *broadcaster) event(kind EventKind) Event {
	return Event{Kind: kind, Connection: b.name, Addr: b.state.Addr, Err: b.state.Err, Reason: b.state.Reason, Time: time.Now()}
}

func (b *broadcaster) subscribe(ctx context.Context) <-chan Event {
	events := make(chan Event, eventBuffer)
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case b.state.Closed:
		events <- b.event(EventClosed)
		close(events)
		return events
	case !b.state.Connected:
		events <- b.event(EventDisconnected)
	case b.state.Blocked:
		events <- b.event(EventBlocked)
	default:
		events <- b.event(EventConnected)
	}
	b.readers[events] = context.AfterFunc(ctx, func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.drop(events)
	})
	return events
}

func (b *broadcaster) drop(events chan Event) {
	if detach, subscribed := b.readers[events]; subscribed {
		detach()
		delete(b.readers, events)
		close(events)
	}
}

// changes returns the events between two states. The last one is the new state.
func changes(last, next socket.Summary) []EventKind {
	switch {
	case next.Closed:
		return []EventKind{EventClosed}
	case !next.Connected && (last.Connected || last.Err == nil && next.Err != nil):
		return []EventKind{EventDisconnected}
	case !next.Connected:
		return nil
	case !last.Connected && next.Blocked:
		return []EventKind{EventConnected, EventBlocked}
	case !last.Connected:
		return []EventKind{EventConnected}
	case next.Blocked == last.Blocked:
		return nil
	case next.Blocked:
		return []EventKind{EventBlocked}
	}
	return []EventKind{EventUnblocked}
}

func (b *broadcaster) update(next socket.Summary) {
	b.mu.Lock()
	kinds := changes(b.state, next)
	b.state = next
	events := make([]Event, len(kinds))
	for i, kind := range kinds {
		events[i] = b.event(kind)
		for reader := range b.readers {
			offer(reader, events[i])
			if kind == EventClosed {
				b.drop(reader)
			}
		}
	}
	b.mu.Unlock()
	if b.instrumentation != nil {
		for _, event := range events {
			b.instrumentation.ConnectionEvent(event)
		}
	}
}

// offer makes room by dropping the oldest event. It has the only sender.
func offer(reader chan Event, event Event) {
	if len(reader) == cap(reader) {
		select {
		case <-reader:
		default:
		}
	}
	reader <- event
}
