package socket

import (
	"bufio"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// readBuffer is larger than the driver's 4 KiB, to save system calls.
	readBuffer = 64 << 10
	// keptBuffer is the largest write buffer that outlives its flush.
	keptBuffer = 4 << 20
)

// wire stands between the driver and the network.
//
// Its Write only appends to a buffer, so no driver call can hang on a full
// socket while holding the driver's locks or reading a caller's message. Those
// who write in bulk cork the wire, and wait for the network when they uncork
// it. That bounds the buffer, and merges their frames into one system call.
//
// It has no SetReadDeadline on purpose: given one, the driver wakes a second
// goroutine for every frame. The wire sets the deadline once per system call.
type wire struct {
	conn     net.Conn // TLS, if there is any
	raw      net.Conn // closing it frees whatever is stuck
	reader   *bufio.Reader
	failed   atomic.Bool
	received atomic.Int64 // bytes
	silence  atomic.Int64 // the longest wait for a byte, as a Duration; 0 is no limit

	mu          sync.Mutex // guards the rest
	flushed     sync.Cond
	buf, spare  []byte
	corks       int
	largest     int // of the writes to conn
	flushing    bool
	err         error
	networkDown bool // err came from the network, not from Close
}

func newWire(conn, raw net.Conn) *wire {
	w := &wire{conn: conn, raw: raw}
	w.flushed.L = &w.mu
	w.reader = bufio.NewReaderSize(readFunc(w.receive), readBuffer)
	return w
}

type readFunc func([]byte) (int, error)

func (f readFunc) Read(p []byte) (int, error) { return f(p) }

func (w *wire) Read(p []byte) (int, error) { return w.reader.Read(p) }

func (w *wire) receive(p []byte) (int, error) {
	w.extendDeadline()
	n, err := w.conn.Read(p)
	w.received.Add(int64(n))
	if err != nil {
		w.fail(err, true)
	}
	return n, err
}

// limitSilence fails the wire when nothing arrives for d.
func (w *wire) limitSilence(d time.Duration) {
	w.silence.Store(int64(d))
	w.extendDeadline() // a read is already waiting
}

func (w *wire) extendDeadline() {
	if d := time.Duration(w.silence.Load()); d > 0 {
		_ = w.conn.SetReadDeadline(time.Now().Add(d)) // on a closed conn, the read reports it
	}
}

func (w *wire) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.err != nil {
		return 0, w.err
	}
	w.buf = append(w.buf, p...)
	if w.corks == 0 && !w.flushing {
		w.flushing = true
		go func() {
			w.mu.Lock()
			defer w.mu.Unlock()
			w.flush()
		}()
	}
	return len(p), nil
}

func (w *wire) cork() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.corks++
}

// uncork returns once the network has taken everything written so far.
func (w *wire) uncork() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.corks--
	for w.flushing {
		w.flushed.Wait()
	}
	w.flushing = true
	w.flush()
	return w.err
}

// flush is called by whoever set flushing. It releases mu while it writes.
func (w *wire) flush() {
	for len(w.buf) > 0 && w.err == nil {
		out := w.buf
		w.buf, w.spare, w.largest = w.spare, nil, max(w.largest, len(out))
		w.mu.Unlock()
		if _, err := w.conn.Write(out); err != nil {
			w.fail(err, true)
		}
		w.mu.Lock()
		if cap(out) <= keptBuffer {
			w.spare = out[:0]
		}
		if w.corks > 0 {
			break // whoever holds a cork flushes the rest
		}
	}
	w.flushing = false
	w.flushed.Broadcast()
}

func (w *wire) largestWrite() int64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	return int64(w.largest)
}

func (w *wire) Close() error {
	w.fail(net.ErrClosed, false)
	return nil
}

func (w *wire) fail(err error, network bool) {
	w.failed.Store(true)
	w.mu.Lock()
	if w.err == nil {
		w.err, w.networkDown = err, network
	}
	w.buf, w.spare = nil, nil
	w.mu.Unlock()
	_ = w.raw.Close() // not conn: closing TLS writes, and so can hang
}

// networkErr returns the I/O error that ended the wire, if one did.
func (w *wire) networkErr() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.networkDown {
		return w.err
	}
	return nil
}
