package intake

import (
	"context"
	"errors"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/errs"
	"github.com/pubsub/pubsub/internal/settle"
)

// Settler is the Acknowledger of the library's deliveries. It carries the state
// that every copy of a delivery shares.
type Settler interface {
	amqp.Acknowledger
	Settle(Verdict) error
	Attempts() int
	Context() context.Context
	Queue() string
}

// Observer is told when the application gets a delivery, and how that ended.
type Observer interface {
	Start(ctx context.Context, d *amqp.Delivery, queue string, attempts int) context.Context
	End(ctx context.Context, outcome Outcome, cause error)
}

// Message is one delivery.
type Message struct {
	Delivery amqp.Delivery // restored; never changed once the application has it
	entry    settle.Entry[Message]
	session  *session
	attempts int
	observed *observation // nil without an Observer
	marks    atomic.Uint32
}

// A message can be revoked while it is still being offered. It has gone stale
// in the application's hands only once it has both marks.
const (
	received = 1 << iota
	revoked
)

// observation starts once the application has the delivery. Whoever learns that
// first starts it: the sender after the hand-over, or the receiver on first use.
type observation struct {
	once     sync.Once
	snapshot amqp.Delivery // the application may change the headers meanwhile
	ctx      context.Context
}

// Attempts returns how often the message has been retried.
func (m *Message) Attempts() int { return m.attempts }

// Queue returns the queue that the message came from.
func (m *Message) Queue() string { return m.session.queue }

// Context ends when the delivery can no longer be settled.
func (m *Message) Context() context.Context {
	s, o := m.session, m.observed
	if o == nil {
		return s.work
	}
	o.once.Do(func() { o.ctx = s.config.Observer.Start(s.work, &o.snapshot, s.queue, m.attempts) })
	return o.ctx
}

// ChannelContext is Context without what the Observer has added for this message.
func (m *Message) ChannelContext() context.Context { return m.session.work }

// Begin hands out a message from a Feed. It reports false if ctx has ended, or the
// message has been recalled or has gone stale. It must then be ignored.
func (m *Message) Begin(ctx context.Context) bool {
	s := m.session
	if s.config.AutoDelete { // Pause cannot recall it
		_, _ = s.state.Until(ctx, func(state State) bool { return !state.Paused })
	}
	if ctx.Err() != nil || s.ch.IsClosed() || !m.hand() {
		return false
	}
	m.received()
	return true
}

func (m *Message) hand() bool {
	s := m.session
	if s.config.Observer != nil && m.observed == nil {
		m.observed = &observation{snapshot: m.Delivery}
		m.observed.snapshot.Headers = maps.Clone(m.Delivery.Headers)
	}
	return s.tracker.Hand(&m.entry, s.config.AutoAck)
}

// received records that the application has the message. Both sides of the
// hand-over call it, and the first counts.
func (m *Message) received() {
	before := m.marks.Or(received)
	if before&received != 0 {
		return
	}
	s := m.session
	s.Counters.Delivered.Add(1)
	s.Counters.LastDelivery.Store(time.Now().UnixNano())
	m.Context()
	switch {
	case s.config.AutoAck:
		m.conclude(Acked, nil)
		m.finish(settle.Ack)
	case before&revoked != 0:
		m.conclude(Stale, nil)
	}
}

func (m *Message) revoked() {
	if m.marks.Or(revoked)&received != 0 {
		m.conclude(Stale, nil)
	}
}

// finish tells the broker about a claimed message.
func (m *Message) finish(verb settle.Verb) {
	m.session.writer.notify(m.session.tracker.Finish(&m.entry, verb))
}

// conclude is called once for each message that was handed out.
func (m *Message) conclude(outcome Outcome, cause error) {
	m.session.Counters.Outcomes[outcome].Add(1)
	if m.observed != nil {
		m.session.config.Observer.End(m.Context(), outcome, cause)
	}
}

// Ack implements amqp.Acknowledger.
func (m *Message) Ack(tag uint64, multiple bool) error {
	return m.answer(tag, multiple, Verdict{Kind: Ack})
}

// Nack implements amqp.Acknowledger.
func (m *Message) Nack(tag uint64, multiple, requeue bool) error {
	return m.answer(tag, multiple, Rejection(requeue))
}

// Reject implements amqp.Acknowledger.
func (m *Message) Reject(tag uint64, requeue bool) error { return m.Nack(tag, false, requeue) }

var errOtherTag = errors.New("a delivery's Acknowledger settles only that delivery: leave DeliveryTag as it is")

func (m *Message) answer(tag uint64, multiple bool, verdict Verdict) error {
	if tag != m.Delivery.DeliveryTag {
		return errOtherTag
	}
	if multiple {
		older, err := m.session.tracker.HandedBefore(&m.entry)
		if err != nil {
			return err
		}
		for _, other := range older {
			if err := other.Settle(verdict); errors.Is(err, errs.ErrStaleDelivery) {
				return err
			}
		}
	}
	return m.Settle(verdict)
}
