package testserver

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
)

const (
	redisClusterNodes = 3
	redisSlots        = 16384
)

// StartRedis starts a Redis server. The context bounds the start, not the server's life. The caller must Close it.
func StartRedis(ctx context.Context) (*Server, error) { return startRedis(ctx, false) }

func startRedis(ctx context.Context, clustered bool) (*Server, error) {
	return launch(ctx, "redis", 2, func(_ context.Context, s *Server) error {
		found, err := s.find(nil, "redis-server", "valkey-server")
		if err != nil {
			return err
		}
		s.command.Path = found[0]
		// The log is written before each reply, so it survives a kill without fsync.
		s.command.Args = []string{
			"--bind", "127.0.0.1", "--port", strconv.Itoa(s.box.Ports[0]),
			"--save", "", "--appendonly", "yes", "--appendfsync", "no",
		}
		if clustered {
			s.command.Args = append(s.command.Args, "--cluster-enabled", "yes", "--cluster-port", strconv.Itoa(s.box.Ports[1]))
		}
		s.dsn = "redis://" + s.Addr()
		s.ready = func(ctx context.Context) error { return s.redis(ctx, "PING", "+PONG") }
		return nil
	})
}

// redis sends a command and checks that the reply contains want.
func (s *Server) redis(ctx context.Context, command, want string) error {
	return s.exchange(ctx, command+"\r\nQUIT\r\n", func(r io.Reader) error {
		reply, err := io.ReadAll(r)
		if err != nil {
			return err
		}
		// QUIT has a reply of its own.
		if text := strings.TrimSuffix(string(reply), "+OK\r\n"); !strings.Contains(text, want) {
			return fmt.Errorf("%s: got %q, not %q", command, text, want)
		}
		return nil
	})
}

// RedisCluster is a Redis Cluster of three masters without replicas.
type RedisCluster struct {
	Nodes []*Server
}

// StartRedisCluster starts a cluster, which needs Redis 7 or later, and waits until it serves every slot. The caller
// must Close it.
func StartRedisCluster(ctx context.Context) (*RedisCluster, error) {
	c := &RedisCluster{}
	if err := c.form(ctx); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

func (c *RedisCluster) form(ctx context.Context) error {
	for i := range redisClusterNodes {
		s, err := startRedis(ctx, true)
		if err != nil {
			return err
		}
		commands := []string{
			fmt.Sprintf("CLUSTER SET-CONFIG-EPOCH %d", i+1),
			fmt.Sprintf("CLUSTER ADDSLOTSRANGE %d %d", i*redisSlots/redisClusterNodes, (i+1)*redisSlots/redisClusterNodes-1),
		}
		for _, peer := range c.Nodes {
			commands = append(commands, fmt.Sprintf("CLUSTER MEET 127.0.0.1 %d %d", peer.box.Ports[0], peer.box.Ports[1]))
		}
		c.Nodes = append(c.Nodes, s)
		for _, command := range commands {
			if err := s.redis(ctx, command, "+OK"); err != nil {
				return s.wrap(err)
			}
		}
	}
	return c.Start(ctx)
}

// Addr returns the first node's host and port.
func (c *RedisCluster) Addr() string { return c.Nodes[0].Addr() }

// Addrs returns every node's host and port.
func (c *RedisCluster) Addrs() []string {
	addrs := make([]string, len(c.Nodes))
	for i, s := range c.Nodes {
		addrs[i] = s.Addr()
	}
	return addrs
}

// DSN returns a URL with every node, for go-redis's ParseClusterURL.
func (c *RedisCluster) DSN() string {
	return c.Nodes[0].DSN() + "?addr=" + strings.Join(c.Addrs()[1:], "&addr=")
}

// Start brings back the nodes that were killed, and waits until the cluster serves every slot.
func (c *RedisCluster) Start(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	if err := c.each(func(s *Server) error { return s.Start(ctx) }); err != nil {
		return err
	}
	return c.each(func(s *Server) error {
		return s.await(ctx, func(ctx context.Context) error { return s.redis(ctx, "CLUSTER INFO", "cluster_state:ok") })
	})
}

// Kill crashes every node and keeps its data.
func (c *RedisCluster) Kill() error { return c.each((*Server).Kill) }

// Close kills every node and removes its data. It is idempotent.
func (c *RedisCluster) Close() error { return c.each((*Server).Close) }

func (c *RedisCluster) each(do func(*Server) error) (err error) {
	for _, s := range c.Nodes {
		err = errors.Join(err, do(s))
	}
	return err
}
