package dedupe

import (
	"container/list"
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"sync"
	"time"
)

const defaultMaxKeys = 100_000

// digest stands for a key, so that every key takes the same room and no collation can merge two.
type digest [sha256.Size]byte

func digestOf(key string) digest { return sha256.Sum256([]byte(key)) }

// MemoryStore is a Store for the workers of one process. It forgets everything when the process
// ends. When it is full it forgets the key that has been done longest, but never a live claim.
type MemoryStore struct {
	maxKeys int

	mu      sync.Mutex // guards all that follows
	claims  map[digest]memoryClaim
	done    map[digest]*list.Element
	oldest  list.List // of memoryMarker, in order of completion
	evicted uint64
}

type memoryClaim struct {
	owner   string
	expires time.Time
}

type memoryMarker struct {
	key     digest
	expires time.Time
}

// NewMemoryStore returns a store of at most maxKeys keys, or of 100,000 if that is not positive.
func NewMemoryStore(maxKeys int) *MemoryStore {
	if maxKeys <= 0 {
		maxKeys = defaultMaxKeys
	}
	return &MemoryStore{maxKeys: maxKeys, claims: map[digest]memoryClaim{}, done: map[digest]*list.Element{}}
}

// Evicted returns how many keys were forgotten before their retention ended, for want of room.
func (s *MemoryStore) Evicted() uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.evicted
}

// Claim implements Store. It fails if live claims fill the store.
func (s *MemoryStore) Claim(_ context.Context, key, owner string, lease time.Duration) (State, error) {
	id := digestOf(key)
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.claim(id, owner, lease)
}

// Renew implements Store.
func (s *MemoryStore) Renew(_ context.Context, key, owner string, lease time.Duration) (bool, error) {
	id := digestOf(key)
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	if c := s.claims[id]; c.owner != owner || !c.expires.After(now) {
		return false, nil
	}
	s.claims[id] = memoryClaim{owner, now.Add(lease)}
	return true, nil
}

// Complete implements Store.
func (s *MemoryStore) Complete(_ context.Context, key, owner string, retention time.Duration) error {
	id := digestOf(key)
	s.mu.Lock()
	defer s.mu.Unlock()
	if state, err := s.claim(id, owner, retention); state != Yours {
		return err
	}
	s.done[id] = s.oldest.PushBack(memoryMarker{id, s.claims[id].expires})
	delete(s.claims, id)
	return nil
}

// Release implements Store.
func (s *MemoryStore) Release(_ context.Context, key, owner string) error {
	id := digestOf(key)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.claims[id].owner == owner {
		delete(s.claims, id)
	}
	return nil
}

func (s *MemoryStore) claim(id digest, owner string, lease time.Duration) (State, error) {
	now := time.Now()
	if e, ok := s.done[id]; ok {
		if markerOf(e).expires.After(now) {
			return Done, nil
		}
		s.forget(e)
	}
	c, claimed := s.claims[id]
	if c.owner != owner && c.expires.After(now) {
		return Busy, nil
	}
	if !claimed && !s.makeRoom(now) {
		return 0, fmt.Errorf("all %d keys of the memory store are being worked on: make it larger", s.maxKeys)
	}
	s.claims[id] = memoryClaim{owner, now.Add(lease)}
	return Yours, nil
}

// makeRoom drops what has expired, and then what it must to fit one more key.
func (s *MemoryStore) makeRoom(now time.Time) bool {
	for e := s.oldest.Front(); e != nil && !markerOf(e).expires.After(now); e = s.oldest.Front() {
		s.forget(e)
	}
	if len(s.claims)+len(s.done) < s.maxKeys {
		return true
	}
	if e := s.oldest.Front(); e != nil {
		s.forget(e)
		s.evicted++
		return true
	}
	maps.DeleteFunc(s.claims, func(_ digest, c memoryClaim) bool { return !c.expires.After(now) })
	return len(s.claims) < s.maxKeys
}

func (s *MemoryStore) forget(e *list.Element) {
	delete(s.done, markerOf(e).key)
	s.oldest.Remove(e)
}

func markerOf(e *list.Element) memoryMarker {
	marker, _ := e.Value.(memoryMarker)
	return marker
}
