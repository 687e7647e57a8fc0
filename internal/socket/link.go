package socket

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/message"
	"github.com/pubsub/pubsub/internal/wait"
)

// callers is how many synchronous calls a link runs at once, each on a channel
// of its own.
const callers = 16

// BatchBytes is how much a bulk writer should put into one Batch.
const BatchBytes = 128 << 10

// Link is one generation of a Socket: a single AMQP connection, from its
// handshake to its death.
type Link struct {
	driver *amqp.Connection
	wire   *wire
	addr   string
	node   int
	born   time.Time
	stall  stall

	ctx    context.Context
	end    context.CancelFunc
	useful atomic.Bool

	turns chan struct{}      // a token for each call under way
	idle  chan *amqp.Channel // channels between calls
}

func newLink(driver *amqp.Connection, w *wire, addr string) *Link {
	l := &Link{
		driver: driver, wire: w, addr: addr, born: time.Now(),
		turns: make(chan struct{}, callers),
		idle:  make(chan *amqp.Channel, callers),
	}
	l.ctx, l.end = context.WithCancel(context.Background())
	return l
}

// Context ends when the link has died.
func (l *Link) Context() context.Context { return l.ctx }

// Alive reports whether the link still works, as far as is known.
func (l *Link) Alive() bool { return !l.wire.failed.Load() && !l.driver.IsClosed() }

// Addr returns the node's host and port.
func (l *Link) Addr() string { return l.addr }

// Version returns what the broker calls its version, such as "4.2.5".
func (l *Link) Version() string {
	version, _ := l.driver.Properties["version"].(string)
	return version
}

// FrameSize returns the size that a message's properties must fit into.
func (l *Link) FrameSize() int {
	if size := l.driver.Config.FrameSize; size > 0 {
		return min(size, message.FrameSize)
	}
	return message.FrameSize
}

// MarkUseful records that the link has moved a message, so that its loss is
// answered at once, however young it is.
func (l *Link) MarkUseful() {
	if !l.useful.Load() {
		l.useful.Store(true)
	}
}

// Batch sends all that write produces in one system call, and returns when the
// network has taken it. The driver's asynchronous calls never block inside
// write. A synchronous one would wait for ever.
func (l *Link) Batch(write func()) error {
	l.wire.cork()
	write()
	return l.wire.uncork()
}

// Channel opens a channel and runs prepare on it.
func (l *Link) Channel(ctx context.Context, prepare func(*amqp.Channel) error) (*amqp.Channel, error) {
	return wait.Acquire(ctx, func() (*amqp.Channel, error) {
		ch, err := l.open()
		if err != nil {
			return nil, err
		}
		if err := l.Ask("the set-up of a channel", func() error { return prepare(ch) }); err != nil {
			l.CloseChannel(ch)
			return nil, err
		}
		return ch, nil
	}, l.CloseChannel)
}

// CloseChannel returns when the broker has closed ch, or the link has died.
func (l *Link) CloseChannel(ch *amqp.Channel) { _ = l.Ask("the closing of a channel", ch.Close) }

func (l *Link) open() (ch *amqp.Channel, err error) {
	err = l.Ask("the opening of a channel", func() (err error) {
		ch, err = l.driver.Channel()
		return err
	})
	switch {
	case errors.Is(err, amqp.ErrChannelMax):
		return nil, fmt.Errorf("no channel is free: raise channel_max, or use a second Connection: %w", err)
	case err != nil:
		// If the link is not dead already, the two ends disagree about channel numbers.
		l.kill()
		return nil, err
	}
	return ch, nil
}

// Call runs fn with a channel that nothing else is using: two synchronous calls
// on one channel can get each other's replies. It returns when the broker
// answers or the link dies.
func (l *Link) Call(fn func(*amqp.Channel) error) error {
	l.turns <- struct{}{}
	defer func() { <-l.turns }()
	var ch *amqp.Channel
	select {
	case ch = <-l.idle:
	default:
	}
	if ch == nil || ch.IsClosed() {
		var err error
		if ch, err = l.open(); err != nil {
			return err
		}
	}
	err := l.Ask("a request about a queue, an exchange or a binding", func() error { return fn(ch) })
	if !ch.IsClosed() {
		l.idle <- ch
	}
	return err
}

// goodbye bounds the closing handshake, which a frozen link never answers.
const goodbye = 500 * time.Millisecond

// close ends the link politely.
func (l *Link) close() {
	defer l.kill()
	defer time.AfterFunc(goodbye, l.kill).Stop()
	_ = l.driver.Close()
}

// kill ends the link without a word to the broker, and frees every stuck call.
func (l *Link) kill() {
	l.end()
	_ = l.wire.Close()
}

// explain turns the driver's reason for a closed connection into the cause. It
// also reports whether the driver gave up on a frame, which a queued message
// can make it do on every connection.
func (l *Link) explain(reason *amqp.Error) (unreadable bool, cause error) {
	network, stalled := l.wire.networkErr(), l.stall.err()
	switch {
	case stalled != nil:
		cause = stalled
	case reason != nil && reason.Server:
		cause = reason
	case network != nil:
		cause = network
	case reason != nil && l.ctx.Err() == nil:
		unreadable = true
		cause = fmt.Errorf("a frame could not be read: look for a queued message with oversized or too deeply nested headers: %w", reason)
	default:
		cause = amqp.ErrClosed
	}
	return unreadable, fmt.Errorf("connection to %s lost: %w", l.addr, cause)
}
