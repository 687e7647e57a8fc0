package wait

import "sync/atomic"

const gateShut = 1 << 62

// Gate counts work in hand, and once shut admits no more.
type Gate struct {
	state atomic.Int64 // the count, plus gateShut
	empty chan struct{}
}

// NewGate returns an open, empty Gate.
func NewGate() *Gate { return &Gate{empty: make(chan struct{})} }

// Enter admits one piece of work, which must Leave. It reports false when the
// gate is shut.
func (g *Gate) Enter() bool {
	for {
		state := g.state.Load()
		if state&gateShut != 0 {
			return false
		}
		if g.state.CompareAndSwap(state, state+1) {
			return true
		}
	}
}

// Leave ends one piece of work.
func (g *Gate) Leave() {
	if g.state.Add(-1) == gateShut {
		close(g.empty)
	}
}

// Shut refuses new work. The channel is closed when the last piece has left.
func (g *Gate) Shut() <-chan struct{} {
	if g.state.Or(gateShut) == 0 {
		close(g.empty)
	}
	return g.empty
}

// IsShut reports whether Shut was called.
func (g *Gate) IsShut() bool { return g.state.Load()&gateShut != 0 }
