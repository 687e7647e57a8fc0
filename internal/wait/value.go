// Package wait holds the ways in which the library's goroutines wait for each
// other. Every one of them can be ended by a context.
package wait

import (
	"context"
	"sync"
)

// Value is state that others can wait on. Waiters test the state itself and
// not a stream of changes, so none can miss an update. The zero Value is ready
// to use.
type Value[T any] struct {
	mu      sync.Mutex // guards both fields
	value   T
	changed chan struct{} // made on demand, closed by the next Update
}

// Load returns the current state.
func (v *Value[T]) Load() T {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.value
}

// Watch returns the current state and a channel that the next Update closes.
func (v *Value[T]) Watch() (T, <-chan struct{}) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.changed == nil {
		v.changed = make(chan struct{})
	}
	return v.value, v.changed
}

// Update applies change, which must not block, and returns the new state.
func (v *Value[T]) Update(change func(*T)) T {
	v.mu.Lock()
	defer v.mu.Unlock()
	change(&v.value)
	if v.changed != nil {
		close(v.changed)
		v.changed = nil
	}
	return v.value
}

// Until waits for a state that satisfies ok. If ctx ends first, it returns the
// last state seen and the context's error.
func (v *Value[T]) Until(ctx context.Context, ok func(T) bool) (T, error) {
	for {
		value, changed := v.Watch()
		if ok(value) {
			return value, nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return value, ctx.Err()
		}
	}
}
