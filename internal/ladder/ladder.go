package ladder

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"
	"github.com/samber/lo/parallel"

	"github.com/pubsub/pubsub/internal/errs"
	"github.com/pubsub/pubsub/internal/socket"
	"github.com/pubsub/pubsub/internal/topology"
)

// A message falls straight through a missing rung, and the broker says nothing.
// So a path is checked before each use. While uses follow each other closely, a
// check is trusted four times as long as the one before, up to a limit. Parts are
// also declared again now and then, in case only a binding has gone.
const (
	closely      = 50 * time.Millisecond
	firstTrust   = 10 * time.Millisecond
	mostTrust    = 250 * time.Millisecond
	trustFactor  = 20 // on a slow link, the limit is this many times a check's duration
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

	turn      chan struct{} // held while declaring; guards this group, and each part's declaredAt
	link      *socket.Link
	used      bool
	trust     time.Duration // for checks that are made now
	limit     time.Duration
	busyUntil time.Time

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

// FirstWait returns how long a message stays in FirstQueue at least.
func (p Path) FirstWait() (wait time.Duration) {
	for r := range rungs(p.delay) {
		wait = r.ttl()
	}
	return wait
}

// Length returns how many messages are waiting in FirstQueue. The broker also says 0
// for a queue that has no leader, or is slow to answer.
func (p Path) Length(ctx context.Context) (int, error) {
	var length atomic.Int64 // the call may be abandoned
	err := p.ladder.socket.Do(ctx, func(link *socket.Link) error {
		state, err := topology.ExistingQueue(p.FirstQueue()).Declare(link)
		length.Store(int64(state.Messages))
		return err
	})
	return int(length.Load()), err
}

// Peek is a Length that only the rung's leader can answer. To make sure of a 0 it asks for a
// message, and gives back any that it gets. The broker answers a failure by closing link.
func (p Path) Peek(link *socket.Link) (length int, err error) {
	state, err := topology.ExistingQueue(p.FirstQueue()).Declare(link)
	if err != nil || state.Messages > 0 || p.FirstWait() == 0 { // the target's messages are not ours to take
		return state.Messages, err
	}
	err = link.Call(func(ch *amqp.Channel) error {
		first, found, err := ch.Get(p.FirstQueue(), false)
		if !found {
			return err
		}
		length = 1 + int(first.MessageCount)
		return first.Nack(false, true)
	})
	return length, err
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
func (p Path) Ensure(ctx context.Context) error {
	l := p.ladder
	return l.socket.Do(ctx, func(link *socket.Link) error {
		defer l.takeTurn(link)()
		l.used = true
		start := time.Now()
		if start.Before(l.busyUntil) {
			l.trust = min(max(4*l.trust, firstTrust), max(mostTrust, l.limit))
		} else {
			l.trust = 0
		}
		err := p.mend(link)
		l.limit = min(trustFactor*time.Since(start), 20*mostTrust)
		l.busyUntil = time.Now().Add(l.trust + closely)
		return err
	})
}

func (l *Ladder) takeTurn(link *socket.Link) (release func()) {
	l.turn <- struct{}{}
	if l.stale.Swap(false) || link != l.link {
		l.forget()
		l.link = link
	}
	return func() { <-l.turn }
}

// mend declares the whole path anew if any part of it is missing.
func (p Path) mend(link *socket.Link) error {
	err := p.ensure(link)
	if errs.HasCode(err, amqp.NotFound) {
		p.ladder.forget()
		err = p.ensure(link)
	}
	return err
}

// Foundation returns the step that belongs wherever the target is declared. It
// ties the ladder to the target, since deleting a queue takes its bindings
// along. The first time, it also declares the paths for the given delays. With
// none, it does nothing until the ladder has been used.
func (l *Ladder) Foundation(delays []time.Duration) topology.Step {
	return &foundation{ladder: l, delays: delays}
}

type foundation struct {
	ladder *Ladder
	delays []time.Duration // not yet declared; guarded by the ladder's turn
}

func (f *foundation) Apply(link *socket.Link) error {
	l := f.ladder
	defer l.takeTurn(link)()
	if l.used = l.used || len(f.delays) > 0; !l.used {
		return nil
	}
	if err := topology.Apply(context.Background(), link, l.declareExit()...); err != nil {
		return err
	}
	for ; len(f.delays) > 0; f.delays = f.delays[1:] {
		if err := l.Path(f.delays[0]).mend(link); err != nil {
			return err
		}
	}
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

// duty is what it takes to have one part.
type duty struct {
	*part
	declare func() []topology.Step
	check   topology.Step
}

// duties lists the path's parts from the bottom up, so that each has somewhere to lead.
func (p Path) duties() []duty {
	l := p.ladder
	duties := []duty{{&l.exit, l.declareExit, l.checkExit()}}
	for decade := range topDecade(p.delay) + 1 {
		declare := func() []topology.Step { return l.declareDecade(decade) }
		duties = append(duties, duty{&l.spine[decade], declare, topology.ExistingExchange(l.exchanges[decade+1])})
	}
	for r := range rungs(p.delay) {
		declare := func() []topology.Step { return l.declareRung(r) }
		duties = append(duties, duty{&l.rungs[r.decade][r.digit], declare, topology.ExistingQueue(l.rungName(r))})
	}
	return duties
}

// ensure declares parts in order, and checks the others all at once.
func (p Path) ensure(link *socket.Link) error {
	start := time.Now()
	due := lo.Reject(p.duties(), func(d duty, _ int) bool { return d.trusted(start.Sub(epoch)) })
	known, unknown := lo.FilterReject(due, func(d duty, _ int) bool {
		return !d.declaredAt.IsZero() && start.Sub(d.declaredAt) < redeclareAge
	})
	if err := cmp.Or(parallel.Map(known, func(d duty, _ int) error { return d.check.Apply(link) })...); err != nil {
		return err
	}
	for _, d := range unknown {
		if err := topology.Apply(context.Background(), link, d.declare()...); err != nil {
			return err
		}
		d.declaredAt = start
	}
	for _, d := range due {
		d.trustedUntil.Store(int64(time.Since(epoch) + p.ladder.trust))
	}
	return nil
}
