package topology

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/pubsub/pubsub/internal/report"
	"github.com/pubsub/pubsub/internal/socket"
	"github.com/pubsub/pubsub/internal/wait"
)

var errLinkLost = errors.New("the connection was lost")

// The keeper rests this many times as long as it worked, so that a large
// topology or a slow broker gets no more than a small share of its time.
const (
	auditRest = 50
	retryRest = 4
	// longestRest, in intervals, keeps one slow audit from putting the next off for minutes.
	longestRest = 12
)

// Keeper holds all the topology that one connection wants. It restores it on
// every new link and retries what the broker refused. Nothing tells a client
// that an exchange was deleted with its bindings, so it also audits.
type Keeper struct {
	socket   *socket.Socket
	interval time.Duration
	wake     wait.Signal
	ctx      context.Context
	declared *declared

	mu    sync.Mutex // guards plans
	plans map[*plan]struct{}
}

// NewKeeper starts a Keeper that works until ctx ends. The socket must be one
// that never publishes, so that an alarm cannot block it. An interval of zero
// or less turns audits off.
func NewKeeper(ctx context.Context, s *socket.Socket, interval time.Duration, log *slog.Logger) *Keeper {
	k := &Keeper{socket: s, interval: interval, wake: wait.NewSignal(), ctx: ctx, plans: map[*plan]struct{}{}}
	k.declared = newDeclared(k, log)
	go k.run()
	return k
}

// Socket returns the socket on which topology is declared.
func (k *Keeper) Socket() *socket.Socket { return k.socket }

func (k *Keeper) newPlan(log *slog.Logger, apply func(context.Context, *socket.Link) error) *plan {
	p := &plan{
		keeper: k, apply: apply, turn: make(chan struct{}, 1),
		health: report.New(log, "pubsub: topology is incomplete, retrying", "pubsub: topology is complete"),
	}
	p.ctx, p.drop = context.WithCancel(k.ctx)
	return p
}

func (k *Keeper) keep(p *plan) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.plans[p] = struct{}{}
	k.wake.Notify()
}

func (k *Keeper) forget(p *plan) {
	p.drop()
	k.mu.Lock()
	defer k.mu.Unlock()
	delete(k.plans, p)
}

// all returns the plans, the connection's own first: the others may build on it.
func (k *Keeper) all() []*plan {
	k.mu.Lock()
	defer k.mu.Unlock()
	return slices.AppendSeq([]*plan{k.declared.plan}, maps.Keys(k.plans))
}

// Restore waits until every plan has been tried on link, so that a publisher
// does not run ahead of the queues that its own process declares. With again,
// they are applied even if they were before.
func (k *Keeper) Restore(ctx context.Context, link *socket.Link, again bool) {
	for _, p := range k.all() {
		// Each owner reports its own failures.
		if again {
			_ = p.reapply(ctx, link)
		} else {
			_ = p.ensure(ctx, link)
		}
	}
}

func (k *Keeper) run() {
	for {
		link, err := k.socket.Link(k.ctx)
		if err != nil || k.ctx.Err() != nil {
			return
		}
		ctx, cancel := wait.Either(k.ctx, link.Context())
		k.tend(ctx, link)
		cancel()
	}
}

func (k *Keeper) tend(ctx context.Context, link *socket.Link) {
	retry := wait.Growing(50*time.Millisecond, 2*time.Second)
	auditTimer := time.NewTimer(k.interval)
	defer auditTimer.Stop()
	if k.interval <= 0 {
		auditTimer.Stop()
	}
	for audit := false; ctx.Err() == nil; {
		start := time.Now()
		failing := k.round(ctx, link, audit)
		took := time.Since(start)
		if audit {
			auditTimer.Reset(max(k.interval, min(auditRest*took, longestRest*k.interval), retryRest*took))
		}
		if failing {
			_ = wait.Sleep(ctx, max(retry.NextBackOff(), retryRest*took))
			k.wake.Notify()
		} else {
			retry.Reset()
		}
		select {
		case <-auditTimer.C:
			audit = true
		case <-k.wake:
			audit = false
		case <-ctx.Done():
		}
	}
}

// round applies the plans that need it, and reports whether any still fails.
func (k *Keeper) round(ctx context.Context, link *socket.Link, audit bool) (failing bool) {
	for _, p := range k.all() {
		apply := p.ensure
		if last := p.last.Load(); last != nil && last.link == link && (last.err != nil || audit && p.audit) {
			apply = p.reapply
		}
		err := apply(ctx, link)
		if p.ctx.Err() != nil {
			continue
		}
		failing = failing || err != nil
		if link.Alive() {
			p.health.Set(err)
		}
	}
	return failing
}
