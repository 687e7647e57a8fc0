package intake

import (
	"context"
	"hash/maphash"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pubsub/pubsub/internal/socket"
	"github.com/pubsub/pubsub/internal/wait"
)

// A commit that gets no answer can have kept the acknowledgements and lost the copies:
// if the node crashed, if a rung was full or had no leader, or on RabbitMQ 3 if the link
// was cut just after it. Otherwise it never arrived, or was carried out whole, and then the
// messages may show up again. Those that do not are put back, which is a duplicate if
// their delay is long or another consumer has had them.
const (
	commitPatience = time.Second     // for a broker that is well to carry out a commit
	doubtPatience  = 5 * time.Second // for its messages to show up
)

// doubts are the messages that are being looked out for.
type doubts struct {
	count atomic.Int32 // spares the lock while there are none

	mu   sync.Mutex // guards open
	open map[identity][]wait.Signal
}

type identity struct {
	id, exchange, key string
	body              uint64
}

var bodySeed = maphash.MakeSeed()

func identityOf(m *Message) identity {
	return identity{m.Delivery.MessageId, m.Delivery.Exchange, m.Delivery.RoutingKey, maphash.Bytes(bodySeed, m.Delivery.Body)}
}

// doubt deals with the groups of a commit that was given so long to answer. It returns once
// the rungs are counted and the messages looked out for, which must come before the next channel.
func (tx *transaction) doubt(ctx context.Context, groups []*group, waited time.Duration) {
	s, lengths := tx.s, make([]int, len(groups))
	cut := waited < commitPatience && s.config.Socket.MerelyCut(ctx, s.link, func(link *socket.Link) (err error) {
		// Behind a load balancer, a crash shows only in the rungs that the node led.
		for i := 0; i < len(groups) && err == nil; i++ {
			lengths[i], err = groups[i].path.Peek(link)
		}
		return err
	})
	for i, g := range groups {
		// After a crash a count proves nothing, since other consumers' retries come in a burst.
		if cut && (!tx.old || awaitGrowth(ctx, g)) && tx.hasRoom(ctx, g, lengths[i]) {
			continue
		}
		for _, c := range g.copies {
			tx.lookOutFor(c.original)
		}
	}
}

// hasRoom reports whether a group's rung, of that length, is not full.
func (tx *transaction) hasRoom(ctx context.Context, g *group, length int) bool {
	return length == 0 || length == g.expected() || tx.probe(ctx, g.path) == nil
}

// awaitGrowth reports whether a commit that may still be under way stores a group's copies.
func awaitGrowth(ctx context.Context, g *group) bool {
	const tries = 50
	for range tries {
		if after, err := g.path.Length(ctx); err == nil && after >= g.expected() {
			return true
		}
		if wait.Sleep(ctx, commitPatience/tries) != nil {
			break
		}
	}
	return false
}

// lookOutFor puts m back in its queue, unless it shows up first.
func (tx *transaction) lookOutFor(m *Message) {
	s, store, key := tx.s, tx.s.config.Store, identityOf(m)
	if key.id == "" { // another message could pass for it
		store.rescue(m)
		return
	}
	seen := store.doubts.add(key)
	store.rescues.Update(func(n *int) { *n++ })
	go func() {
		defer store.rescues.Update(func(n *int) { *n-- })
		// Nothing shows up before the next channel is there, or once the consumer is stopping.
		_, _ = s.state.Until(s.open, State.Live)
		ctx, cancel := context.WithTimeout(s.open, doubtPatience)
		defer cancel()
		if wait.For(ctx, seen) != nil {
			store.doubts.settle(key)
			store.rescue(m)
		}
	}()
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
