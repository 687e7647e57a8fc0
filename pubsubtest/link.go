package pubsubtest

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

const (
	readSize = 64 << 10
	// lingerTime is how long the receiver of a trigger's last bytes has to read them and close.
	lingerTime = time.Second
)

// link is one proxied connection.
type link struct {
	proxy   *Proxy
	client  *net.TCPConn
	ctx     context.Context // ends when the link is cut
	cancel  context.CancelFunc
	dropped [ToClient + 1]atomic.Bool // by direction
}

// run serves the link until both directions have ended.
func (l *link) run() {
	defer l.cut()
	if !l.passable() {
		return
	}
	conn, err := new(net.Dialer).DialContext(l.ctx, "tcp", l.proxy.target)
	if err != nil {
		return
	}
	broker := conn.(*net.TCPConn)
	context.AfterFunc(l.ctx, func() { broker.Close() })

	var wg sync.WaitGroup
	wg.Go(func() { l.pump(ToBroker, l.client, broker) })
	l.pump(ToClient, broker, l.client)
	wg.Wait()
}

func (l *link) cut() {
	l.cancel()
	l.client.Close()
}

func (l *link) drop(d Direction) {
	for _, way := range []Direction{ToBroker, ToClient} {
		if d.covers(way) {
			l.dropped[way].Store(true)
		}
	}
}

// passable waits out a black hole, and reports whether the link is still uncut.
func (l *link) passable() bool {
	if hole := l.proxy.hole.Load(); hole != nil {
		select {
		case <-*hole:
		case <-l.ctx.Done():
		}
	}
	return l.ctx.Err() == nil
}

// pump carries one direction. It ends by closing only that direction, because closing a socket with unread bytes
// resets it, and the receiver could then miss the last ones sent.
func (l *link) pump(way Direction, src, dst *net.TCPConn) {
	line := newDelayLine(l.ctx, func(data []byte) bool {
		if !l.passable() {
			return false
		}
		if len(data) == 0 {
			return true
		}
		_, err := dst.Write(data)
		return err == nil
	})
	scanner := frameScanner{claim: func(m Method) *armedTrigger { return l.proxy.claim(way, m) }}
	delay := func() time.Duration { return time.Duration(l.proxy.delay.Load()) }

	buf := make([]byte, readSize)
	for cut := false; !cut; {
		n, err := src.Read(buf)
		if err != nil {
			break
		}
		if l.dropped[way].Load() {
			continue
		}
		if n, cut = scanner.scan(buf[:n]); cut {
			l.drop(BothWays) // no answer may get back
		}
		if !line.send(buf[:n], delay()) {
			break
		}
	}
	line.send(nil, delay()) // the close, too, is delayed and waits out a black hole
	line.flush()
	_ = dst.CloseWrite() // it fails only if dst has gone already

	if t := scanner.trigger; t != nil {
		src.Close()
		_ = dst.SetReadDeadline(time.Now().Add(lingerTime))
		close(t.fired)
	}
}
