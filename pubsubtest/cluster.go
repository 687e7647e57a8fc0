package pubsubtest

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/samber/lo"
)

// Cluster is several throwaway nodes joined together. Each can be stopped, killed and started on its own.
type Cluster struct {
	Nodes []*Broker
}

// StartCluster starts n nodes with the same options and waits until all have joined. The caller must Close it.
func StartCluster(ctx context.Context, n int, opts BrokerOptions) (*Cluster, error) {
	if n < 1 {
		return nil, fmt.Errorf("pubsubtest: a cluster needs at least 1 node, not %d", n)
	}
	c := &Cluster{}
	if err := c.form(ctx, n, opts); err != nil {
		return nil, fmt.Errorf("pubsubtest: start RabbitMQ: %w", errors.Join(err, c.Close()))
	}
	return c, nil
}

// form starts one node at a time, because nodes that boot together can each found a cluster of their own.
func (c *Cluster) form(ctx context.Context, n int, opts BrokerOptions) (err error) {
	shared, err := startNetwork(ctx)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, shared.release()) }()

	for range n {
		b, err := startNode(ctx, shared, opts, lo.FirstOrEmpty(c.Nodes))
		if err != nil {
			return err
		}
		c.Nodes = append(c.Nodes, b)

		var members int
		if err := b.eval(ctx, &members, `length(rabbit_nodes:all())`); err != nil {
			return err
		}
		if members != len(c.Nodes) {
			return fmt.Errorf("node %s sees %d members, not %d", b.name, members, len(c.Nodes))
		}
	}
	return nil
}

// URIs returns every node's URI, in the order of Nodes.
func (c *Cluster) URIs() []string {
	return lo.Map(c.Nodes, func(b *Broker, _ int) string { return b.URI() })
}

// Node returns the node with the given name, such as a QueueInfo.Leader, or nil.
func (c *Cluster) Node(name string) *Broker {
	return lo.FindOrElse(c.Nodes, nil, func(b *Broker) bool { return b.name == name })
}

// Start brings back every node that is down, all at once. After most of a cluster has been down that is the only way,
// since each node waits for its peers.
func (c *Cluster) Start(ctx context.Context) error {
	return c.each(func(b *Broker) error { return b.Start(ctx) })
}

// Close kills every node and removes its data. It is idempotent.
func (c *Cluster) Close() error { return c.each((*Broker).Close) }

func (c *Cluster) each(do func(*Broker) error) error {
	errs := make([]error, len(c.Nodes))
	var wg sync.WaitGroup
	for i, b := range c.Nodes {
		wg.Go(func() { errs[i] = do(b) })
	}
	wg.Wait()
	return errors.Join(errs...)
}
