package intake

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"

	"github.com/pubsub/pubsub/internal/envelope"
	"github.com/pubsub/pubsub/internal/errs"
	"github.com/pubsub/pubsub/internal/ladder"
	"github.com/pubsub/pubsub/internal/pipeline"
	"github.com/pubsub/pubsub/internal/settle"
	"github.com/pubsub/pubsub/internal/socket"
)

const (
	// maxCommit bounds the copies in one commit, and so the returns that it can cause.
	maxCommit = 512
	// maxOldCommit is the bound on RabbitMQ 3. There a quorum queue stores so many in one turn, and
	// drops what is left if the connection is lost just then: see doubt.
	maxOldCommit = 16
)

// probePatience bounds the wait for a probe's answer, during which nothing is acknowledged.
const probePatience = 30 * time.Second

var (
	errReturned = fmt.Errorf("%w: a binding of the retry ladder is missing", errs.ErrUnroutable)
	errDropped  = fmt.Errorf("%w: a retry queue dropped a transaction's copies", errs.ErrRefused)
	errSilent   = fmt.Errorf("%w: a retry queue did not answer after a transaction", errs.ErrUnconfirmed)
)

// transaction commits retry copies together with the acknowledgements of their
// originals, many to a commit.
//
// RabbitMQ commits the acknowledgement even when no queue takes the copy, and for
// a full quorum queue it gives no sign of that. So each rung is counted before
// and after. One that has not grown by enough is probed with a confirmed
// publish, and if it refuses that, the originals are put back. After any refusal,
// copies go through the Store for a while, where they cannot be lost.
type transaction struct {
	s       *session
	old     bool // the broker is RabbitMQ 3
	returns chan amqp.Return
	// deaf is the rungs that have dropped this channel's copies. On RabbitMQ 3.10, one that the
	// channel first meets without a leader does so until that node is back, though it takes a probe.
	deaf map[string]bool

	mu     sync.Mutex // guards staged
	staged []staged
}

type staged struct {
	original *Message
	replica
}

// group is the copies of one commit that enter one rung.
type group struct {
	path   ladder.Path
	before int       // the rung's length
	since  time.Time // of that
	copies []staged
}

func newTransaction(s *session) *transaction {
	return &transaction{
		s: s, old: strings.HasPrefix(s.link.Version(), "3."),
		returns: s.ch.NotifyReturn(make(chan amqp.Return, maxCommit)), deaf: map[string]bool{},
	}
}

// stage adds the copy of a claimed message to the next commit.
func (tx *transaction) stage(m *Message, c replica) {
	tx.mu.Lock()
	defer tx.mu.Unlock()
	tx.staged = append(tx.staged, staged{m, c})
	if len(tx.staged) == 1 {
		tx.s.writer.wake.Notify()
	}
}

func (tx *transaction) pending() int {
	tx.mu.Lock()
	defer tx.mu.Unlock()
	return len(tx.staged)
}

func (tx *transaction) take() []staged {
	tx.mu.Lock()
	defer tx.mu.Unlock()
	n := min(len(tx.staged), lo.Ternary(tx.old, maxOldCommit, maxCommit))
	taken := slices.Clone(tx.staged[:n])
	tx.staged = slices.Delete(tx.staged, 0, n)
	return taken
}

// commit sends staged copies and, through send, all settlements, as one transaction.
func (tx *transaction) commit(send func(merging bool) bool) {
	s, store := tx.s, tx.s.config.Store
	groups := tx.prepare(tx.take())
	for _, g := range groups {
		tx.publish(g.copies)
	}
	if !send(false) {
		return
	}
	err := s.ch.TxCommit()
	if errors.Is(err, amqp.ErrClosed) { // it closed over a publish, before the commit
		<-s.ctx.Done()
		err = context.Cause(s.ctx)
	}
	returned := tx.drainReturns()
	reply := errs.ChannelException(err)
	partial := reply != nil && strings.Contains(reply.Reason, "partial tx completion")
	for _, g := range groups {
		var lost error
		switch {
		case partial:
			lost = reply
		case returned:
			lost = errReturned
		case err == nil:
			lost = tx.verify(g)
		case reply != nil: // nothing was committed, and the originals are requeued
			g.path.Broken()
			if reply.Code != amqp.NotFound {
				store.refused(reply)
			}
		case tx.old:
			tx.doubt(g)
		}
		if lost != nil {
			g.path.Broken()
			store.refused(lost)
			for _, c := range g.copies {
				store.rescue(c.original)
			}
		}
	}
}

// prepare groups copies by rung. Those whose path is in doubt go to the Store.
func (tx *transaction) prepare(copies []staged) []*group {
	store := tx.s.config.Store
	var groups []*group
	byPath, byRung := map[pipeline.Route]*group{}, map[string]*group{}
	for _, c := range copies {
		g, known := byPath[c.route]
		if path, ok := c.route.(ladder.Path); ok && !known && store.trusted() && (path.Ready() || path.Ensure(tx.s.ctx) == nil) {
			if g = byRung[path.FirstQueue()]; g == nil && !tx.deaf[path.FirstQueue()] {
				if before, err := path.Length(tx.s.ctx); err == nil {
					g = &group{path: path, before: before, since: time.Now()}
					byRung[path.FirstQueue()], groups = g, append(groups, g)
				}
			}
		}
		if byPath[c.route] = g; g == nil {
			store.put(c.original, c.replica)
		} else {
			g.copies = append(g.copies, c)
		}
	}
	return groups
}

func (tx *transaction) publish(copies []staged) {
	s := tx.s
	for len(copies) > 0 {
		_ = s.link.Batch(func() {
			for bytes := 0; len(copies) > 0 && bytes < socket.BatchBytes; copies = copies[1:] {
				c := copies[0]
				if s.ch.Publish(c.exchange, c.key, true, false, c.msg) == nil {
					s.tracker.Finish(&c.original.entry, settle.Ack)
				} else {
					s.tracker.Drop(&c.original.entry)
				}
				bytes += len(c.msg.Body) + 256
			}
		})
	}
}

func (tx *transaction) drainReturns() (returned bool) {
	for ; len(tx.returns) > 0; returned = true {
		<-tx.returns
	}
	return returned
}

// verify returns why a group's committed copies may not have been stored, or nil.
func (tx *transaction) verify(g *group) error {
	switch after, err := g.path.Length(tx.s.alive); {
	case err != nil:
	case after >= g.before+len(g.copies):
		return nil
	case after == 0 && time.Since(g.since) < g.path.FirstWait()-ladder.Tick:
		tx.deaf[g.path.FirstQueue()] = true
		return errDropped // none of them can have left yet
	}
	// Most likely some have only moved on.
	result := make(receiver, 1)
	probe := replica{exchange: g.path.Exchange(), msg: envelope.Probe(g.path)}
	ctx, cancel := context.WithTimeout(tx.s.alive, probePatience)
	defer cancel()
	tx.s.config.Store.submit(ctx, probe, new(pipeline.Item), result)
	select {
	case err := <-result:
		if errors.Is(err, errs.ErrRefused) || errors.Is(err, errs.ErrUnroutable) {
			return err
		}
	case <-ctx.Done():
	}
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return errSilent
	}
	return nil
}

type receiver chan error

func (r receiver) Finished(err error) { r <- err }
