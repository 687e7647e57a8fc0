package ladder

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"

	"github.com/pubsub/pubsub/internal/errs"
	"github.com/pubsub/pubsub/internal/socket"
	"github.com/pubsub/pubsub/internal/topology"
)

// A message falls straight through a missing rung, and the broker says nothing.
// So a rung is checked shortly before each use, and declared again now and then
// in case only its binding has gone.
const (
	leastTrust   = 50 * time.Millisecond
	trustFactor  = 40 // a check is trusted this many times as long as it took
	redeclareAge = 30 * time.Second
)

var epoch = time.Now()

// Ladder is the rungs and exchanges in front of one target.
type Ladder struct {
	socket    *socket.Socket
	kind      Kind
	target    string
	prefix    string
	exchanges []string // the exit, then each decade's

	turn  chan struct{} // held while declaring; guards link and each part's declaredAt
	link  *socket.Link
	stale atomic.Bool // something was found missing
	exit  part
	spine [decades]part
	rungs [decades][10]part
}

// part is a piece of the ladder that is declared and checked as one.
type part struct {
	trustedUntil atomic.Int64 // a Duration since epoch
	declaredAt   time.Time
}

func (p *part) trusted(now time.Duration) bool { return now < time.Duration(p.trustedUntil.Load()) }

// New describes a ladder. It declares its parts on s when they are first needed.
func New(s *socket.Socket, kind Kind, target string) *Ladder {
	prefix := Prefix(kind, target)
	suffixes := append([]string{exitSuffix}, decadeSuffixes...)
	return &Ladder{
		socket: s, kind: kind, target: target, prefix: prefix, turn: make(chan struct{}, 1),
		exchanges: lo.Map(suffixes, func(suffix string, _ int) string { return prefix + suffix }),
	}
}

// Path is the way through a ladder for one delay.
type Path struct {
	ladder *Ladder
	delay  time.Duration
}

// Path returns the path that holds a message for at least d.
func (l *Ladder) Path(d time.Duration) Path { return Path{l, Round(d)} }

// Exchange returns the exchange to publish to.
func (p Path) Exchange() string { return p.ladder.exchanges[topDecade(p.delay)+1] }

// FirstQueue returns the rung that takes the message first. A path with no
// delay leads straight to the target.
func (p Path) FirstQueue() string {
	name := p.ladder.target
	for r := range rungs(p.delay) {
		name = p.ladder.rungName(r)
	}
	return name
}

// Length returns how many messages are waiting in FirstQueue.
func (p Path) Length(ctx context.Context) (int, error) {
	var length atomic.Int64 // the call may be abandoned
	err := p.ladder.socket.Do(ctx, func(link *socket.Link) error {
		state, err := topology.ExistingQueue(p.FirstQueue()).Declare(link)
		length.Store(int64(state.Messages))
		return err
	})
	return int(length.Load()), err
}

// Ready reports whether the path was seen whole a moment ago.
func (p Path) Ready() bool {
	l, now := p.ladder, time.Since(epoch)
	for r := range rungs(p.delay) {
		if !l.rungs[r.decade][r.digit].trusted(now) {
			return false
		}
	}
	return l.exit.trusted(now) && !l.stale.Load()
}

// Broken records that a message could not follow the path.
func (p Path) Broken() { p.ladder.stale.Store(true) }

// Ensure declares or checks the path, waiting for a connection if need be.
func (p Path) Ensure(ctx context.Context) error { return p.ladder.socket.Do(ctx, p.Apply) }

// Apply is Ensure on a given link.
func (p Path) Apply(link *socket.Link) error {
	l := p.ladder
	l.turn <- struct{}{}
	defer func() { <-l.turn }()
	if l.stale.Swap(false) || link != l.link {
		l.forget()
		l.link = link
	}
	err := p.ensure(link)
	if errs.HasCode(err, amqp.NotFound) {
		l.forget()
		err = p.ensure(link)
	}
	return err
}

// Foundation returns the step that belongs wherever the target is declared. It
// ties the ladder to the target, since deleting a queue takes its bindings
// along. The first time, it also declares the rungs for the given delays.
func (l *Ladder) Foundation(delays []time.Duration) topology.Step {
	return &foundation{ladder: l, delays: delays}
}

type foundation struct {
	ladder *Ladder
	delays []time.Duration
	laid   atomic.Bool
}

func (f *foundation) Apply(link *socket.Link) error {
	f.ladder.exit.trustedUntil.Store(0)
	paths := []topology.Step{f.ladder.Path(0)}
	if !f.laid.Load() {
		paths = append(paths, lo.Map(f.delays, func(d time.Duration, _ int) topology.Step { return f.ladder.Path(d) })...)
	}
	if err := topology.Apply(context.Background(), link, paths...); err != nil {
		return err
	}
	f.laid.Store(true)
	return nil
}

func (l *Ladder) forget() {
	reset := func(p *part) {
		p.declaredAt = time.Time{}
		p.trustedUntil.Store(0)
	}
	reset(&l.exit)
	for decade := range decades {
		reset(&l.spine[decade])
		for digit := range l.rungs[decade] {
			reset(&l.rungs[decade][digit])
		}
	}
}

// ensure works from the bottom up, so that each part has somewhere to lead.
func (p Path) ensure(link *socket.Link) error {
	l := p.ladder
	if err := l.exit.ensure(link, l.declareExit, l.exitBinding()); err != nil {
		return err
	}
	for decade := range topDecade(p.delay) + 1 {
		declare := func() []topology.Step { return l.declareDecade(decade) }
		if err := l.spine[decade].ensure(link, declare, topology.ExistingExchange(l.exchanges[decade+1])); err != nil {
			return err
		}
	}
	for r := range rungs(p.delay) {
		declare := func() []topology.Step { return l.declareRung(r) }
		if err := l.rungs[r.decade][r.digit].ensure(link, declare, topology.ExistingQueue(l.rungName(r))); err != nil {
			return err
		}
	}
	return nil
}

func (p *part) ensure(link *socket.Link, declare func() []topology.Step, check topology.Step) error {
	start := time.Now()
	if p.trusted(start.Sub(epoch)) {
		return nil
	}
	declaring := p.declaredAt.IsZero() || start.Sub(p.declaredAt) > redeclareAge
	steps := []topology.Step{check}
	if declaring {
		steps = declare()
	}
	if err := topology.Apply(context.Background(), link, steps...); err != nil {
		return err
	}
	trust := leastTrust
	if declaring {
		p.declaredAt = start
	} else {
		trust = max(trust, min(trustFactor*time.Since(start), time.Second))
	}
	p.trustedUntil.Store(int64(time.Since(epoch) + trust))
	return nil
}

func (l *Ladder) rungName(r rung) string { return l.prefix + label(r.ttl()) }

func (l *Ladder) exitBinding() topology.Binding {
	return topology.Binding{Source: l.exchanges[0], Destination: l.target, ToExchange: l.kind == ExchangeDelay}
}

func (l *Ladder) declareExit() []topology.Step {
	exit := topology.Fanout(l.exchanges[0])
	if l.kind != ExchangeDelay {
		return []topology.Step{targetQueue(l.target), exit, l.exitBinding()}
	}
	// A rung keeps a message that has no route, and 32 of those stall it. This
	// queue is a route for all, and keeps none.
	sink := topology.Queue{
		Name: l.prefix + "unrouted", Durable: true, Ownership: topology.Internal,
		Args: amqp.Table{amqp.QueueTypeArg: amqp.QueueTypeClassic, amqp.QueueMaxLenArg: int32(0)},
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
