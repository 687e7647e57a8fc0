package pubsubtest

import (
	"context"
	"crypto/rand"
	"errors"
	"path/filepath"
	"strconv"
	"sync/atomic"

	"github.com/pubsub/pubsub/internal/proc"
)

// network is what the nodes of one cluster share: an installation, a cookie and a private Erlang port mapper (epmd).
type network struct {
	installation
	cookie string
	box    *proc.Sandbox
	epmd   *proc.Process
	users  atomic.Int32
}

// startNetwork returns a network with one user, the caller.
func startNetwork(ctx context.Context) (*network, error) {
	inst, err := findInstallation()
	if err != nil {
		return nil, err
	}
	box, err := proc.NewSandbox("epmd", 1)
	if err != nil {
		return nil, err
	}
	n := &network{installation: inst, cookie: rand.Text(), box: box}
	n.users.Store(1)

	n.epmd, err = proc.Start(proc.Command{
		Path: filepath.Join(inst.erlang, "epmd"),
		Args: []string{"-address", "127.0.0.1", "-port", strconv.Itoa(box.Ports[0])},
		Log:  filepath.Join(box.Dir, "epmd.log"),
	})
	if err == nil {
		err = n.epmd.Await(ctx, func(ctx context.Context) error { return proc.Listening(ctx, proc.Addr(box.Ports[0])) })
	}
	if err != nil {
		return nil, errors.Join(err, n.release())
	}
	return n, nil
}

// release ends the network with its last user.
func (n *network) release() error {
	if n.users.Add(-1) > 0 {
		return nil
	}
	return errors.Join(n.epmd.Kill(), n.box.Close())
}
