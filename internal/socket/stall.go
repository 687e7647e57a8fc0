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
	// slowestLink, in bytes a second, turns the bytes that an answer may be behind into extra patience.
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
	cause     error     // once the link has been given up
	began     time.Time // the wait that it was given up for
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

// left returns how much longer an answer may take. It may be behind the link's largest write,
// and behind what has been read while it was awaited.
func (s *stall) left(since time.Time, largestWrite, read int64) time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.blocked {
		return s.patience
	}
	transfer := func(bytes int64) time.Duration { return time.Duration(bytes/slowestLink) * time.Second }
	allowed := s.patience + transfer(largestWrite) + min(transfer(read), mostPatience*s.patience)
	return max(0, allowed-min(time.Since(since), time.Since(s.unblocked)))
}

func (s *stall) giveUp(what string, since time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.cause == nil {
		s.began = since
		s.cause = fmt.Errorf("the broker has not answered %s for %v: look for a quorum queue or a node without its majority, or raise StallTimeout",
			what, time.Since(since).Round(100*time.Millisecond))
	}
}

// next returns the patience for the link after this one. It doubles while new links do not help,
// since each costs resends and redeliveries, and returns to first once a link has worked for a while.
func (s *stall) next(first time.Duration, born time.Time) time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	worked := time.Since(born)
	if s.cause != nil {
		worked = s.began.Sub(born)
	}
	switch {
	case worked >= 2*s.patience:
		return first
	case s.cause != nil:
		return min(2*s.patience, mostPatience*first)
	}
	return s.patience
}

// Patience returns how long the link waits for an answer, or 0 for ever.
func (l *Link) Patience() time.Duration { return l.stall.patience }

// Blocked reports whether the broker's last word was that it has stopped reading, for an alarm.
func (l *Link) Blocked() bool {
	l.stall.mu.Lock()
	defer l.stall.mu.Unlock()
	return l.stall.blocked
}

// GiveUp ends the link, because what has had no answer since then. It does not block.
func (l *Link) GiveUp(what string, since time.Time) {
	l.stall.giveUp(what, since)
	go l.kill() // closing a user's own kind of connection can take time
}

// Owes tells the link that the broker has owed an answer to what since then, and gives up
// if that is too long.
func (l *Link) Owes(what string, since time.Time) { l.owes(what, since, 0) }

// owes returns when to look again, or 0 for never.
func (l *Link) owes(what string, since time.Time, read int64) (left time.Duration) {
	if l.stall.patience == 0 || !l.Alive() {
		return 0
	}
	if left = l.stall.left(since, l.wire.largestWrite(), read); left == 0 {
		l.GiveUp(what, since)
	}
	return left
}

// Ask runs a synchronous call, and frees it by ending the link if the broker does not answer.
func (l *Link) Ask(what string, call func() error) error {
	if l.stall.patience == 0 {
		return call()
	}
	since, read, answered := time.Now(), l.wire.received.Load(), make(chan struct{})
	watchdog := time.AfterFunc(l.stall.patience, func() {
		for {
			left := l.owes(what, since, l.wire.received.Load()-read)
			if left == 0 {
				return
			}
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
