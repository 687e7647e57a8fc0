package intake

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v4"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/envelope"
	"github.com/pubsub/pubsub/internal/errs"
	"github.com/pubsub/pubsub/internal/ladder"
	"github.com/pubsub/pubsub/internal/message"
	"github.com/pubsub/pubsub/internal/pipeline"
	"github.com/pubsub/pubsub/internal/report"
	"github.com/pubsub/pubsub/internal/settle"
	"github.com/pubsub/pubsub/internal/socket"
	"github.com/pubsub/pubsub/internal/topology"
	"github.com/pubsub/pubsub/internal/wait"
)

// distrust is how long after a copy was refused transactions are avoided.
const distrust = time.Minute

// Store publishes the copies that retries and dead letters are, and
// acknowledges each original once its copy is confirmed and routed.
//
// While a copy is refused, the original stays unacknowledged and the copy is
// tried again with back-off. Requeueing it instead would run the application in
// a loop, and use up the queue's delivery limit.
type Store struct {
	Ladder      *ladder.Ladder // nil if the queue can have none
	DeadLetters *DeadLetters   // nil if they are off
	// Socket is first called when there is a copy to publish.
	Socket func() *socket.Socket
	Health *report.Condition

	once      sync.Once
	pipeline  *pipeline.Pipeline // nil if closed before its first use
	rescues   wait.Value[int]    // copies under way whose original is gone
	doubts    doubts
	refusedAt atomic.Int64 // Unix nanoseconds
	failing   atomic.Bool
}

// DeadLetters is the route to a dead-letter queue. It declares the queue when a
// dead letter has found it missing.
type DeadLetters struct {
	Socket *socket.Socket
	Queue  topology.Queue
	broken atomic.Bool
}

// Ready implements pipeline.Route.
func (d *DeadLetters) Ready() bool { return !d.broken.Load() }

// Broken implements pipeline.Route.
func (d *DeadLetters) Broken() { d.broken.Store(true) }

// Ensure implements pipeline.Route.
func (d *DeadLetters) Ensure(ctx context.Context) error {
	err := d.Socket.Do(ctx, d.Queue.Apply)
	d.broken.Store(err != nil)
	return err
}

// replica is a copy of a delivery, and where it goes.
type replica struct {
	exchange, key string
	msg           amqp.Publishing
	route         pipeline.Route
}

func (st *Store) retry(m *Message, delay time.Duration, attempts int) replica {
	path := st.Ladder.Path(delay)
	msg := envelope.Retry(&m.Delivery, attempts, path, m.session.link.FrameSize())
	return replica{path.Exchange(), m.Delivery.RoutingKey, msg, path}
}

func (st *Store) deadLetter(m *Message, cause error) replica {
	// fmt survives an Error method that panics, as that of a nil pointer may.
	fate := envelope.Fate{Queue: m.Queue(), Cause: fmt.Sprint(cause), Attempts: m.attempts, At: time.Now()}
	msg := envelope.Dead(&m.Delivery, fate, m.session.link.FrameSize())
	return replica{amqp.DefaultExchange, st.DeadLetters.Queue.Name, msg, st.DeadLetters}
}

// submit publishes c once, without blocking.
func (st *Store) submit(ctx context.Context, c replica, item *pipeline.Item, receiver pipeline.Receiver) {
	st.once.Do(func() {
		st.pipeline = pipeline.New(pipeline.Config{
			Socket: st.Socket(), Confirm: true, Mandatory: true, Health: st.Health,
			MaxCount: pipeline.DefaultMaxCount, MaxBytes: pipeline.DefaultMaxBytes,
		})
	})
	_, size, err := message.Table(c.msg.Headers)
	if st.pipeline == nil {
		err = errs.ErrClosed
	}
	if err != nil {
		receiver.Finished(err)
		return
	}
	*item = pipeline.Item{
		Exchange: c.exchange, Key: c.key, Msg: c.msg, Route: c.route,
		FrameSize: size + message.PropertiesSize(&c.msg), Ctx: ctx, Receiver: receiver,
	}
	st.pipeline.Submit(item) // the prefetch bounds the line
}

// job stores one copy, however many tries that takes.
type job struct {
	first    pipeline.Item
	store    *Store
	original *Message
	replica  replica
	orphan   bool // the original has been acknowledged already
	pause    backoff.BackOff
}

// put stores the copy of a claimed message.
func (st *Store) put(m *Message, c replica) {
	j := &job{store: st, original: m, replica: c}
	st.submit(j.context(), c, &j.first, j)
}

// rescue puts a message back in its queue after a transaction has acknowledged
// it and lost its copy.
func (st *Store) rescue(m *Message) {
	st.rescues.Update(func(n *int) { *n++ })
	j := &job{store: st, original: m, replica: st.retry(m, 0, m.attempts), orphan: true}
	st.submit(j.context(), j.replica, &j.first, j)
}

// context ends when the copy is no longer wanted. Once its channel is lost, an
// original is redelivered, and a copy would only be a duplicate.
func (j *job) context() context.Context {
	if j.orphan {
		return j.original.session.alive
	}
	return j.original.session.ctx
}

// Finished implements pipeline.Receiver.
func (j *job) Finished(err error) {
	switch {
	case err == nil:
		if j.store.failing.Load() && j.store.failing.Swap(false) {
			j.store.Health.Set(nil)
		}
		j.end(true)
	case j.context().Err() != nil || errors.Is(err, errs.ErrClosed):
		j.end(false)
	default:
		go j.tryAgain(err)
	}
}

func (j *job) tryAgain(cause error) {
	j.store.refused(cause)
	if j.pause == nil {
		j.pause = wait.Growing(250*time.Millisecond, 5*time.Second)
	}
	// A shutdown does not wait for a copy that is being refused, unless it is the only one.
	until := j.original.session.open
	if j.orphan {
		until = j.context()
	}
	ctx, cancel := wait.Either(j.context(), until)
	defer cancel()
	if wait.Sleep(ctx, j.pause.NextBackOff()) != nil {
		j.end(false)
		return
	}
	j.store.submit(j.context(), j.replica, new(pipeline.Item), j)
}

func (j *job) end(stored bool) {
	m := j.original
	switch {
	case j.orphan:
		if !stored {
			m.session.config.Log.Error("pubsub: a message may be lost: it was acknowledged in a transaction, and no queue is known to have its copy",
				"message_id", m.Delivery.MessageId)
		}
		j.store.rescues.Update(func(n *int) { *n-- })
	case stored:
		m.finish(settle.Ack)
	default:
		m.session.tracker.Drop(&m.entry)
	}
}

func (st *Store) refused(cause error) {
	st.refusedAt.Store(time.Now().UnixNano())
	st.failing.Store(true)
	st.Health.Set(cause)
}

// trusted reports whether no copy has been refused lately.
func (st *Store) trusted() bool {
	at := st.refusedAt.Load()
	return at == 0 || time.Since(time.Unix(0, at)) > distrust
}

func (st *Store) close(ctx context.Context) {
	_, _ = st.rescues.Until(ctx, func(n int) bool { return n == 0 })
	st.once.Do(func() {})
	if st.pipeline != nil {
		st.pipeline.Close(errs.ErrClosed)
	}
}
