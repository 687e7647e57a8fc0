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

	"github.com/pubsub/pubsub/internal/errs"
	"github.com/pubsub/pubsub/internal/ladder"
	"github.com/pubsub/pubsub/internal/pipeline"
	"github.com/pubsub/pubsub/internal/settle"
	"github.com/pubsub/pubsub/internal/socket"
	"github.com/pubsub/pubsub/internal/wait"
)

const (
	// maxCommit bounds the copies in one commit, and so the returns that it can cause.
	maxCommit = 512
	// maxOldCommit is the bound on RabbitMQ 3. There a quorum queue stores so many in one turn, and
	// drops what is left if the connection is lost just then: see doubt.
	maxOldCommit = 16
)

var errReturned = fmt.Errorf("%w: a binding of the retry ladder is missing", errs.ErrUnroutable)

// transaction commits retry copies together with the acknowledgements of their
// originals, many to a commit.
//
// The broker can commit an acknowledgement and lose the copy: see verify and doubt.
// The original is then put back. After any refusal, copies go through the Store for
// a while, where they cannot be lost.
type transaction struct {
	s         *session
	old       bool // the broker is RabbitMQ 3
	returns   chan amqp.Return
	standings map[string]standing // by rung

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
		returns: s.ch.NotifyReturn(make(chan amqp.Return, maxCommit)), standings: map[string]standing{},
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
	ctx, sent, unsent := context.Background(), time.Now(), s.ch.IsClosed()
	if len(groups) > 0 {
		var cancel context.CancelFunc
		ctx, cancel = tx.whileThereIsTime()
		defer cancel()
	}
	const what = "a commit"
	answered := context.AfterFunc(ctx, func() { s.link.GiveUp(what, sent) })
	err := s.link.Ask(what, s.ch.TxCommit)
	answered()
	if errors.Is(err, amqp.ErrClosed) { // it closed over a publish, before the commit
		<-s.ctx.Done()
		err = context.Cause(s.ctx)
	}
	returned := tx.drainReturns()
	reply := errs.ChannelException(err)
	if err != nil && reply == nil && !returned {
		if len(groups) > 0 && !unsent && !s.link.Blocked() { // a blocked link was not being read
			tx.doubt(ctx, groups, time.Since(sent))
		}
		return
	}
	partial := reply != nil && strings.Contains(reply.Reason, "partial tx completion")
	for _, g := range groups {
		var lost error
		switch {
		case partial:
			lost = reply
		case returned:
			lost = errReturned
		case err == nil:
			lost = tx.verify(ctx, g)
		default: // nothing was committed, and the originals are requeued
			g.path.Broken()
			if reply.Code != amqp.NotFound {
				store.refused(reply)
			}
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

// closingPatience is how long a commit with copies and its checks may go on once the consumer is being
// closed. The rest of Close's grace is needed to put its messages back.
const closingPatience = 2 * time.Second

// whileThereIsTime returns a context that ends when closingPatience is spent.
func (tx *transaction) whileThereIsTime() (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(context.Background())
	stop := context.AfterFunc(tx.s.patient, func() {
		_ = wait.Sleep(ctx, closingPatience)
		cancel()
	})
	return ctx, func() { stop(); cancel() }
}

// prepare groups copies by rung. Those whose path is in doubt go to the Store.
func (tx *transaction) prepare(copies []staged) []*group {
	store := tx.s.config.Store
	var groups []*group
	byPath, byRung := map[pipeline.Route]*group{}, map[string]*group{}
	for _, c := range copies {
		g, known := byPath[c.route]
		if path, ok := c.route.(ladder.Path); ok && !known && store.trusted() && (path.Ready() || path.Ensure(tx.s.ctx) == nil) {
			if g = byRung[path.FirstQueue()]; g == nil && tx.standings[path.FirstQueue()] != deaf {
				switch before, err := tx.count(tx.s.ctx, path); {
				case err == nil:
					g = &group{path: path, before: before, since: time.Now()}
					byRung[path.FirstQueue()], groups = g, append(groups, g)
				case errors.Is(err, errUnavailable):
					store.refused(err)
				}
			}
		}
		if byPath[c.route] = g; g == nil {
			store.put(c.original, c.replica)
		} else {
			g.copies = append(g.copies, c)
		}
	}
	if tx.s.patient.Err() == nil {
		return groups
	}
	for _, g := range groups { // Close has begun, and might leave no time to put them back
		for _, c := range g.copies {
			store.put(c.original, c.replica)
		}
	}
	return nil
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
