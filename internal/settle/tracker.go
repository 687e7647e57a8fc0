// Package settle tracks the delivery tags of one channel. It lets each delivery
// be settled once, and turns settlements into as few frames as possible without
// ever covering a tag that is not settled.
package settle

import (
	"cmp"
	"math"
	"slices"
	"sync"

	"github.com/pubsub/pubsub/internal/errs"
	"github.com/pubsub/pubsub/internal/list"
)

// Verb is what the broker is told about a delivery.
type Verb uint8

// The verbs.
const (
	Ack     Verb = iota
	Requeue      // nack, and put it back
	Discard      // nack, and drop or dead-letter it as the queue says
)

// Frame is one basic.ack or basic.nack.
type Frame struct {
	Tag      uint64
	Verb     Verb
	Multiple bool
}

// Load is what is using up a channel's prefetch window, apart from deliveries
// that the application has yet to see.
type Load struct {
	Pending int // settled, and waiting for Take
	InHand  int // handed out or claimed
}

type state uint8

const (
	fetched  state = iota // received, but not yet seen by the application
	withheld              // fetched, and never to be seen
	handed                // with the application
	claimed               // settled by the application, and waiting for its copy to be stored
	done
)

// Entry is the state of one delivery. It is embedded in its owner, a T.
type Entry[T any] struct {
	node  list.Node[Entry[T]]
	owner *T
	tag   uint64
	state state
}

// Tracker is safe for concurrent use.
type Tracker[T any] struct {
	mu      sync.Mutex          // guards all, and every Entry
	open    list.List[Entry[T]] // what no frame may cover, by tag
	pending []Frame             // settled, but not yet taken
	last    uint64              // the highest tag so far
	handed  int
	claimed int
	sealed  bool
	revoked bool
	idle    chan struct{} // made by Seal, and closed when nothing is in hand
}

// Next returns the tag that the next delivery should have.
func (t *Tracker[T]) Next() uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.last + 1
}

// Add records a delivery. Tags must ascend. It reports whether any were
// skipped: the driver drops a delivery that crosses the cancelling of its
// consumer, and that one is requeued before an ack can cover it.
func (t *Tracker[T]) Add(e *Entry[T], owner *T, tag uint64) (skipped bool) {
	e.owner, e.tag = owner, tag
	t.mu.Lock()
	defer t.mu.Unlock()
	for t.last++; t.last < tag; t.last++ {
		t.pending = append(t.pending, Frame{Tag: t.last, Verb: Requeue})
		skipped = true
	}
	t.open.PushBack(&e.node, e)
	return skipped
}

// Hand records that the application is getting a delivery. It reports false if
// the delivery has been recalled, or no more may be handed out. With claim, the
// application will find it settled already.
func (t *Tracker[T]) Hand(e *Entry[T], claim bool) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if e.state != fetched || t.sealed {
		return false
	}
	if claim {
		t.move(e, claimed)
	} else {
		t.move(e, handed)
	}
	return true
}

// Unhand takes back a Hand whose delivery the application did not get.
func (t *Tracker[T]) Unhand(e *Entry[T]) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if e.state == handed || e.state == claimed {
		t.move(e, fetched)
	}
}

// Settle settles a delivery that was handed out.
func (t *Tracker[T]) Settle(e *Entry[T], verb Verb) (Load, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.settleable(e); err != nil {
		return Load{}, err
	}
	return t.finish(e, verb), nil
}

// Claim is the first half of Settle. Finish or Drop must follow.
func (t *Tracker[T]) Claim(e *Entry[T]) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	err := t.settleable(e)
	if err == nil {
		t.move(e, claimed)
	}
	return err
}

// Finish is the second half of Settle. It also settles a delivery that was
// never handed out.
func (t *Tracker[T]) Finish(e *Entry[T], verb Verb) Load {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.finish(e, verb)
}

// Drop ends a claim with no frame. The delivery is requeued when the channel closes.
func (t *Tracker[T]) Drop(e *Entry[T]) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.move(e, done)
}

// HandedBefore returns the deliveries older than e that the application holds.
func (t *Tracker[T]) HandedBefore(e *Entry[T]) ([]*T, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.settleable(e); err != nil {
		return nil, err
	}
	return t.below(e.tag, handed), nil
}

// Unseen returns the deliveries that the application has not seen, oldest first.
func (t *Tracker[T]) Unseen() []*T {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.below(math.MaxUint64, fetched)
}

// Count returns how many of the deliveries that no frame covers match.
func (t *Tracker[T]) Count(match func(*T) bool) (n int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for e := range t.open.All() {
		if match(e.owner) {
			n++
		}
	}
	return n
}

// Withhold keeps the deliveries that the application has not seen from it for good.
func (t *Tracker[T]) Withhold() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for e := range t.open.All() {
		if e.state == fetched {
			e.state = withheld
		}
	}
}

// Recall requeues every delivery that the application has not seen.
func (t *Tracker[T]) Recall() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for e := range t.open.All() {
		if e.state == fetched || e.state == withheld {
			t.finish(e, Requeue)
		}
	}
}

// Seal stops handing out. The channel is closed once no delivery is handed out
// or claimed.
func (t *Tracker[T]) Seal() <-chan struct{} {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.seal()
	return t.idle
}

// SealIfIdle seals the tracker if no delivery is handed out or claimed.
func (t *Tracker[T]) SealIfIdle() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	idle := !t.revoked && t.handed+t.claimed == 0
	if idle {
		t.seal()
	}
	return idle
}

// Revoke seals the tracker and makes the deliveries that are handed out stale.
// It returns those. Claims can still be finished.
func (t *Tracker[T]) Revoke() []*T {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.revoked {
		return nil
	}
	t.revoked, t.handed = true, 0
	t.seal()
	return t.below(math.MaxUint64, handed)
}

// Load returns the current load.
func (t *Tracker[T]) Load() Load {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.load()
}

// Take returns the frames for what has been settled, to be sent in order. It
// reuses buf. Below the oldest open tag, each run of one verb is one frame;
// above it, each settlement is its own, so that a slow message holds up no other.
//
// With merging set, the single frames are kept back if they are the minority:
// they may yet become part of a run.
func (t *Tracker[T]) Take(buf []Frame, merging bool) []Frame {
	t.mu.Lock()
	defer t.mu.Unlock()
	slices.SortFunc(t.pending, func(a, b Frame) int { return cmp.Compare(a.Tag, b.Tag) })
	floor := uint64(math.MaxUint64)
	if oldest := t.open.Front(); oldest != nil {
		floor = oldest.tag
	}
	frames, covered := buf[:0], 0
	for ; covered < len(t.pending) && t.pending[covered].Tag < floor; covered++ {
		f := t.pending[covered]
		if last := len(frames) - 1; last >= 0 && frames[last].Verb == f.Verb {
			frames[last].Tag, frames[last].Multiple = f.Tag, true
		} else {
			frames = append(frames, f)
		}
	}
	rest := t.pending[covered:]
	if !merging || len(rest) > covered {
		frames, rest = append(frames, rest...), nil
	}
	t.pending = append(t.pending[:0], rest...)
	return frames
}

// The methods below need mu.

func (t *Tracker[T]) load() Load { return Load{len(t.pending), t.handed + t.claimed} }

func (t *Tracker[T]) settleable(e *Entry[T]) error {
	switch {
	case e.state != handed:
		return errs.ErrAlreadySettled
	case t.revoked:
		return errs.ErrStaleDelivery
	}
	return nil
}

func (t *Tracker[T]) below(tag uint64, s state) []*T {
	var owners []*T
	for e := range t.open.All() {
		if e.tag >= tag {
			break
		}
		if e.state == s {
			owners = append(owners, e.owner)
		}
	}
	return owners
}

func (t *Tracker[T]) finish(e *Entry[T], verb Verb) Load {
	if e.state != done {
		t.open.Remove(&e.node)
		t.pending = append(t.pending, Frame{Tag: e.tag, Verb: verb})
		t.move(e, done)
	}
	return t.load()
}

func (t *Tracker[T]) move(e *Entry[T], to state) {
	t.count(e.state, -1)
	t.count(to, +1)
	e.state = to
	if t.sealed {
		t.checkIdle()
	}
}

func (t *Tracker[T]) count(s state, n int) {
	switch {
	case s == claimed:
		t.claimed += n
	case s == handed && !t.revoked:
		t.handed += n
	}
}

func (t *Tracker[T]) seal() {
	if !t.sealed {
		t.sealed, t.idle = true, make(chan struct{})
	}
	t.checkIdle()
}

func (t *Tracker[T]) checkIdle() {
	if t.handed+t.claimed > 0 {
		return
	}
	select {
	case <-t.idle:
	default:
		close(t.idle)
	}
}
