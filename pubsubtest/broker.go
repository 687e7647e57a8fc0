package pubsubtest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"github.com/pubsub/pubsub/internal/proc"
)

// startTimeout bounds a start whatever its context, generously enough for a loaded machine.
const startTimeout = 2 * time.Minute

// Broker is a throwaway RabbitMQ node. It is safe for concurrent use.
type Broker struct {
	net     *network
	box     *proc.Sandbox
	name    string
	tlsAddr string
	version string

	mu      sync.Mutex // guards the fields below
	process *proc.Process
	closed  bool
}

// StartBroker starts a node and waits until it serves clients. The context bounds the start, not the node's life.
// The caller must Close it.
func StartBroker(ctx context.Context, opts BrokerOptions) (*Broker, error) {
	c, err := StartCluster(ctx, 1, opts)
	if err != nil {
		return nil, err
	}
	return c.Nodes[0], nil
}

func startNode(ctx context.Context, n *network, opts BrokerOptions, seed *Broker) (*Broker, error) {
	box, err := proc.NewSandbox("rabbitmq", nodePorts)
	if err != nil {
		return nil, err
	}
	n.users.Add(1)
	b := &Broker{net: n, box: box, name: fmt.Sprintf("pubsub%d@localhost", box.Ports[amqpPort])}

	if err = b.configure(opts, seed); err == nil {
		err = b.start(ctx)
	}
	if err == nil {
		err = b.eval(ctx, &b.version, `list_to_binary(rabbit_misc:version())`)
	}
	if err != nil {
		return nil, errors.Join(err, b.Close())
	}
	return b, nil
}

// URI returns the address of the default virtual host, with the login guest.
func (b *Broker) URI() string { return "amqp://guest:guest@" + b.Addr() + "/" }

// Addr returns the host and port of the plain listener.
func (b *Broker) Addr() string { return proc.Addr(b.box.Ports[amqpPort]) }

// TLSURI is like URI for the TLS listener, or "" if there is none.
func (b *Broker) TLSURI() string {
	if b.tlsAddr == "" {
		return ""
	}
	return "amqps://guest:guest@" + b.tlsAddr + "/"
}

// Name returns the Erlang node name, as QueueInfo.Leader gives it.
func (b *Broker) Name() string { return b.name }

// Version returns RabbitMQ's version, such as "4.2.5".
func (b *Broker) Version() string { return b.version }

// PID returns the process id of the Erlang VM, or 0 while the node is down.
func (b *Broker) PID() int {
	if p := b.current(); p.Running() {
		return p.PID()
	}
	return 0
}

// Log returns what the node has logged since it first started.
func (b *Broker) Log() (string, error) {
	log, err := os.ReadFile(b.path("node.log"))
	return string(log), b.wrap("read log", err)
}

// Start brings a stopped or killed node back, with the same data and ports, and waits until it serves clients. If ctx
// ends first, the node is down again. A cluster's node may wait for its peers: see Cluster.Start.
func (b *Broker) Start(ctx context.Context) error { return b.wrap("start", b.start(ctx)) }

func (b *Broker) start(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	p, err := b.spawn()
	if err != nil {
		return err
	}
	return p.Await(ctx, func(ctx context.Context) error {
		if err := proc.Listening(ctx, b.Addr()); err != nil {
			return err
		}
		return b.eval(ctx, nil, `true = rabbit:is_running()`)
	})
}

func (b *Broker) spawn() (p *proc.Process, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed {
		return nil, errors.New("it is closed")
	}
	if !b.process.Running() {
		b.process, err = proc.Start(proc.Command{
			Path: filepath.Join(b.net.sbin, "rabbitmq-server"),
			Env:  b.env(),
			Dir:  b.box.Dir,
			Log:  b.path("node.log"),
		})
	}
	return b.process, err
}

// Stop shuts the node down gracefully and keeps its data. If ctx ends first, the node is killed and Stop returns the
// context's error. Stopping a node that is down does nothing.
func (b *Broker) Stop(ctx context.Context) error {
	return b.wrap("stop", b.current().Stop(ctx, syscall.SIGTERM))
}

// Kill ends the node as kill -9 does, waits until it has gone, and keeps its data.
func (b *Broker) Kill() error { return b.wrap("kill", b.current().Kill()) }

// Restart is Stop and then Start.
func (b *Broker) Restart(ctx context.Context) error {
	if err := b.Stop(ctx); err != nil {
		return err
	}
	return b.Start(ctx)
}

// Close kills the node and removes its data. It is idempotent.
func (b *Broker) Close() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed {
		return nil
	}
	b.closed = true
	return b.wrap("close", errors.Join(b.process.Kill(), b.box.Close(), b.net.release()))
}

// Ctl runs rabbitmqctl against the node and returns its output. A call costs about a second of processor time, so
// prefer the typed methods where they serve.
func (b *Broker) Ctl(ctx context.Context, args ...string) (string, error) {
	// A file and a process group, not a pipe and one process: the script's child does the work.
	out, err := os.CreateTemp(b.box.Dir, "ctl-")
	if err != nil {
		return "", b.wrap("rabbitmqctl", err)
	}
	out.Close()
	defer os.Remove(out.Name())

	runErr := proc.Run(ctx, proc.Command{
		Path: filepath.Join(b.net.sbin, "rabbitmqctl"),
		Args: args,
		Env:  append(b.env(), "ELIXIR_ERL_OPTIONS=+fnu", "ERL_ZFLAGS=+fnu"), // UTF-8 in any locale, and no warning
		Dir:  b.box.Dir,
		Log:  out.Name(),
	})
	text, err := os.ReadFile(out.Name())
	return string(text), b.wrap("ctl", errors.Join(runErr, err))
}

func (b *Broker) current() *proc.Process {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.process
}

func (b *Broker) wrap(op string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("pubsubtest: broker %s: %s: %w", b.name, op, err)
}
