package proc

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"strconv"
	"sync"
)

// Ports come from below the range that systems use for outgoing connections and for port 0, so that nothing takes one
// by chance while its server is down.
const (
	firstPort    = 10000
	portCount    = 12000
	portAttempts = 1000
)

// Sandbox is what a server keeps across restarts: a private folder and reserved loopback ports.
type Sandbox struct {
	Dir   string
	Ports []int

	dog   *watchdog
	locks []net.PacketConn
	once  sync.Once
	err   error // Close's result
}

// NewSandbox makes a temporary folder, removed at the latest just after this program ends, and reserves ports.
func NewSandbox(name string, ports int) (*Sandbox, error) {
	dir, err := os.MkdirTemp("", "pubsub-"+name+"-")
	if err != nil {
		return nil, err
	}
	s := &Sandbox{Dir: dir}
	// The pause lets the server's own watchdog end it first.
	if s.dog, err = startWatchdog(`[ "$released" ] || { sleep 2; rm -rf -- "$1"; }`, dir); err != nil {
		return nil, errors.Join(err, os.Remove(dir))
	}
	for range ports {
		if err := s.reservePort(); err != nil {
			return nil, errors.Join(err, s.Close())
		}
	}
	return s, nil
}

// reservePort finds a free TCP port and holds the UDP port of the same number. That is a lock which every process
// using this package respects, which does not get in the server's way, and which cannot go stale.
func (s *Sandbox) reservePort() (err error) {
	for range portAttempts {
		port := firstPort + rand.IntN(portCount)
		var lock net.PacketConn
		if lock, err = net.ListenPacket("udp4", Addr(port)); err != nil {
			continue
		}
		// Dialling, unlike a trial listen, leaves no socket for a child forked meanwhile to hold open.
		if Listening(context.Background(), Addr(port)) == nil {
			lock.Close()
			err = errors.New("in use")
			continue
		}
		s.Ports, s.locks = append(s.Ports, port), append(s.locks, lock)
		return nil
	}
	return fmt.Errorf("no free loopback port in %d attempts: %w", portAttempts, err)
}

// Close removes the folder and frees the ports. It is idempotent.
func (s *Sandbox) Close() error {
	s.once.Do(func() {
		s.err = os.RemoveAll(s.Dir)
		s.dog.release()
		for _, lock := range s.locks {
			lock.Close()
		}
	})
	return s.err
}

// Addr returns the loopback address of port.
func Addr(port int) string { return "127.0.0.1:" + strconv.Itoa(port) }

// Listening returns nil if addr accepts a TCP connection.
func Listening(ctx context.Context, addr string) error {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
	if err != nil {
		return err
	}
	return conn.Close()
}
