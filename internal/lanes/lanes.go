// Package lanes schedules keyed work: the items of one key run one at a time and
// in order, and the keys take turns.
package lanes

import (
	"sync"

	"github.com/pubsub/pubsub/internal/list"
)

// Lanes is safe for concurrent use.
type Lanes[T any] struct {
	mu      sync.Mutex // guards all
	arrived sync.Cond
	byKey   map[string]*lane[T] // keys that are running or have items
	ready   list.List[lane[T]]  // those that are not running
	closed  bool
}

type lane[T any] struct {
	node  list.Node[lane[T]]
	key   string
	items []T
}

// New returns empty Lanes.
func New[T any]() *Lanes[T] {
	l := &Lanes[T]{byKey: map[string]*lane[T]{}}
	l.arrived.L = &l.mu
	return l
}

// Push adds an item. It never blocks.
func (l *Lanes[T]) Push(key string, item T) {
	l.mu.Lock()
	defer l.mu.Unlock()
	ln, busy := l.byKey[key]
	if !busy {
		ln = &lane[T]{key: key}
		l.byKey[key] = ln
		l.ready.PushBack(&ln.node, ln)
		l.arrived.Signal()
	}
	ln.items = append(ln.items, item)
}

// Work runs items until Close. Each worker calls it once.
func (l *Lanes[T]) Work(run func(T)) {
	for ln, item := l.next(nil); ln != nil; ln, item = l.next(ln) {
		run(item)
	}
}

// next gives back the lane that has just run, and waits for one to run.
func (l *Lanes[T]) next(ran *lane[T]) (ln *lane[T], item T) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case ran == nil:
	case len(ran.items) == 0:
		delete(l.byKey, ran.key)
	default:
		l.ready.PushBack(&ran.node, ran) // no signal: this worker is about to take a lane
	}
	for l.ready.Len() == 0 && !l.closed {
		l.arrived.Wait()
	}
	if l.closed {
		return nil, item
	}
	ln = l.ready.Front()
	l.ready.Remove(&ln.node)
	item, ln.items[0] = ln.items[0], item
	ln.items = ln.items[1:]
	return ln, item
}

// Close drops the items that have not started, and lets the workers return.
func (l *Lanes[T]) Close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	l.arrived.Broadcast()
}
