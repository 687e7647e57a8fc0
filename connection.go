package pubsub

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/samber/lo"

	"github.com/pubsub/pubsub/internal/errs"
	"github.com/pubsub/pubsub/internal/socket"
	"github.com/pubsub/pubsub/internal/topology"
	"github.com/pubsub/pubsub/internal/wait"
)

// Connection is a named, self-healing connection to a broker, shared by any
// number of producers and consumers.
//
// It keeps consuming and publishing on separate sockets, opened as needed. During
// a memory or disk alarm the broker stops reading a socket that has published,
// and consumers must still be able to drain the backlog.
type Connection struct {
	subject
	log             *slog.Logger
	instrumentation Instrumentation
	sockets         *socket.Group
	keeper          *topology.Keeper // works on the consuming socket
	stopKeeper      context.CancelFunc
	events          broadcaster

	mu        sync.Mutex // guards the rest
	closing   bool
	consumers map[*Consumer]struct{}
	producers map[*Producer]struct{}
	// sealed follows closing once the consumers have finished: until then, a
	// handler may still make a producer.
	sealed bool
}

// NewConnection connects to a broker. The name shows in logs, events, telemetry
// and the broker's list of connections.
//
// It fails if no node accepts the connection, unless LazyConnection is set. From
// then on the connection redials by itself.
func NewConnection(name string, opts ConnectionOptions) (*Connection, error) {
	c := &Connection{
		subject:   subject{"connection", name},
		consumers: map[*Consumer]struct{}{},
		producers: map[*Producer]struct{}{},
	}
	opts, err := opts.withDefaults()
	if err = errors.Join(checkLabel(name), err); err != nil {
		return nil, c.wrap(err)
	}
	c.log, c.instrumentation = opts.Logger.With("connection", name), opts.Instrumentation
	c.events.start(name, opts.Instrumentation)
	c.sockets = socket.NewGroup(socket.GroupConfig{
		Name: name, Dialer: opts.dialer(), BackOff: opts.Reconnect, Patience: opts.StallTimeout.MustGet(), Log: c.log,
		Publishers: opts.PublishSockets, FailFast: !opts.LazyConnection, Changed: c.events.update,
	})
	if !opts.LazyConnection {
		if err := c.sockets.AwaitFirstDial(); err != nil {
			<-c.sockets.Close()
			return nil, c.wrap(err)
		}
	}
	ctx, stop := context.WithCancel(context.Background())
	c.keeper, c.stopKeeper = topology.NewKeeper(ctx, c.sockets.Main(), opts.AuditInterval.MustGet(), c.log), stop
	context.AfterFunc(c.sockets.GivenUp(), func() { _ = c.Close() })
	return c, nil
}

// Name returns the name given to NewConnection.
func (c *Connection) Name() string { return c.name }

// Ready waits until every socket is connected and what was passed to Declare is
// in place. If ctx ends first, the error also carries the last cause.
func (c *Connection) Ready(ctx context.Context) error {
	for pause := wait.Recovery(); ; {
		summary, err := c.sockets.Summary().Until(ctx, func(s socket.Summary) bool { return s.Connected || s.Closed })
		if err != nil || summary.Closed {
			return c.wrap(errs.WithCause(lo.CoalesceOrEmpty(err, ErrClosed), summary.Err))
		}
		link, err := c.sockets.Main().Link(ctx)
		if err == nil {
			err = c.keeper.AwaitDeclared(ctx, link)
		}
		if err == nil {
			return nil
		}
		if ended := wait.Sleep(ctx, pause.NextBackOff()); ended != nil {
			return c.wrap(errs.WithCause(ended, err))
		}
	}
}

// ConnectionStats is a snapshot of a Connection.
type ConnectionStats struct {
	// State is StateConnecting, StateReady, StateBlocked or StateClosed.
	State State
	// Addr is the host and port of the node, or of the last one.
	Addr string
	// Sockets is how many sockets are connected.
	Sockets int
	// Producers and Consumers count those that are open.
	Producers, Consumers int
	// Reconnects is how often the connection has come back after a loss.
	Reconnects uint64
	// BlockedFor is the total time for which alarms have blocked publishing.
	BlockedFor time.Duration
	// LastChange is when State last changed.
	LastChange time.Time
	// LastError is why the connection is down, or nil.
	LastError error
}

// Stats returns a snapshot.
func (c *Connection) Stats() ConnectionStats {
	s := c.sockets.Summary().Load()
	c.mu.Lock()
	defer c.mu.Unlock()
	return ConnectionStats{
		State: stateOf(s.Closed, s.Connected, s.Blocked), Addr: s.Addr, Sockets: s.Links,
		Producers: len(c.producers), Consumers: len(c.consumers),
		Reconnects: s.Reconnects, BlockedFor: s.BlockedFor(), LastChange: s.Since, LastError: s.Err,
	}
}

// Shutdown shuts down the consumers, then the producers, so that a handler can
// still publish while it finishes, and then disconnects. If ctx ends first, it
// closes everything at once and returns the context's error.
func (c *Connection) Shutdown(ctx context.Context) error {
	return c.close(ctx, (*Consumer).Shutdown)
}

// Close closes the consumers, then the producers, and disconnects. It does not
// wait for the application. It takes at most about four seconds, and returns an
// error if accepted messages were still unconfirmed by then.
func (c *Connection) Close() error {
	err := withinGrace(func(grace context.Context) error { return c.close(grace, (*Consumer).closeWithin) })
	<-c.sockets.Close()
	return err
}

func (c *Connection) close(ctx context.Context, closeConsumer func(*Consumer, context.Context) error) error {
	c.mu.Lock()
	c.closing = true
	consumers := lo.Keys(c.consumers)
	c.mu.Unlock()
	consumersErr := together(consumers, func(consumer *Consumer) error { return closeConsumer(consumer, ctx) })

	c.mu.Lock()
	c.sealed = true
	producers := lo.Keys(c.producers)
	c.mu.Unlock()
	producersErr := together(producers, func(producer *Producer) error { return producer.Shutdown(ctx) })

	c.stopKeeper()
	disconnected := make(chan struct{})
	go func() {
		defer close(disconnected)
		for _, consumer := range consumers {
			<-consumer.intake.Stop() // one that was cut short is sending its last settlements
		}
		<-c.sockets.Close()
	}()
	_ = wait.For(ctx, disconnected) // nothing can be lost any more
	return errors.Join(consumersErr, producersErr)
}

// join registers a consumer or producer, unless the connection is closing.
func join[T comparable](c *Connection, members map[T]struct{}, refused *bool, member T) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !*refused {
		members[member] = struct{}{}
	}
	return !*refused
}

func leave[T comparable](c *Connection, members map[T]struct{}, member T) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(members, member)
}
