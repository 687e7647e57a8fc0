package pubsubtest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// Direction says which way bytes travel through a Proxy.
type Direction int

// The directions. The zero value is both.
const (
	BothWays Direction = iota
	ToBroker
	ToClient
)

func (d Direction) covers(way Direction) bool { return d == BothWays || d == way }

// Proxy forwards TCP connections from a loopback port to a broker, and injects faults. It keeps back-pressure, and
// passes TLS through untouched. It is safe for concurrent use.
type Proxy struct {
	uri      string
	target   string
	listener net.Listener
	wg       sync.WaitGroup
	delay    atomic.Int64                  // nanoseconds
	hole     atomic.Pointer[chan struct{}] // set during a black hole, and closed at its end
	armed    atomic.Bool                   // whether triggers has any, for the hot path

	mu       sync.Mutex // guards the fields below
	links    map[*link]struct{}
	triggers []*armedTrigger
	accepted int
	refusing bool
	closed   bool
}

// StartProxy starts a proxy to the broker at an amqp:// or amqps:// URI. The caller must Close it.
func StartProxy(uri string) (*Proxy, error) {
	u, err := url.Parse(uri)
	if err != nil {
		return nil, errors.New("pubsubtest: proxy: the URI is malformed") // err would quote the password
	}
	defaultPort, ok := map[string]string{"amqp": "5672", "amqps": "5671"}[u.Scheme]
	if !ok || u.Hostname() == "" {
		return nil, errors.New("pubsubtest: proxy: the URI must start with amqp:// or amqps:// and name a host")
	}
	listener, err := net.Listen("tcp4", "127.0.0.1:0")
	if err != nil {
		return nil, fmt.Errorf("pubsubtest: proxy: %w", err)
	}
	p := &Proxy{
		target:   net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), defaultPort)),
		listener: listener,
		links:    map[*link]struct{}{},
	}
	u.Host = p.Addr()
	p.uri = u.String()
	p.wg.Go(p.accept)
	return p, nil
}

// URI returns the broker's URI with the proxy's address in it.
func (p *Proxy) URI() string { return p.uri }

// Addr returns the proxy's host and port.
func (p *Proxy) Addr() string { return p.listener.Addr().String() }

// Accepted returns how many connections clients have made, refused ones included.
func (p *Proxy) Accepted() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.accepted
}

// Open returns how many connections the proxy holds now.
func (p *Proxy) Open() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.links)
}

// Cut closes all current connections, on both sides. New ones are not affected.
func (p *Proxy) Cut() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cutAll()
}

// Drop silently discards what current connections carry, in the given directions or by default in both, until they are
// cut or an end closes them. Restore does not mend them, since bytes are missing. New connections are not affected.
func (p *Proxy) Drop(directions ...Direction) {
	if len(directions) == 0 {
		directions = []Direction{BothWays}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for l := range p.links {
		for _, d := range directions {
			l.drop(d)
		}
	}
}

// BlackHole acts as a network partition until Restore: current and new connections stay open, nothing passes, not even
// a close, and writers block once their buffers are full. As with TCP, what was held back arrives after Restore, unless
// the connection is cut first.
func (p *Proxy) BlackHole() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.refusing = false
	p.hole.CompareAndSwap(nil, new(make(chan struct{})))
}

// Refuse cuts all current connections, and closes new ones at once, until Restore.
func (p *Proxy) Refuse() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.refusing = true
	p.cutAll()
}

// Restore ends Refuse and BlackHole. The delay and any waiting triggers stay.
func (p *Proxy) Restore() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.refusing = false
	if hole := p.hole.Swap(nil); hole != nil {
		close(*hole)
	}
}

// SetDelay adds d of latency in each direction, so 2d to a round trip, on current and new connections. Up to 32 MiB can
// be under way in each direction of a connection. The default is 0.
func (p *Proxy) SetDelay(d time.Duration) { p.delay.Store(int64(d)) }

// CutOn cuts the next connection that carries the trigger's method, once. Other connections stay. The channel is closed
// when that has happened. Several triggers can wait at a time; none can see into TLS.
func (p *Proxy) CutOn(t Trigger) <-chan struct{} {
	a := &armedTrigger{Trigger: t, fired: make(chan struct{})}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.triggers = append(p.triggers, a)
	p.armed.Store(true)
	return a.fired
}

// Close cuts all connections and stops the proxy. It is idempotent.
func (p *Proxy) Close() error {
	p.mu.Lock()
	p.closed = true
	p.cutAll()
	p.mu.Unlock()

	err := p.listener.Close()
	p.wg.Wait()
	if errors.Is(err, net.ErrClosed) {
		return nil
	}
	return err
}

// cutAll needs mu.
func (p *Proxy) cutAll() {
	for l := range p.links {
		l.cut()
	}
	clear(p.links)
}

func (p *Proxy) accept() {
	for {
		client, err := p.listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(10 * time.Millisecond) // out of descriptors, for now
			continue
		}
		if l := p.admit(client.(*net.TCPConn)); l != nil {
			p.wg.Go(func() {
				l.run()
				p.mu.Lock()
				defer p.mu.Unlock()
				delete(p.links, l)
			})
		}
	}
}

// admit returns nil if it has refused the client.
func (p *Proxy) admit(client *net.TCPConn) *link {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.accepted++
	if p.refusing || p.closed {
		client.Close()
		return nil
	}
	l := &link{proxy: p, client: client}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	p.links[l] = struct{}{}
	return l
}

// claim disarms and returns the first trigger that this frame sets off, if any.
func (p *Proxy) claim(way Direction, m Method) *armedTrigger {
	if !p.armed.Load() {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for i, t := range p.triggers {
		if t.Method != m || !t.Direction.covers(way) {
			continue
		}
		if t.Skip > 0 {
			t.Skip--
			continue
		}
		p.triggers = slices.Delete(p.triggers, i, i+1)
		p.armed.Store(len(p.triggers) > 0)
		return t
	}
	return nil
}
