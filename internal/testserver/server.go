// Package testserver starts throwaway Redis, PostgreSQL and MariaDB servers on loopback ports, for tests. No process or
// folder outlives the program that started it.
//
// A server's programs are taken from the folder that PUBSUB_REDIS_HOME, PUBSUB_POSTGRES_HOME or PUBSUB_MARIADB_HOME
// names; otherwise from the checkout's .tools folder, PATH or the usual places, in that order.
package testserver

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/pubsub/pubsub/internal/proc"
)

const (
	// startTimeout bounds a start whatever its context, generously enough for a loaded machine.
	startTimeout = 2 * time.Minute
	probeTimeout = 5 * time.Second
	closeTimeout = 10 * time.Second
)

// Server is a throwaway server. What it has acknowledged survives Kill. It is safe for concurrent use.
type Server struct {
	kind    string
	box     *proc.Sandbox
	dsn     string
	command proc.Command
	ready   func(context.Context) error

	mu      sync.Mutex // guards the fields below
	process *proc.Process
	closed  bool
}

// launch makes a sandbox, lets prepare fill in the server, and starts it.
func launch(ctx context.Context, kind string, ports int, prepare func(context.Context, *Server) error) (*Server, error) {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()

	s := &Server{kind: kind}
	var err error
	if s.box, err = proc.NewSandbox(kind, ports); err != nil {
		return nil, s.wrap(err)
	}
	s.command = proc.Command{Dir: s.box.Dir, Log: s.path("server.log")}
	if err = s.wrap(prepare(ctx, s)); err == nil {
		err = s.Start(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// Addr returns the server's host and port.
func (s *Server) Addr() string { return proc.Addr(s.box.Ports[0]) }

// DSN returns what the usual driver needs to connect: a URL for go-redis or pgx, or a DSN for go-sql-driver/mysql.
// The database that it names exists, and its login may create others.
func (s *Server) DSN() string { return s.dsn }

// Start brings a killed server back, with the same data and port, and waits until it serves clients.
func (s *Server) Start(ctx context.Context) error { return s.await(ctx, s.ready) }

// await starts the server unless it is running, and waits for a condition.
func (s *Server) await(ctx context.Context, ready func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	p, err := s.spawn()
	if err != nil {
		return s.wrap(err)
	}
	return s.wrap(p.Await(ctx, ready))
}

func (s *Server) spawn() (p *proc.Process, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil, errors.New("the server is closed")
	}
	if !s.process.Running() {
		s.process, err = proc.Start(s.command)
	}
	return s.process, err
}

// Kill crashes the server and its connections, waits until it has gone, and keeps its data.
func (s *Server) Kill() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.wrap(s.crash())
}

// crash needs mu.
func (s *Server) crash() error {
	if !s.command.QuitFirst {
		return s.process.Kill()
	}
	// To PostgreSQL, SIGQUIT is a crash of all its processes, with recovery at the next start. SIGKILL would end only
	// the first, leaving the sessions running and the shared memory allocated.
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	return s.process.Stop(ctx, syscall.SIGQUIT)
}

// Close kills the server and removes its data. It is idempotent.
func (s *Server) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	return s.wrap(errors.Join(s.crash(), s.box.Close()))
}

func (s *Server) path(name string) string { return filepath.Join(s.box.Dir, name) }

func (s *Server) wrap(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("testserver: %s: %w", s.kind, err)
}

// find returns every installed copy of the named programs, the preferred one first.
func (s *Server) find(usualPlaces []string, names ...string) ([]string, error) {
	env := "PUBSUB_" + strings.ToUpper(s.kind) + "_HOME"
	roots := slices.Concat(proc.Tools(s.kind), proc.Path(), proc.Glob(usualPlaces...))
	cure := "run `make setup`, or set " + env
	if home := os.Getenv(env); home != "" {
		roots, cure = []string{home}, fmt.Sprintf("%s=%q does not hold it", env, home)
	}
	var paths []string
	for _, name := range names {
		paths = append(paths, name, "bin/"+name, "sbin/"+name, "libexec/"+name)
	}
	found := proc.Find(roots, paths...)
	if len(found) == 0 {
		return nil, fmt.Errorf("%s is not installed: %s", names[0], cure)
	}
	return found, nil
}

// exchange connects to the server, sends request, and lets read take the answer.
func (s *Server) exchange(ctx context.Context, request string, read func(io.Reader) error) error {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", s.Addr())
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, func() { conn.Close() })()

	if _, err := io.WriteString(conn, request); err != nil {
		return err
	}
	return read(conn)
}

// expectByte is an exchange whose answer must have want at the given offset.
func (s *Server) expectByte(ctx context.Context, request string, offset int, want byte) error {
	return s.exchange(ctx, request, func(r io.Reader) error {
		answer := make([]byte, offset+1)
		if _, err := io.ReadFull(r, answer); err != nil {
			return err
		}
		if answer[offset] != want {
			return fmt.Errorf("not ready: it answers %q", answer)
		}
		return nil
	})
}
