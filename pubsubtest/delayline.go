package pubsubtest

import (
	"context"
	"slices"
	"sync"
	"time"
)

// maxDelayed bounds the bytes in a delayLine, so that a reader who stops still holds up the writer.
const maxDelayed = 32 << 20

// delayLine hands chunks to write in order, each after its own delay, without making the sender wait that long.
// One goroutine sends.
type delayLine struct {
	ctx   context.Context
	write func([]byte) bool // false: the receiver has gone

	mu      sync.Mutex // guards the fields below
	changed sync.Cond
	queue   []delayedChunk // drain runs while there are any; the first may be in write
	bytes   int
	failed  bool
}

type delayedChunk struct {
	data []byte
	due  time.Time
}

func newDelayLine(ctx context.Context, write func([]byte) bool) *delayLine {
	d := &delayLine{ctx: ctx, write: write}
	d.changed.L = &d.mu
	return d
}

// send reports false once a write has failed. Without a delay it writes in place, with no copy and no goroutine.
func (d *delayLine) send(data []byte, delay time.Duration) bool {
	if delay <= 0 {
		return d.flush() && d.write(data)
	}
	chunk := delayedChunk{data: slices.Clone(data), due: time.Now().Add(delay)}
	d.mu.Lock()
	defer d.mu.Unlock()
	for d.bytes >= maxDelayed {
		d.changed.Wait()
	}
	if d.failed {
		return false
	}
	d.queue, d.bytes = append(d.queue, chunk), d.bytes+len(data)
	if len(d.queue) == 1 {
		go d.drain(chunk)
	}
	return true
}

// flush waits until the line is empty, and reports whether all of it was written.
func (d *delayLine) flush() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	for len(d.queue) > 0 {
		d.changed.Wait()
	}
	return !d.failed
}

func (d *delayLine) drain(chunk delayedChunk) {
	for more := true; more; {
		if wait := time.Until(chunk.due); wait > 0 {
			select {
			case <-time.After(wait):
			case <-d.ctx.Done():
			}
		}
		chunk, more = d.next(d.ctx.Err() == nil && d.write(chunk.data))
	}
}

// next removes the first chunk, or all of them if it was not written, and returns the one after.
func (d *delayLine) next(written bool) (delayedChunk, bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	defer d.changed.Broadcast()
	if !written || len(d.queue) == 1 {
		d.queue, d.bytes, d.failed = nil, 0, !written
		return delayedChunk{}, false
	}
	d.bytes -= len(d.queue[0].data)
	d.queue[0], d.queue = delayedChunk{}, d.queue[1:]
	return d.queue[0], true
}
