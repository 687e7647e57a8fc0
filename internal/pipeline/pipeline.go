// Package pipeline publishes on one confirm channel, with a bounded window of
// messages in flight. It resends in order what a lost channel left unconfirmed,
// and gives every message exactly one true result.
//
// Callers only queue. One goroutine writes, so a caller is never stuck on the
// network, and messages that arrive together share a system call.
package pipeline

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/pubsub/pubsub/internal/errs"
	"github.com/pubsub/pubsub/internal/list"
	"github.com/pubsub/pubsub/internal/report"
	"github.com/pubsub/pubsub/internal/socket"
	"github.com/pubsub/pubsub/internal/wait"
)

// The default size of the window. The driver scans all pending messages for
// each confirm, so a larger one is slower.
const (
	DefaultMaxCount = 2048
	DefaultMaxBytes = 32 << 20
)

// sweepEvery is how often a window that is not empty is searched for expired
// messages and out-of-order confirms. That is far cheaper than a timer and a
// context callback for each message. A long search is put off by sweepPerItem for
// each message, up to sweepAtLeast.
const (
	sweepEvery   = 10 * time.Millisecond
	sweepPerItem = 20 * time.Microsecond
	sweepAtLeast = 40 * time.Millisecond
)

// Config sets up a Pipeline.
type Config struct {
	Socket             *socket.Socket
	Confirm, Mandatory bool
	MaxCount, MaxBytes int
	// Setup, if set, runs before each channel is opened. missing says that the
	// last one was closed because Exchange did not exist.
	Setup    func(ctx context.Context, missing bool) error
	Exchange string
	Health   *report.Condition
}

// Stats is a snapshot of a Pipeline.
type Stats struct {
	Resent        uint64
	Count, Bytes  int // in the window
	LastConfirmed time.Time
}

// Status says whether the pipeline has a channel.
type Status struct {
	Open, Closed bool
	Err          error // why the last attempt to open one failed
}

// Pipeline is safe for concurrent use.
type Pipeline struct {
	config Config
	status wait.Value[Status]
	wake   wait.Signal
	stop   context.CancelFunc
	done   chan struct{}

	// encoding is held while the driver reads messages, which never waits for the
	// network. Whoever gives up on a message takes it first, so that no body is
	// read after its result. It is taken before mu.
	encoding sync.Mutex

	mu                      sync.Mutex // guards the rest, and every submitted Item
	waiting, queued, flying list.List[Item]
	channel                 *channel // nil while there is none
	orphans                 orphans
	stats                   Stats
	sweeper                 *time.Timer
	sweeping                bool
	closed                  error // the cause, once closed
	abandoned               int   // by closing
}

// New starts a Pipeline, which runs until Close.
func New(config Config) *Pipeline {
	ctx, stop := context.WithCancel(context.Background())
	p := &Pipeline{config: config, wake: wait.NewSignal(), stop: stop, done: make(chan struct{})}
	go p.run(ctx)
	return p
}

// Status returns the pipeline's state, to read or to wait on.
func (p *Pipeline) Status() *wait.Value[Status] { return &p.status }

// Stats returns a snapshot.
func (p *Pipeline) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.stats
}

// Cause returns what is holding messages up, if that is known.
func (p *Pipeline) Cause() error {
	if err := p.config.Socket.Status().Load().Cause(); err != nil {
		return err
	}
	return p.status.Load().Err
}

// Submit takes an item without blocking. If the window is full, the item waits
// in line and Submit returns a channel to pass to Await.
func (p *Pipeline) Submit(it *Item) (admitted <-chan struct{}) {
	it.bodyLen = len(it.Msg.Body)
	it.size = it.bodyLen + it.FrameSize
	p.mu.Lock()
	if closed := p.closed; closed != nil {
		it.finished = true
		p.mu.Unlock()
		it.Receiver.Finished(fmt.Errorf("%w: %w", errs.ErrNotSent, closed))
		return nil
	}
	if p.waiting.Len() == 0 && p.hasRoom(it) {
		p.admit(it)
	} else {
		it.stage, it.admitted = waiting, make(chan struct{})
		admitted = it.admitted
		p.waiting.PushBack(&it.node, it)
	}
	p.mu.Unlock()
	return admitted
}

// Await waits until an item is in the window or has its result. Items in line
// are not swept, as there can be any number of them.
func (p *Pipeline) Await(it *Item, admitted <-chan struct{}) {
	if admitted == nil {
		return
	}
	var timeout <-chan time.Time
	if !it.Deadline.IsZero() {
		timer := time.NewTimer(time.Until(it.Deadline))
		defer timer.Stop()
		timeout = timer.C
	}
	select {
	case <-admitted:
	case <-it.Ctx.Done():
		p.Cancel(it, it.Ctx.Err())
	case <-timeout:
		p.Cancel(it, context.DeadlineExceeded)
	}
}

// Cancel gives an item its result now, if it has none yet.
func (p *Pipeline) Cancel(it *Item, cause error) {
	p.exclusively(func(done *results) { p.abandon(it, cause, done) })
}

// Close gives every item its result and stops the pipeline. It returns how many
// were left unconfirmed or unsent.
func (p *Pipeline) Close(cause error) (abandoned int) {
	p.exclusively(func(done *results) {
		defer func() { abandoned = p.abandoned }()
		if p.closed != nil {
			return
		}
		p.closed = cause
		for _, items := range []*list.List[Item]{&p.waiting, &p.queued, &p.flying} {
			for it := range items.All() {
				p.abandon(it, cause, done)
			}
		}
		for _, r := range *done {
			if errors.Is(r.err, cause) {
				p.abandoned++
			}
		}
	})
	p.stop()
	p.status.Update(func(s *Status) { *s = Status{Closed: true} })
	return abandoned
}

// Done is closed after Close, once the broker has closed the channel or the link has died.
func (p *Pipeline) Done() <-chan struct{} { return p.done }

// exclusively runs fn with both locks held, and then delivers its results.
func (p *Pipeline) exclusively(fn func(*results)) {
	var done results
	p.encoding.Lock()
	p.mu.Lock()
	fn(&done)
	p.mu.Unlock()
	p.encoding.Unlock()
	done.deliver()
}

func (p *Pipeline) sweep() {
	p.exclusively(func(done *results) {
		now := time.Now()
		var passed []*Item
		for it := range p.flying.All() {
			if !p.settle(it, done) {
				passed = append(passed, it)
				continue
			}
			for _, earlier := range passed {
				earlier.overtaken = true
			}
			passed = passed[:0]
		}
		for _, items := range []*list.List[Item]{&p.flying, &p.queued} {
			for it := range items.All() {
				if err := it.expired(now); err != nil {
					p.abandon(it, err, done)
				}
			}
		}
		p.watch(now)
		if p.sweeping = p.stats.Count+p.orphans.count > 0 && p.closed == nil; p.sweeping {
			p.sweeper.Reset(min(sweepEvery+time.Duration(p.stats.Count)*sweepPerItem, sweepAtLeast))
		}
		p.wake.Notify() // what the writer is waiting for may have passed
	})
}
