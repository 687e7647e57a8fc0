package pubsub

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/samber/lo"

	"github.com/pubsub/pubsub/internal/errs"
	"github.com/pubsub/pubsub/internal/intake"
	"github.com/pubsub/pubsub/internal/report"
	"github.com/pubsub/pubsub/internal/socket"
	"github.com/pubsub/pubsub/internal/topology"
	"github.com/pubsub/pubsub/internal/wait"
)

// Consumer receives the messages of one queue. After a lost connection, a closed
// channel or a deleted queue, it declares what is missing and goes on.
type Consumer struct {
	subject
	conn          *Connection
	log           *slog.Logger
	socket        *socket.Socket
	subscription  *topology.Subscription
	intake        *intake.Intake
	copies        *report.Condition // whether retries and dead letters are being stored
	deliveries    outlet
	ownPrefetch   atomic.Bool // the user has chosen the prefetch
	fixedPrefetch bool
}

// NewConsumer returns a Consumer. The name shows in errors, logs, telemetry and
// the broker's list of consumers.
//
// If the broker is reachable, the queue is declared, bound and subscribed to
// before NewConsumer returns, and a refusal is returned. If not, that happens
// later: see Ready. What was declared before a refusal stays on the broker.
func NewConsumer(conn *Connection, name string, opts ConsumerOptions) (*Consumer, error) {
	c := &Consumer{subject: subject{"consumer", name}, conn: conn, deliveries: make(outlet)}
	if conn == nil {
		return nil, c.wrap(errNoConnection)
	}
	plan, err := opts.resolve(conn.sockets.Main())
	if err = cmp.Or(checkLabel(name), err); err != nil {
		return nil, c.wrap(err)
	}
	c.log = conn.log.With("consumer", name)
	link := conn.sockets.Reachable()
	if c.subscription, err = conn.keeper.Subscribe(plan.layout, link, c.log); err != nil {
		return nil, c.wrap(err)
	}
	c.start(opts, plan)
	if !join(conn, conn.consumers, &conn.closing, c) {
		c.intake.GiveUp()
		return nil, c.wrap(fmt.Errorf("the connection is %w", ErrClosed))
	}
	if link != nil {
		ctx, cancel := context.WithTimeout(link.Context(), setUpPatience)
		defer cancel()
		state, _ := c.intake.State().Until(ctx, func(s intake.State) bool { return s.Live() || s.Err != nil || s.Stopping })
		if errs.IsRefusal(state.Err) {
			_ = c.Close()
			return nil, c.wrap(state.Err)
		}
	}
	return c, nil
}

func (c *Consumer) start(opts ConsumerOptions, plan consumerPlan) {
	sockets, transactional := c.conn.sockets, opts.RetryConsistency == ConsistentRetry
	if c.socket = sockets.Main(); transactional {
		c.socket = sockets.Apart("transactions of " + c.name) // it publishes, so an alarm can block it
	}
	c.fixedPrefetch = opts.ExclusiveConsumer && opts.Queue.AutoDelete
	c.ownPrefetch.Store(opts.Prefetch.IsPresent() || c.fixedPrefetch)
	c.copies = report.New(c.log, "pubsub: cannot store a retry or dead letter, holding the original", "pubsub: storing retries and dead letters")
	config := intake.Config{
		Socket: c.socket, Prepare: c.subscription.Prepare,
		Tag: c.name, Args: plan.consumeArgs, Prefetch: opts.Prefetch.OrElse(defaultPrefetch),
		Exclusive: opts.ExclusiveConsumer, AutoAck: opts.AutoAck, AutoDelete: opts.Queue.AutoDelete,
		SingleActive: opts.Queue.SingleActiveConsumer, Transactional: transactional,
		Store:    &intake.Store{Ladder: plan.ladder, DeadLetters: plan.deadLetters, Socket: sockets.Publisher, Health: c.copies},
		Strategy: adaptStrategy(opts.RetryStrategy), Outlet: c.deliveries, Log: c.log,
		Closed: func() {
			c.subscription.Close()
			if transactional {
				sockets.Release(c.socket)
			}
			leave(c.conn, c.conn.consumers, c)
		},
	}
	if c.conn.instrumentation != nil {
		config.Observer = observer{c}
	}
	c.intake = intake.Start(config)
}

// Name returns the name given to NewConsumer.
func (c *Consumer) Name() string { return c.name }

// Queue returns the queue's name. A server-named queue has none until it is
// declared, and a new one after each reconnect.
func (c *Consumer) Queue() string { return c.subscription.Queue() }

// Consume returns the channel of deliveries. It is the same on every call, goes
// on across reconnects, and is closed only when the consumer closes. Any number of
// goroutines can receive from it. It yields nothing while Handle is running.
//
// Each delivery must be settled: see Delivery.
func (c *Consumer) Consume() <-chan Delivery {
	c.intake.Range()
	return c.deliveries
}

// Pause stops deliveries until Resume, also across reconnects. Once it returns
// nil, nothing new is handed out, and what was prefetched is back in the queue for
// other consumers. Deliveries already handed out can still be settled. Pause waits
// up to 250 ms for that, because only then does a quorum queue surely keep its order.
//
// An AutoDelete queue stays subscribed to, or it would be deleted, and so what is
// prefetched from it waits for Resume.
//
// If ctx ends before the broker has answered, the change still takes effect. The
// same goes for Resume and SetPrefetch.
func (c *Consumer) Pause(ctx context.Context) error {
	return c.wrap(inField("pause", c.intake.Change(ctx, func(s *intake.State) { s.Paused = true })))
}

// Resume undoes Pause.
func (c *Consumer) Resume(ctx context.Context) error {
	return c.wrap(inField("resume", c.intake.Change(ctx, func(s *intake.State) { s.Paused = false })))
}

// SetPrefetch changes ConsumerOptions.Prefetch, also across reconnects. Nothing
// is handed out twice, and deliveries from before do not count towards the new limit.
// A single active consumer gives up its turn, with what it had prefetched.
func (c *Consumer) SetPrefetch(ctx context.Context, n int) error {
	if err := checkPrefetch(n); err != nil {
		return c.wrap(err)
	}
	if c.fixedPrefetch {
		return c.wrap(errors.New("a new prefetch needs a new subscription, which an ExclusiveConsumer of an AutoDelete queue cannot have"))
	}
	return c.wrap(inField("set prefetch", c.intake.Change(ctx, func(s *intake.State) {
		s.Prefetch = n
		c.ownPrefetch.Store(true)
	})))
}

// Ready waits until the consumer is subscribed, or paused, and its whole topology
// has been in place. If ctx ends first, the error also carries the last cause.
func (c *Consumer) Ready(ctx context.Context) error {
	state, err := c.intake.State().Until(ctx, func(s intake.State) bool { return s.Stopping || s.Live() })
	if err == nil && !state.Stopping {
		both, cancel := wait.Either(ctx, c.intake.Open())
		defer cancel()
		if c.subscription.Await(both) == nil {
			return nil
		}
		err = ctx.Err()
	}
	if err == nil {
		return c.wrap(ErrClosed)
	}
	return c.wrap(errs.WithCause(err, c.Stats().LastError))
}

// ConsumerStats is a snapshot of a Consumer.
type ConsumerStats struct {
	// State is StateConnecting, StateReady, StatePaused, StateClosed, or with
	// ConsistentRetry also StateBlocked.
	State    State
	Queue    string
	Prefetch int
	// Delivered counts the deliveries handed out.
	Delivered uint64
	// These count what became of them: see Outcome.
	Acked, Requeued, Retried, Postponed, DeadLettered, Discarded, Stale uint64
	// InFlight is how many are handed out and not yet settled.
	InFlight int
	// LastActivity is when a delivery was last handed out.
	LastActivity time.Time
	// LastError is what is wrong now, or nil: the connection is down, a binding is
	// refused, or a retry or dead letter cannot be stored.
	LastError error
}

// Stats returns a snapshot.
func (c *Consumer) Stats() ConsumerStats {
	state, status, counters := c.intake.State().Load(), c.socket.Status().Load(), &c.intake.Counters
	count := func(outcome intake.Outcome) uint64 { return counters.Outcomes[outcome].Load() }
	s := ConsumerStats{
		State: stateOf(state.Stopping, state.Live(), status.Blocked), Queue: c.Queue(), Prefetch: state.Prefetch,
		Acked: count(intake.Acked), Requeued: count(intake.Requeued), Retried: count(intake.Retried),
		Postponed: count(intake.Postponed), DeadLettered: count(intake.DeadLettered),
		Discarded: count(intake.Discarded), Stale: count(intake.Stale),
		Delivered: counters.Delivered.Load(), // read last, so that it is never behind
		LastError: lo.CoalesceOrEmpty(status.Cause(), state.Err, c.subscription.Err(), c.copies.Err()),
	}
	s.InFlight = max(0, int(s.Delivered-s.Acked-s.Requeued-s.Retried-s.Postponed-s.DeadLettered-s.Discarded-s.Stale))
	if state.Paused && !state.Stopping {
		s.State = StatePaused
	}
	if at := counters.LastDelivery.Load(); at != 0 {
		s.LastActivity = time.Unix(0, at)
	}
	return s
}

// Shutdown stops handing out deliveries and closes the channel of Consume. It
// waits until those handed out are settled, running handlers have returned, and
// the broker has every settlement. What was only prefetched is requeued.
//
// If ctx ends first, it returns the context's error. Unsettled deliveries then go
// stale and their contexts end; they are requeued without spending an attempt.
func (c *Consumer) Shutdown(ctx context.Context) error {
	err := wait.For(ctx, c.intake.Stop())
	if err != nil {
		if held := c.Stats().InFlight; held > 0 {
			err = fmt.Errorf("deliveries that were never settled go back to the queue (%d): %w", held, err)
		}
		c.intake.GiveUp()
	}
	return c.wrap(inField("shutdown", err))
}

// Close makes unsettled deliveries stale at once, ends their contexts, and does
// not wait for handlers. It waits a few seconds at most for the broker to have
// what was settled before. The rest is requeued, so the error is always nil.
func (c *Consumer) Close() error { return withinGrace(c.closeWithin) }

func (c *Consumer) closeWithin(grace context.Context) error {
	c.intake.Revoke()
	if c.Shutdown(grace) != nil {
		<-c.intake.Stop() // soon, now that it has given up
	}
	return nil
}

// outlet is the channel of Consume. It has no buffer, so that the consumer knows
// which deliveries the application has seen.
type outlet chan Delivery

func (o outlet) Send(m *intake.Message, interrupt <-chan struct{}) bool {
	select {
	case o <- Delivery{m.Delivery}: // much cheaper than the select below
		return true
	default:
	}
	select {
	case o <- Delivery{m.Delivery}:
		return true
	case <-interrupt:
		return false
	}
}

func (o outlet) Close() { close(o) }
