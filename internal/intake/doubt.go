package intake

import (
	"context"
	"hash/maphash"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pubsub/pubsub/internal/wait"
)

// When a connection is lost just after a commit, RabbitMQ 3 can keep the
// acknowledgements and drop the copies. A rung that has not grown by enough means
// that, or that the commit never arrived, or that the copies have moved on. In the
// last two cases the messages show up again. Those that do not are put back, which
// is a duplicate if another consumer has had them.
const (
	commitPatience = time.Second     // for a commit that is still being carried out
	doubtPatience  = 5 * time.Second // for its messages to show up
)

// doubts are the messages that are being looked out for.
type doubts struct {
	count atomic.Int32 // spares the lock while there are none

	mu   sync.Mutex // guards open
	open map[identity][]wait.Signal
}

type identity struct {
	id   string
	body uint64
}

var bodySeed = maphash.MakeSeed()

func identityOf(m *Message) identity {
	return identity{m.Delivery.MessageId, maphash.Bytes(bodySeed, m.Delivery.Body)}
}

// doubt deals with a group whose commit got no answer. It returns once it has counted
// the rung, which must come before the next channel's commits.
func (tx *transaction) doubt(g *group) {
	alive, store := tx.s.alive, tx.s.config.Store
	var deadline time.Time
	for deadline.IsZero() || time.Now().Before(deadline) {
		if after, err := g.path.Length(alive); err == nil && after >= g.before+len(g.copies) {
			return
		}
		if deadline.IsZero() { // the first count has waited for the broker
			deadline = time.Now().Add(commitPatience)
		}
		if wait.Sleep(alive, commitPatience/50) != nil {
			return
		}
	}
	for _, c := range g.copies {
		key := identityOf(c.original)
		seen := store.doubts.add(key)
		store.rescues.Update(func(n *int) { *n++ })
		go func() {
			defer store.rescues.Update(func(n *int) { *n-- })
			// A consumer that is stopping will see nothing more.
			ctx, cancel := context.WithTimeout(tx.s.open, doubtPatience)
			defer cancel()
			if wait.For(ctx, seen) != nil {
				store.doubts.settle(key)
				store.rescue(c.original)
			}
		}()
	}
}

func (d *doubts) add(key identity) wait.Signal {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.open == nil {
		d.open = map[identity][]wait.Signal{}
	}
	seen := wait.NewSignal()
	d.open[key] = append(d.open[key], seen)
	d.count.Add(1)
	return seen
}

// notice is told of every delivery.
func (d *doubts) notice(m *Message) {
	if d.count.Load() > 0 && (m.Delivery.Redelivered || m.attempts > 0) {
		d.settle(identityOf(m)).Notify()
	}
}

// settle ends the oldest doubt about such a message, and returns its signal or nil.
func (d *doubts) settle(key identity) wait.Signal {
	d.mu.Lock()
	defer d.mu.Unlock()
	waiting := d.open[key]
	if len(waiting) == 0 {
		return nil
	}
	if d.open[key] = waiting[1:]; len(waiting) == 1 {
		delete(d.open, key)
	}
	d.count.Add(-1)
	return waiting[0]
}
