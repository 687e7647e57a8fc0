package redisstore_test

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/pubsub/pubsub/dedupe"
	"github.com/pubsub/pubsub/dedupe/dedupetest"
	"github.com/pubsub/pubsub/dedupe/redisstore"
	"github.com/pubsub/pubsub/internal/testserver"
)

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func startServer[S io.Closer](tb testing.TB, start func(context.Context) (S, error)) S {
	tb.Helper()
	if testing.Short() {
		tb.Skip("needs Redis")
	}
	server, err := start(tb.Context())
	check(tb, err)
	tb.Cleanup(func() { _ = server.Close() })
	return server
}

func connect(tb testing.TB, addrs ...string) redis.UniversalClient {
	tb.Helper()
	client := redis.NewUniversalClient(&redis.UniversalOptions{Addrs: addrs})
	tb.Cleanup(func() { _ = client.Close() })
	return client
}

func newGuard(tb testing.TB, client redis.Scripter) *dedupe.Guard {
	tb.Helper()
	g, err := dedupe.New(dedupe.Options{Store: redisstore.New(client), Logger: slog.New(slog.DiscardHandler)})
	check(tb, err)
	return g
}

func succeed(context.Context) error { return nil }

func TestRedisConforms(t *testing.T) {
	t.Parallel()
	dedupetest.TestStore(t, redisstore.New(connect(t, startServer(t, testserver.StartRedis).Addr())))
}

func TestRedisClusterConforms(t *testing.T) {
	t.Parallel()
	dedupetest.TestStore(t, redisstore.New(connect(t, startServer(t, testserver.StartRedisCluster).Addrs()...)))
}

// scriptCounter counts the scripts sent. The store can send nothing else.
type scriptCounter struct {
	redis.Scripter
	sent atomic.Int32
}

func (c *scriptCounter) Eval(ctx context.Context, script string, keys []string, args ...any) *redis.Cmd {
	c.sent.Add(1)
	return c.Scripter.Eval(ctx, script, keys, args...)
}

func (c *scriptCounter) EvalSha(ctx context.Context, sha string, keys []string, args ...any) *redis.Cmd {
	c.sent.Add(1)
	return c.Scripter.EvalSha(ctx, sha, keys, args...)
}

func TestWorkCostsTwoRoundTripsAndADuplicateOne(t *testing.T) {
	t.Parallel()
	client := &scriptCounter{Scripter: connect(t, startServer(t, testserver.StartRedis).Addr())}
	g := newGuard(t, client)
	check(t, g.Do(t.Context(), "loads the script", succeed))
	for _, want := range []int32{2, 1} {
		client.sent.Store(0)
		check(t, g.Do(t.Context(), "k", succeed))
		if got := client.sent.Load(); got != want {
			t.Errorf("%d round trips, want %d", got, want)
		}
	}
}

func TestKeysAreStoredAsDocumented(t *testing.T) {
	t.Parallel()
	client := connect(t, startServer(t, testserver.StartRedis).Addr())
	holds := func(prefix string, ttl time.Duration) {
		t.Helper()
		value, left := client.Get(t.Context(), "pubsub:dedupe:k").Val(), client.PTTL(t.Context(), "pubsub:dedupe:k").Val()
		if !strings.HasPrefix(value, prefix) || left > ttl || left < ttl/2 {
			t.Errorf("%q for %v, want %q for %v", value, left, prefix, ttl)
		}
	}
	check(t, newGuard(t, client).Do(t.Context(), "k", func(context.Context) error {
		holds("held:", 30*time.Second)
		return nil
	}))
	holds("done", 72*time.Hour)
}

func TestSomeoneElsesDataIsLeftAlone(t *testing.T) {
	t.Parallel()
	client := connect(t, startServer(t, testserver.StartRedis).Addr())
	check(t, client.Set(t.Context(), "pubsub:dedupe:k", "precious", 0).Err())
	err := newGuard(t, client).Do(t.Context(), "k", succeed)
	if !errors.Is(err, dedupe.ErrUnavailable) || !strings.Contains(err.Error(), "Prefix") {
		t.Errorf("got %v", err)
	}
	if got := client.Get(t.Context(), "pubsub:dedupe:k").Val(); got != "precious" {
		t.Errorf("the key holds %q", got)
	}
}

func TestWorkWaitsOutACrash(t *testing.T) {
	t.Parallel()
	server := startServer(t, testserver.StartRedis)
	g := newGuard(t, connect(t, server.Addr()))
	check(t, g.Do(t.Context(), "before", succeed))
	check(t, server.Kill())
	if err := g.Do(t.Context(), "during", succeed); !errors.Is(err, dedupe.ErrUnavailable) || g.Stats().Ran != 1 {
		t.Fatalf("got %v, %+v", err, g.Stats())
	}
	check(t, server.Start(t.Context()))
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	for g.Do(ctx, "during", succeed) != nil {
		check(t, ctx.Err())
	}
	check(t, g.Do(ctx, "before", succeed))
	if stats := g.Stats(); stats.Ran != 2 || stats.Duplicates != 1 {
		t.Errorf("stats %+v", stats)
	}
}

func TestSilentServerDoesNotHoldACallPastItsContext(t *testing.T) {
	t.Parallel()
	silent, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	check(t, err)
	defer func() { _ = silent.Close() }()
	client := redis.NewClient(&redis.Options{Addr: silent.Addr().String(), ReadTimeout: -1}) // waits for ever
	defer func() { _ = client.Close() }()
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if _, err := redisstore.New(client).Claim(ctx, "k", "a", time.Minute); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
}

func BenchmarkGuardInRedis(b *testing.B) {
	g := newGuard(b, connect(b, startServer(b, testserver.StartRedis).Addr()))
	for i := 0; b.Loop(); i++ {
		check(b, g.Do(b.Context(), strconv.Itoa(i), succeed))
	}
}
