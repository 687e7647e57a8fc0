package socket

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/pubsub/pubsub/internal/wait"
)

// firstDialPatience is how long Reachable waits for a first dial. A broker that
// is up answers well within it.
const firstDialPatience = 500 * time.Millisecond

// Summary is the state of all of a Group's sockets together.
type Summary struct {
	Connected  bool  // none is down; one that is dialling for the first time does not count
	Err        error // why one is down, or why the group gave up
	Blocked    bool
	Reason     string
	Closed     bool
	Addr       string
	Links      int
	Reconnects uint64
	Since      time.Time // of the last change to Connected, Blocked or Closed

	everConnected bool
	blockedBefore time.Duration // up to Since
}

// BlockedFor returns the total time for which a socket has been blocked.
func (s Summary) BlockedFor() time.Duration {
	if s.Blocked {
		return s.blockedBefore + time.Since(s.Since)
	}
	return s.blockedBefore
}

// GroupConfig sets up a Group.
type GroupConfig struct {
	Name       string
	Dialer     *Dialer
	BackOff    func() backoff.BackOff
	Patience   time.Duration // with a broker that does not answer; 0 is endless
	Log        *slog.Logger
	Publishers int
	FailFast   bool          // give up if the very first dial fails
	Changed    func(Summary) // called for one change at a time, in order
}

// Group is the sockets of one connection: a main one that never publishes, a
// pool for publishing, and any that must be apart.
type Group struct {
	config  GroupConfig
	main    *Socket
	summary wait.Value[Summary]
	givenUp context.Context
	giveUp  context.CancelCauseFunc
	closed  chan struct{}

	announcing sync.Mutex // keeps the calls of Changed in order

	mu         sync.Mutex // guards the rest
	sockets    []*Socket
	publishers []*Socket
	turn       int
	closing    bool
}

// NewGroup starts dialling the main socket.
func NewGroup(config GroupConfig) *Group {
	g := &Group{config: config, closed: make(chan struct{})}
	g.givenUp, g.giveUp = context.WithCancelCause(context.Background())
	g.summary.Update(func(s *Summary) { s.Since = time.Now() })
	g.mu.Lock()
	defer g.mu.Unlock()
	g.main = g.open("consume", config.FailFast)
	return g
}

// Main returns the socket for consuming and declaring.
func (g *Group) Main() *Socket { return g.main }

// Summary returns the group's state, to read or to wait on.
func (g *Group) Summary() *wait.Value[Summary] { return &g.summary }

// GivenUp ends when a socket's back-off has said to stop.
func (g *Group) GivenUp() context.Context { return g.givenUp }

// AwaitFirstDial returns the outcome of the main socket's first dial.
func (g *Group) AwaitFirstDial() error {
	summary, _ := g.summary.Until(context.Background(), func(s Summary) bool { return s.everConnected || s.Err != nil })
	if status := g.main.status.Load(); !summary.everConnected && status.Closed {
		return status.Err
	}
	return nil
}

// Reachable returns the main socket's link, or nil if the broker is out of reach.
func (g *Group) Reachable() *Link {
	ctx, cancel := context.WithTimeout(context.Background(), firstDialPatience)
	defer cancel()
	_, _ = g.main.status.Until(ctx, Status.dialled)
	return g.main.Current()
}

// Publisher returns the next socket of the publishing pool.
func (g *Group) Publisher() *Socket {
	g.mu.Lock()
	defer g.mu.Unlock()
	index := g.turn % g.config.Publishers
	g.turn++
	if index == len(g.publishers) {
		g.publishers = append(g.publishers, g.open(fmt.Sprintf("publish %d", index+1), false))
	}
	return g.publishers[index]
}

// Apart opens a socket for one user, who must Release it.
func (g *Group) Apart(role string) *Socket {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.open(role, false)
}

// Release closes a socket from Apart.
func (g *Group) Release(s *Socket) {
	<-s.Close()
	g.mu.Lock()
	g.sockets = slices.DeleteFunc(g.sockets, func(other *Socket) bool { return other == s })
	g.mu.Unlock()
}

// open needs mu.
func (g *Group) open(role string, failFast bool) *Socket {
	ctx, stop := context.WithCancel(context.Background())
	if g.closing {
		stop()
	}
	s := newSocket(config{
		name: fmt.Sprintf("%s (%s)", g.config.Name, role), dialer: g.config.Dialer, backOff: g.config.BackOff,
		patience: g.config.Patience, log: g.config.Log.With("socket", role), failFast: failFast, changed: g.changed,
	}, stop)
	g.sockets = append(g.sockets, s)
	go s.run(ctx)
	return s
}

// Close closes every socket. The channel is closed when that is done, which takes
// at most half a second.
func (g *Group) Close() <-chan struct{} {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.closing {
		g.closing = true
		sockets := slices.Clone(g.sockets)
		for _, s := range sockets {
			s.Close()
		}
		go func() {
			defer close(g.closed)
			for _, s := range sockets {
				<-s.done
			}
			g.changed() // they may all have given up before
		}()
	}
	return g.closed
}

func (g *Group) changed() {
	g.announcing.Lock()
	defer g.announcing.Unlock()
	last, next := g.summary.Load(), g.survey()
	if last.Closed {
		return
	}
	if next.Addr == "" {
		next.Addr = last.Addr
	}
	next.everConnected, next.Reconnects = last.everConnected || next.Connected, last.Reconnects
	if next.Connected && !last.Connected && last.everConnected {
		next.Reconnects++
	}
	next.Since, next.blockedBefore = last.Since, last.blockedBefore
	if next.Connected != last.Connected || next.Blocked != last.Blocked || next.Closed {
		next.Since, next.blockedBefore = time.Now(), last.BlockedFor()
	}
	// Whoever sees the new summary can count on its event having been sent.
	g.config.Changed(next)
	g.summary.Update(func(s *Summary) { *s = next })
}

func (g *Group) survey() Summary {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closing {
		return Summary{Closed: true, Err: context.Cause(g.givenUp)}
	}
	sum := Summary{Connected: true}
	for _, s := range g.sockets {
		switch status := s.status.Load(); {
		case status.Link != nil:
			sum.Links++
			if s == g.main {
				sum.Addr = status.Link.addr
			}
			if status.Blocked {
				sum.Blocked, sum.Reason = true, status.Reason
			}
		case status.Err != nil:
			sum.Connected, sum.Err = false, status.Err
			if status.Closed {
				g.giveUp(status.Err)
			}
		case s == g.main:
			sum.Connected = false
		}
	}
	return sum
}
