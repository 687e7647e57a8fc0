package socket

import (
	"errors"
	"io"
	"net"
	"testing"
)

func TestCorkedWritesLeaveAsOne(t *testing.T) {
	near, far := net.Pipe() // each Read gets at most one Write
	w := newWire(near, near)
	defer w.Close()
	w.cork()
	for _, part := range []string{"a", "b", "c"} {
		_, _ = io.WriteString(w, part)
	}
	go w.uncork() //nolint:errcheck // the read below shows the outcome
	buf := make([]byte, 16)
	if n, err := far.Read(buf); string(buf[:n]) != "abc" {
		t.Fatalf("read %q, %v", buf[:n], err)
	}
}

func TestWritesNeverBlockAndCloseFreesAStuckFlush(t *testing.T) {
	near, far := net.Pipe() // nobody reads
	defer far.Close()
	w := newWire(near, near)
	for range 100 {
		if _, err := w.Write(make([]byte, 1024)); err != nil {
			t.Fatal(err)
		}
	}
	w.cork()
	flushed := make(chan error)
	go func() { flushed <- w.uncork() }()
	_ = w.Close()
	if err := <-flushed; !errors.Is(err, net.ErrClosed) {
		t.Fatal(err)
	}
}
