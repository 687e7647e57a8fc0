package socket

import (
	"fmt"
	"sync"
	"time"
)

// Heartbeats show only that the broker's end of a connection is there. The channel behind it can
// be stuck: for 65 s on a request that a quorum queue lost with its leader, or for as long as the
// node is cut off from its cluster. A stuck channel cannot be closed, and soon stops the broker
// reading the others, so the cure is a new link, to another node if there is one.

const (
	// slowestLink, in bytes a second, turns a link's largest write into extra patience.
	slowestLink = 256 << 10
	// mostPatience is how many times the configured patience a socket can come to have.
	mostPatience = 8
)

// stall decides when a link has left something unanswered for too long.
type stall struct {
	patience time.Duration // 0 is endless

	mu        sync.Mutex // guards the rest
	blocked   bool       // by an alarm, during which no answer is due
	unblocked time.Time
	cause     error // once the link has been given up
}

func (s *stall) setBlocked(blocked bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.blocked, s.unblocked = blocked, time.Now()
}

func (s *stall) err() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.cause
}

// check returns how much longer an answer may take, which is 0 once it has set the cause.
func (s *stall) check(what string, since time.Time, largestWrite int) (left time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.blocked {
		return s.patience
	}
	waited := min(time.Since(since), time.Since(s.unblocked))
	if left := s.patience - waited + time.Duration(largestWrite/slowestLink)*time.Second; left > 0 {
		return left
	}
	if s.cause == nil {
		s.cause = fmt.Errorf("the broker has not answered %s for %v: look for a quorum queue or a node without its majority, or raise StallTimeout",
			what, waited.Round(100*time.Millisecond))
	}
	return 0
}

// next returns the patience for the link after this one. It doubles while new links do not help,
// since each costs resends and redeliveries, and returns to first once a link has lasted.
func (s *stall) next(first, lasted time.Duration) time.Duration {
	switch {
	case lasted/3 >= s.patience:
		return first
	case s.err() != nil && s.patience/mostPatience < first:
		return 2 * s.patience
	}
	return s.patience
}

// Patience returns how long the link waits for an answer, or 0 for ever.
func (l *Link) Patience() time.Duration { return l.stall.patience }

// Owes tells the link that the broker has owed an answer to what since then. If that is too
// long, it ends the link. Otherwise it returns how long it can still wait, or 0 for ever.
func (l *Link) Owes(what string, since time.Time) (left time.Duration) {
	if l.stall.patience == 0 || !l.Alive() {
		return 0
	}
	if left = l.stall.check(what, since, l.wire.largestWrite()); left == 0 {
		l.kill()
	}
	return left
}

// Ask runs a synchronous call, and frees it by ending the link if the broker does not answer.
func (l *Link) Ask(what string, call func() error) error {
	if l.stall.patience == 0 {
		return call()
	}
	since, answered := time.Now(), make(chan struct{})
	watchdog := time.AfterFunc(l.stall.patience, func() {
		for left := l.Owes(what, since); left > 0; left = l.Owes(what, since) {
			select {
			case <-answered:
				return
			case <-time.After(left):
			}
		}
	})
	defer close(answered)
	defer watchdog.Stop()
	return call()
}
