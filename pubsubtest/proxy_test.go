package pubsubtest_test

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/pubsub/pubsub/pubsubtest"
)

// quiet is how long a test listens to be satisfied that nothing comes. Load cannot make such a check fail.
const quiet = 100 * time.Millisecond

// fixture is a proxy in front of a plain listener, so that a test holds both ends of each connection.
type fixture struct {
	*pubsubtest.Proxy
	tb       testing.TB
	listener net.Listener
}

func newFixture(tb testing.TB) fixture {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(tb, err)
	tb.Cleanup(func() { listener.Close() })
	return fixture{pubsubtest.NewProxy(tb, "amqp://"+listener.Addr().String()), tb, listener}
}

func (f fixture) keep(conn net.Conn, err error) net.Conn {
	check(f.tb, err)
	f.tb.Cleanup(func() { conn.Close() })
	return conn
}

func (f fixture) dial() net.Conn   { return f.keep(net.Dial("tcp", f.Addr())) }
func (f fixture) accept() net.Conn { return f.keep(f.listener.Accept()) }

func (f fixture) connect() (client, server net.Conn) { return f.dial(), f.accept() }

func send(t *testing.T, conn net.Conn, text string) {
	t.Helper()
	_, err := io.WriteString(conn, text)
	check(t, err)
}

func read(t *testing.T, conn net.Conn, size int, wait time.Duration) (string, error) {
	t.Helper()
	check(t, conn.SetReadDeadline(time.Now().Add(wait)))
	buf := make([]byte, size)
	n, err := io.ReadFull(conn, buf)
	return string(buf[:n]), err
}

func expect(t *testing.T, conn net.Conn, want string) {
	t.Helper()
	if got, err := read(t, conn, len(want), patience); got != want {
		t.Fatalf("read %.50q, %v; want %.50q", got, err, want)
	}
}

func expectSilence(t *testing.T, conn net.Conn) {
	t.Helper()
	if got, err := read(t, conn, 1, quiet); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("read %q, %v; want silence", got, err)
	}
}

func expectClosed(t *testing.T, conn net.Conn) {
	t.Helper()
	if got, err := read(t, conn, 1, patience); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("read %q, %v; want a closed connection", got, err)
	}
}

func TestProxyURIChangesOnlyTheAddress(t *testing.T) {
	p := pubsubtest.NewProxy(t, "amqps://me:p%40ss@127.0.0.1:1/a%2Fb?heartbeat=1")
	if want := "amqps://me:p%40ss@" + p.Addr() + "/a%2Fb?heartbeat=1"; p.URI() != want {
		t.Fatalf("got %q, want %q", p.URI(), want)
	}
}

func TestProxyRefusesBadURIsWithoutQuotingThem(t *testing.T) {
	for _, uri := range []string{"", "amqp://me:secret%zz@host", "http://me:secret@host", "amqp://me:secret@"} {
		if _, err := pubsubtest.StartProxy(uri); err == nil || strings.Contains(err.Error(), "secret") {
			t.Errorf("%q: got %v", uri, err)
		}
	}
}

func TestCutClosesCurrentConnectionsOnly(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	client, server := f.connect()
	f.Cut()
	expectClosed(t, client)
	expectClosed(t, server)

	client, server = f.connect()
	send(t, client, "last words")
	if f.Accepted() != 2 || f.Open() != 1 {
		t.Errorf("accepted %d, open %d", f.Accepted(), f.Open())
	}
	client.Close()
	expect(t, server, "last words")
	expectClosed(t, server)
	server.Close()
	eventually(t, "the proxy lets go", func() bool { return f.Open() == 0 })
}

func TestDropDiscardsTheChosenDirections(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	client, server := f.connect()
	f.Drop(pubsubtest.ToClient)
	send(t, server, "lost")
	send(t, client, "kept")
	expect(t, server, "kept")

	f.Drop()
	f.Restore()
	send(t, client, "lost")
	expectSilence(t, server)
	expectSilence(t, client)

	client, server = f.connect()
	send(t, client, "new")
	expect(t, server, "new")
}

func TestBlackHoleHoldsBytesAndClosesUntilRestored(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	client, server := f.connect()
	idleClient, idleServer := f.connect()
	f.BlackHole()
	send(t, client, "held")
	idleServer.Close()
	lateClient := f.dial()
	send(t, lateClient, "late")
	for _, conn := range []net.Conn{server, idleClient, lateClient} {
		expectSilence(t, conn)
	}

	f.Restore()
	expect(t, server, "held")
	expectClosed(t, idleClient)
	expect(t, f.accept(), "late")

	f.BlackHole()
	f.SetDelay(time.Hour)
	send(t, client, "never")
	check(t, f.Close())
	expectClosed(t, server)
}

func TestRefuseClosesConnectionsUntilRestored(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	client, _ := f.connect()
	f.Refuse()
	expectClosed(t, client)
	expectClosed(t, f.dial())

	f.Restore()
	client, server := f.connect()
	send(t, server, "back")
	expect(t, client, "back")
}

func TestDelayIsLatencyAndKeepsOrder(t *testing.T) {
	t.Parallel()
	// Were the delay paid for each read, these 256 reads or more would take longer than the test waits.
	const delay = 500 * time.Millisecond
	data := make([]byte, 16<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)

	f := newFixture(t)
	client, server := f.connect()
	f.SetDelay(delay)
	began := time.Now()
	send(t, client, "first")
	expect(t, server, "first")
	if took := time.Since(began); took < delay {
		t.Errorf("it arrived after %v", took)
	}

	go func() {
		_, _ = client.Write(data)
		f.SetDelay(0)
		_, _ = client.Write([]byte("last"))
	}()
	expect(t, server, string(data)+"last")
}

func TestProxyKeepsBackPressure(t *testing.T) {
	t.Parallel()
	for _, delay := range []time.Duration{0, time.Millisecond} {
		f := newFixture(t)
		f.SetDelay(delay)
		client, _ := f.connect()
		megabyte := bytes.Repeat([]byte{'x'}, 1<<20)
		for written := 0; ; written++ {
			check(t, client.SetWriteDeadline(time.Now().Add(3*quiet)))
			if _, err := client.Write(megabyte); errors.Is(err, os.ErrDeadlineExceeded) {
				break
			}
			if written > 200 {
				t.Fatalf("with a delay of %v, %d MiB went in while nobody read", delay, written)
			}
		}
	}
}

func BenchmarkProxyThroughput(b *testing.B) {
	for _, delay := range []time.Duration{0, 10 * time.Millisecond} {
		b.Run(delay.String(), func(b *testing.B) {
			f := newFixture(b)
			f.SetDelay(delay)
			client, server := f.connect()
			go func() { _, _ = io.Copy(io.Discard, server) }()
			frame := append([]byte{3, 0, 1, 0, 0, 4, 0}, make([]byte, 1024+1)...)
			frames := bytes.Repeat(frame, 64)
			b.SetBytes(int64(len(frames)))
			for b.Loop() {
				_, err := client.Write(frames)
				check(b, err)
			}
		})
	}
}
