// Package intake consumes one queue across any number of channels, and carries
// out what the application decides about each delivery.
//
// One goroutine owns the subscription and hands deliveries out. Others steer it
// by changing the desired state. For each channel, a second goroutine writes
// the settlements.
package intake

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/errs"
	"github.com/pubsub/pubsub/internal/report"
	"github.com/pubsub/pubsub/internal/socket"
	"github.com/pubsub/pubsub/internal/wait"
)

// Config sets up an Intake.
type Config struct {
	Socket *socket.Socket
	// Prepare returns the queue's name once it exists. With again, it declares it anew.
	Prepare func(ctx context.Context, again bool) (string, error)

	Tag           string
	Args          amqp.Table
	Prefetch      int
	Exclusive     bool
	AutoAck       bool
	AutoDelete    bool // cancelling the subscription would delete the queue
	SingleActive  bool
	Transactional bool

	Store    *Store
	Closed   func() // called once, as the last step of closing
	Strategy Strategy
	Observer Observer // may be nil
	Outlet   Outlet
	Log      *slog.Logger
}

// Outlet is the Go channel that the application ranges over.
type Outlet interface {
	// Send hands over m, unless interrupt yields first.
	Send(m *Message, interrupt <-chan struct{}) bool
	Close()
}

// State is what an Intake should be doing, and what it is doing.
type State struct {
	Paused   bool
	Prefetch int
	Stopping bool
	resting  bool          // a Feed has ended, and nobody has asked for deliveries since
	feed     chan *Message // takes the place of the Outlet
	version  uint64

	Err     error // why the last channel failed, until the next is set up
	ready   bool
	session *session
	applied uint64
}

// Live reports whether a channel is set up and not known to be lost.
func (s State) Live() bool { return s.ready && !s.session.ch.IsClosed() && s.session.link.Alive() }

// Counters are totals since the start.
type Counters struct {
	Delivered    atomic.Uint64
	Outcomes     [Stale + 1]atomic.Uint64
	LastDelivery atomic.Int64 // Unix nanoseconds
}

// Intake is safe for concurrent use.
type Intake struct {
	config   Config
	state    wait.Value[State]
	steer    wait.Signal // the desired state has changed, or the channel is lost
	health   *report.Condition
	givenUp  *report.Condition
	Counters Counters
	last     *session    // the run goroutine's
	ranged   atomic.Bool // the application has asked for the Outlet

	// The three stages of closing, each implying those before it.
	open    context.Context // ends when nothing more is to be handed out
	stop    context.CancelFunc
	patient context.Context // ends when the application is no longer waited for
	revoke  context.CancelFunc
	alive   context.Context // ends when nothing is waited for
	giveUp  context.CancelFunc
	done    chan struct{}
}

// Start starts an Intake.
func Start(config Config) *Intake {
	in := &Intake{
		config: config, steer: wait.NewSignal(), done: make(chan struct{}),
		health:  report.New(config.Log, "pubsub: not consuming, retrying", "pubsub: consuming"),
		givenUp: report.New(config.Log, "pubsub: a message was given up", ""),
	}
	in.alive, in.giveUp = context.WithCancel(context.Background())
	in.patient, in.revoke = context.WithCancel(in.alive)
	in.open, in.stop = context.WithCancel(in.patient)
	in.state.Update(func(s *State) { s.Prefetch = config.Prefetch })
	go in.run()
	return in
}

// State returns the state, to read or to wait on.
func (in *Intake) State() *wait.Value[State] { return &in.state }

func (in *Intake) want(change func(*State)) State {
	state := in.state.Update(func(s *State) {
		change(s)
		s.version++
	})
	in.steer.Notify()
	return state
}

// Change changes Paused or Prefetch. It waits until the broker has that, unless
// there is no channel. The change stands even if ctx ends first.
func (in *Intake) Change(ctx context.Context, change func(*State)) error {
	if in.open.Err() != nil {
		return errs.ErrClosed
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	version := in.want(change).version
	_, err := in.state.Until(ctx, func(s State) bool { return s.session == nil || s.applied >= version || s.Stopping })
	return err
}

// Range records that the application reads the Outlet.
func (in *Intake) Range() {
	if !in.ranged.Swap(true) {
		in.want(func(s *State) { s.resting = false })
	}
}

// feedBuffer saves a goroutine switch for each message. What is in it has not
// been handed out, and can be recalled.
const feedBuffer = 128

// errFed is Feed's error when there is a feed already.
var errFed = errors.New("a handler is running already: raise its Concurrency instead")

// Feed diverts deliveries from the Outlet, raising the prefetch to at least
// prefetch. They count as handed out only from Message.Begin. Calling end gives
// the others back to the broker.
func (in *Intake) Feed(prefetch int) (messages <-chan *Message, end func(), err error) {
	feed := make(chan *Message, feedBuffer)
	state := in.want(func(s *State) {
		if s.feed == nil && !s.Stopping {
			s.feed, s.resting, s.Prefetch = feed, false, max(s.Prefetch, prefetch)
		}
	})
	switch {
	case state.Stopping:
		return nil, nil, errs.ErrClosed
	case state.feed != feed:
		return nil, nil, errFed
	}
	return feed, func() { in.want(func(s *State) { s.feed, s.resting = nil, !in.ranged.Load() }) }, nil
}

// Open returns a context that ends when nothing more will be handed out.
func (in *Intake) Open() context.Context { return in.open }

// Stop ends handing out. The channel is closed when what is in hand has been
// settled, any feed has ended, and the broker has it all.
func (in *Intake) Stop() <-chan struct{} {
	state := in.want(func(s *State) { s.Stopping = true })
	if state.session != nil {
		state.session.tracker.Seal()
	}
	in.stop()
	return in.done
}

// Revoke is Stop, and makes the deliveries that the application holds stale.
// What was settled before is still carried out.
func (in *Intake) Revoke() {
	in.Stop()
	if s := in.state.Load().session; s != nil {
		s.revoke()
	}
	in.revoke()
}

// GiveUp is Revoke, and stops waiting for copies: their originals are requeued.
func (in *Intake) GiveUp() {
	in.Revoke()
	in.giveUp()
}

func (in *Intake) run() {
	defer close(in.done)
	last := in.subscribe()
	in.config.Outlet.Close()
	// A handler may still be running, and may publish, whatever became of its delivery.
	_, _ = in.state.Until(in.patient, func(s State) bool { return s.feed == nil })
	if last != nil {
		last.drain()
		last.close()
	}
	in.config.Store.close(in.alive)
	in.giveUp()
	in.config.Closed()
}

// subscribe runs one session after another until Stop, and returns the one that
// is then live, if any.
func (in *Intake) subscribe() *session {
	pause, again := wait.Recovery(), false
	for {
		link, err := in.config.Socket.Link(in.open)
		if err != nil {
			<-in.open.Done() // the socket has given up, and the owner will close us
			return nil
		}
		born := time.Now()
		s, err := in.serve(link, again)
		if err == nil {
			return s
		}
		// Not before now, so that a Change waits through a hand-over.
		in.state.Update(func(s *State) { s.session = nil })
		if in.open.Err() != nil {
			return nil
		}
		// Unless the link is at fault, something may have been deleted.
		if again = link.Alive(); !again || time.Since(born) >= wait.Stable {
			pause.Reset()
		}
		if again {
			in.state.Update(func(s *State) { s.Err = err })
			in.health.Set(err)
			_ = wait.Sleep(in.open, pause.NextBackOff())
		}
	}
}

// serve runs sessions on one link until one fails, or returns the live one on Stop.
func (in *Intake) serve(link *socket.Link, again bool) (*session, error) {
	for ; ; again = false {
		s, err := in.newSession(link, again)
		if err != nil {
			return nil, err
		}
		if err = s.run(); err == nil {
			return s, nil
		}
		if s.close(); !errors.Is(err, errHandOver) {
			return nil, err
		}
	}
}
