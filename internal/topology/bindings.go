package topology

import (
	"cmp"
	"maps"
	"slices"
	"sync"

	"github.com/samber/lo"
)

// bindingSet is the bindings that a consumer wants, and those that it no longer
// wants but that may still be on the broker. They have no Destination.
type bindingSet struct {
	mu       sync.Mutex // guards all
	wanted   map[string]rankedBinding
	unwanted map[string]Binding
	added    uint64
}

type rankedBinding struct {
	Binding
	rank uint64
}

func newBindingSet(bindings []Binding) *bindingSet {
	s := &bindingSet{wanted: map[string]rankedBinding{}, unwanted: map[string]Binding{}}
	s.commit(bindings, nil)
	return s
}

// list returns the wanted bindings in the order in which they were added.
func (s *bindingSet) list() []Binding {
	s.mu.Lock()
	ranked := lo.Values(s.wanted)
	s.mu.Unlock()
	slices.SortFunc(ranked, func(a, b rankedBinding) int { return cmp.Compare(a.rank, b.rank) })
	return lo.Map(ranked, func(b rankedBinding, _ int) Binding { return b.Binding })
}

func (s *bindingSet) leftovers() []Binding {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.unwanted))
}

// stored returns b as it was first given. To the broker, arguments that differ
// only in the width of an integer make another binding.
func (s *bindingSet) stored(b Binding) (stored Binding, wanted bool) {
	id := b.ID()
	s.mu.Lock()
	defer s.mu.Unlock()
	if known, ok := s.wanted[id]; ok {
		return known.Binding, true
	}
	return lo.ValueOr(s.unwanted, id, b), false
}

// diff returns what to add and remove to want exactly the given bindings.
func (s *bindingSet) diff(bindings []Binding) (add, remove []Binding) {
	given := make(map[string]bool, len(bindings))
	for _, b := range bindings {
		if id := b.ID(); !given[id] {
			given[id] = true
			if stored, wanted := s.stored(b); !wanted {
				add = append(add, stored)
			}
		}
	}
	return add, lo.Reject(s.list(), func(b Binding, _ int) bool { return given[b.ID()] })
}

func (s *bindingSet) commit(add, remove []Binding) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, b := range remove {
		id := b.ID()
		delete(s.wanted, id)
		s.unwanted[id] = b
	}
	for _, b := range add {
		id := b.ID()
		delete(s.unwanted, id)
		if _, known := s.wanted[id]; !known {
			s.added++
			s.wanted[id] = rankedBinding{b, s.added}
		}
	}
}

// gone records that unwanted bindings are no longer on the broker.
func (s *bindingSet) gone(bindings []Binding) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, b := range bindings {
		delete(s.unwanted, b.ID())
	}
}
