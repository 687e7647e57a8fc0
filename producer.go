package pubsub

import (
	"cmp"
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/samber/lo"
	"github.com/samber/mo"

	"github.com/pubsub/pubsub/internal/errs"
	"github.com/pubsub/pubsub/internal/pipeline"
	"github.com/pubsub/pubsub/internal/report"
	"github.com/pubsub/pubsub/internal/socket"
	"github.com/pubsub/pubsub/internal/topology"
	"github.com/pubsub/pubsub/internal/wait"
)

// Producer publishes messages, in the order in which it accepts them.
//
// During an outage or an alarm a publish waits, up to its context, and what was
// unconfirmed is resent. Every message gets exactly one result. Nil means that
// the broker has stored the message and routed it to at least one queue.
//
// A message's headers and body are never modified. They must not change until
// its result is known, and are never read after that.
type Producer struct {
	subject
	conn     *Connection
	exchange string
	timeout  time.Duration
	confirms bool
	socket   *socket.Socket
	pipeline *pipeline.Pipeline
	delays   delays
	chain    PublishFunc // nil without middleware
	calls    *wait.Gate  // counts publishes, until their results

	published, failed atomic.Uint64
}

// NewProducer returns a Producer. The name shows in errors, logs and telemetry.
//
// If the broker is reachable, the exchange is declared before NewProducer
// returns, and a refusal is returned. If not, that happens later: see Ready.
func NewProducer(conn *Connection, name string, opts ProducerOptions) (*Producer, error) {
	p := &Producer{subject: subject{"producer", name}, conn: conn, exchange: opts.Exchange.Name, calls: wait.NewGate()}
	opts, exchange, err := opts.withDefaults()
	if err = cmp.Or(lo.Ternary(conn == nil, errNoConnection, nil), checkLabel(name), err); err != nil {
		return nil, p.wrap(err)
	}
	setUp := &producerSetUp{keeper: conn.keeper, exchange: exchange}
	p.socket = conn.sockets.Publisher() // it dials while the exchange is declared
	link := conn.sockets.Reachable()
	if link != nil {
		if err := setUp.declare(context.Background(), link); errs.IsRefusal(err) {
			return nil, p.wrap(err)
		}
	}
	p.timeout = opts.Timeout.MustGet()
	p.delays.socket, p.delays.allowUnroutable = conn.sockets.Main(), opts.AllowUnroutable
	if len(opts.Middleware) > 0 {
		p.chain = chain(p.publishLast, opts.Middleware)
	}
	p.confirms = opts.Confirm.MustGet()
	p.pipeline = pipeline.New(pipeline.Config{
		Socket: p.socket, Confirm: p.confirms, Mandatory: p.confirms && !opts.AllowUnroutable,
		MaxCount: opts.MaxInFlight, MaxBytes: opts.MaxInFlightBytes, Exchange: p.exchange, Setup: setUp.run,
		Health: report.New(conn.log.With("producer", name), "pubsub: not publishing, retrying", "pubsub: publishing"),
	})
	if !join(conn, conn.producers, &conn.sealed, p) {
		p.pipeline.Close(ErrClosed)
		return nil, p.wrap(fmt.Errorf("the connection is %w", ErrClosed))
	}
	if link != nil {
		ctx, cancel := context.WithTimeout(link.Context(), setUpPatience)
		defer cancel()
		_ = p.await(ctx, func() bool { return p.pipeline.Cause() != nil })
	}
	return p, nil
}

// Name returns the name given to NewProducer.
func (p *Producer) Name() string { return p.name }

// Confirms reports whether nil from a publish means that the broker has the
// message: see ProducerOptions.Confirm.
func (p *Producer) Confirms() bool { return p.confirms }

// Ready waits until the producer has a channel that no alarm blocks. If ctx ends
// first, the error also carries the last cause.
func (p *Producer) Ready(ctx context.Context) error {
	return p.wrap(p.await(ctx, func() bool { return false }))
}

// await waits until the producer is ready or closed, or until enough says so.
func (p *Producer) await(ctx context.Context, enough func() bool) error {
	for {
		_, socketChanged := p.socket.Status().Watch()
		_, pipelineChanged := p.pipeline.Status().Watch()
		switch state := p.state(); {
		case state == StateClosed:
			return ErrClosed
		case state == StateReady || enough():
			return nil
		}
		select {
		case <-socketChanged:
		case <-pipelineChanged:
		case <-ctx.Done():
			return errs.WithCause(ctx.Err(), p.pipeline.Cause())
		}
	}
}

func (p *Producer) state() State {
	open := p.pipeline.Status().Load().Open && p.socket.Current() != nil
	return stateOf(p.calls.IsShut(), open, p.socket.Status().Load().Blocked)
}

// ProducerStats is a snapshot of a Producer.
type ProducerStats struct {
	// State is StateConnecting, StateReady, StateBlocked or StateClosed.
	State State
	// Published and Failed count the results so far.
	Published, Failed uint64
	// Resent counts the writes of messages that had been written before.
	Resent uint64
	// InFlight and InFlightBytes are what is accepted and not yet answered.
	InFlight, InFlightBytes int
	// LastActivity is when the broker last answered a message.
	LastActivity time.Time
	// LastError is what is holding publishing up, or nil.
	LastError error
}

// Stats returns a snapshot.
func (p *Producer) Stats() ProducerStats {
	s := p.pipeline.Stats()
	return ProducerStats{
		State: p.state(), Published: p.published.Load(), Failed: p.failed.Load(), Resent: s.Resent,
		InFlight: s.Count, InFlightBytes: s.Bytes, LastActivity: s.LastConfirmed, LastError: p.pipeline.Cause(),
	}
}

// Shutdown refuses new publishes, waits for the results of those under way, and
// closes. If ctx ends first, those fail with ErrClosed, and Shutdown returns an
// error that says how many did.
func (p *Producer) Shutdown(ctx context.Context) error {
	if p.pipeline.Status().Load().Closed {
		_ = p.flush(ctx) // the call that closed it reports that
		return nil
	}
	err := cmp.Or(wait.For(ctx, p.calls.Shut()), ErrClosed) // another call may cut this one short
	abandoned := p.pipeline.Close(ErrClosed)
	flushed := p.flush(ctx)
	leave(p.conn, p.conn.producers, p)
	if abandoned == 0 {
		return p.wrap(flushed)
	}
	return p.wrap(errs.WithCause(fmt.Errorf("closed with %d messages not confirmed: %w", abandoned, err), p.pipeline.Cause()))
}

// flush waits, after the pipeline has closed, for the broker to read what was written
// without confirms.
func (p *Producer) flush(ctx context.Context) error {
	if p.confirms || p.pipeline.Stats().LastConfirmed.IsZero() {
		return nil
	}
	if err := wait.For(ctx, p.pipeline.Done()); err != nil {
		return errs.WithCause(fmt.Errorf("closed before the broker had read every message: %w", err), p.pipeline.Cause())
	}
	return nil
}

// Close is Shutdown with a limit of three seconds.
func (p *Producer) Close() error { return withinGrace(p.Shutdown) }

// restorePatience bounds how long a producer waits for the topology of its
// connection's consumers.
const restorePatience = 5 * time.Second

// producerSetUp runs before each of a producer's channels is opened.
type producerSetUp struct {
	keeper   *topology.Keeper
	exchange mo.Option[topology.Exchange]
	declared atomic.Pointer[socket.Link] // where it last succeeded
}

func (s *producerSetUp) declare(ctx context.Context, link *socket.Link) error {
	_ = s.keeper.AwaitDeclared(ctx, link) // if it matters here, it fails below
	if exchange, named := s.exchange.Get(); named {
		if err := exchange.Apply(link); err != nil {
			return err
		}
	}
	s.declared.Store(link)
	return nil
}

func (s *producerSetUp) run(ctx context.Context, missing bool) error {
	return s.keeper.Socket().Do(ctx, func(link *socket.Link) error {
		var err error
		if missing || s.declared.Load() != link {
			err = s.declare(ctx, link)
		}
		if errs.IsRefusal(err) && s.declared.Load() != nil {
			return nil // each message now gets the broker's answer, and need not wait for it
		}
		if err == nil {
			// If the exchange was missing, its bindings went with it.
			patience, cancel := context.WithTimeout(ctx, restorePatience)
			defer cancel()
			s.keeper.Restore(patience, link, missing)
		}
		return err
	})
}
