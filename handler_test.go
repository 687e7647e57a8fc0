package pubsub_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v4"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"
	"github.com/samber/mo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/pubsubtest"
)

// handle runs a handler until the returned function is called, which waits for it.
func handle(r *testkit.Rig, c *pubsub.Consumer, opts pubsub.HandleOptions, h pubsub.Handler) (stop func()) {
	return background(r, func(ctx context.Context) error { return c.Handle(ctx, h, opts) })
}

func background(r *testkit.Rig, run func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(r.T.Context())
	done := testkit.Go(func() error { return run(ctx) })
	return func() {
		cancel()
		r.Must(testkit.Receive(r.T, done))
	}
}

// causes returns the cause and attempts of each dead letter, by its body.
func causes(r *testkit.Rig, n int) map[string]string {
	r.AwaitCounts(r.Queue+".deadLetter", n, 0)
	return lo.Associate(r.Drain(r.Queue+".deadLetter"), func(d amqp.Delivery) (string, string) {
		return string(d.Body), fmt.Sprint(d.Headers["x-pubsub-dead-cause"], " after ", d.Headers["x-pubsub-dead-attempts"])
	})
}

func TestAHandlersResultSteersTheMessage(t *testing.T) {
	testkit.EachMode(t, func(t *testing.T, opts pubsub.ConsumerOptions) {
		r := testkit.Shared(t)
		opts.RetryStrategy = pubsub.NewConstantRetryStrategy(1, 10*ms)
		p, c := r.Pair(r.Connect(), opts)
		var mu sync.Mutex
		runs := map[string][]time.Time{}
		failure := errors.New("failed")
		stop := handle(r, c, pubsub.HandleOptions{Concurrency: 4, Timeout: 200 * ms}, func(ctx context.Context, d pubsub.Delivery) error {
			mu.Lock()
			runs[string(d.Body)] = append(runs[string(d.Body)], time.Now())
			run := len(runs[string(d.Body)])
			mu.Unlock()
			switch string(d.Body) {
			case "error":
				return failure
			case "permanent":
				return fmt.Errorf("wrapped: %w", pubsub.Permanent(failure))
			case "backoff":
				return backoff.Permanent(failure)
			case "retry after":
				return pubsub.RetryAfter(failure, 200*ms)
			case "postpone":
				return lo.Ternary(run <= 3, pubsub.Postpone(50*ms), failure)
			case "panic":
				panic("boom")
			case "nil pointer":
				return (*strconv.NumError)(nil)
			case "slow":
				<-ctx.Done()
				return ctx.Err()
			case "settles itself":
				return errors.Join(d.Ack(false), failure)
			}
			return nil
		})
		r.Send(p, "k", "ok", "error", "permanent", "backoff", "retry after", "postpone", "panic", "nil pointer", "slow", "settles itself")
		testkit.Equal(t, "dead letters", causes(r, 8), map[string]string{
			"nil pointer": "a *strconv.NumError that panics when used: runtime error: invalid memory address or nil pointer dereference after 1",
			"error":       "failed after 1", "permanent": "wrapped: failed after 0", "backoff": "failed after 0", "retry after": "failed after 1",
			"postpone": "failed after 1", "panic": "panic: boom after 1", "slow": "context deadline exceeded after 1",
		})
		stop()
		r.AwaitCounts(r.Queue, 0, 0)
		testkit.Equal(t, "runs", []int{len(runs["ok"]), len(runs["settles itself"]), len(runs["postpone"])}, []int{1, 1, 5})
		if gap := runs["retry after"][1].Sub(runs["retry after"][0]); gap < 199*ms {
			t.Fatalf("retried after %v", gap)
		}
		testkit.Equal(t, "the stack is logged", logged(r, "handler_test.go"), true)
	})
}

func TestPostponeWorksWithoutAStrategyAndOnAnyQueue(t *testing.T) {
	for name, queue := range map[string]pubsub.Queue{"durable": {}, "server-named": {Exclusive: true}} {
		t.Run(name, func(t *testing.T) {
			r := rig(t)
			p, c := r.Pair(r.Connect(), pubsub.ConsumerOptions{Queue: queue})
			r.Send(p, "k", "body")
			d, postponed := r.Next(c), time.Now()
			r.Must(d.Settle(pubsub.Postpone(100 * ms)))
			testkit.Equal(t, "attempts", r.Next(c).Attempts(), 0)
			notEarly(t, postponed, 100*ms)
		})
	}
}

func TestTheDefaultPrefetchFeedsEveryWorker(t *testing.T) {
	r := rig(t)
	p, c := r.Pair(r.Connect(), pubsub.ConsumerOptions{})
	const workers = 300
	r.Send(p, "k", testkit.Numbers(workers)...)
	var running atomic.Int64
	release := make(chan struct{})
	defer handle(r, c, pubsub.HandleOptions{Concurrency: workers}, func(context.Context, pubsub.Delivery) error {
		running.Add(1)
		<-release
		return nil
	})()
	defer close(release)
	testkit.Eventually(t, "all workers to be busy", func() bool { return running.Load() == workers })
	testkit.ErrorSays(t, c.Handle(r.Ctx(), func(context.Context, pubsub.Delivery) error { return nil }, pubsub.HandleOptions{}), "running already")
}

func TestInvalidHandlerOptionsNameTheField(t *testing.T) {
	c := lo.Must(pubsub.NewConsumer(offlineConnection(t), "indexer", pubsub.ConsumerOptions{}))
	h := func(context.Context, pubsub.Delivery) error { return nil }
	batch := func(context.Context, []pubsub.Delivery) []error { return nil }
	for says, err := range map[string]error{
		"handler or a Middleware": c.Handle(t.Context(), nil, pubsub.HandleOptions{}),
		"Concurrency is -1":       c.Handle(t.Context(), h, pubsub.HandleOptions{Concurrency: -1}),
		"Timeout":                 c.Handle(t.Context(), h, pubsub.HandleOptions{Timeout: -1}),
		"handler is nil":          c.HandleBatch(t.Context(), nil, pubsub.HandleBatchOptions{}),
		"Size is 70000":           c.HandleBatch(t.Context(), batch, pubsub.HandleBatchOptions{Size: 70_000}),
		"Wait":                    c.HandleBatch(t.Context(), batch, pubsub.HandleBatchOptions{Wait: -1}),
	} {
		testkit.ErrorSays(t, err, says)
	}
}

func byRoutingKey(d pubsub.Delivery) string { return d.RoutingKey }

func TestASlowKeyHoldsUpNoOther(t *testing.T) {
	r := rig(t)
	p, c := r.Pair(r.Connect(), pubsub.ConsumerOptions{})
	r.Send(p, "slow", testkit.Numbers(50)...)
	r.Send(p, "quick", testkit.Numbers(500)...)
	release, seen := make(chan struct{}), make(chan string, 550)
	defer handle(r, c, pubsub.HandleOptions{Concurrency: 2, OrderingKey: byRoutingKey}, func(_ context.Context, d pubsub.Delivery) error {
		if d.RoutingKey == "slow" {
			<-release
		}
		seen <- d.RoutingKey + string(d.Body)
		return nil
	})()
	for i := range 500 {
		testkit.Equal(t, "next", testkit.Receive(t, seen), "quick"+strconv.Itoa(i))
	}
	close(release)
	for i := range 50 {
		testkit.Equal(t, "next", testkit.Receive(t, seen), "slow"+strconv.Itoa(i))
	}
}

func TestOneKeyRunsInOrderAndNeverTwiceAtOnceThroughCuts(t *testing.T) {
	testkit.EachQueueType(t, func(t *testing.T, queueType pubsub.QueueType) {
		r := testkit.New(t)
		conn, proxy := r.Proxied()
		p, c := r.Pair(conn, ofType(queueType))
		const keys, each = 10, 200
		r.Must(p.PublishBatch(r.Ctx(), lo.Times(keys*each, func(i int) pubsub.Message { return testkit.Text(strconv.Itoa(i%keys), strconv.Itoa(i/keys)) })))
		var running [keys]atomic.Int32
		var next [keys]int // guarded by the ordering itself, which the race detector checks
		var handled atomic.Int64
		defer handle(r, c, pubsub.HandleOptions{Concurrency: 8, OrderingKey: byRoutingKey}, func(ctx context.Context, d pubsub.Delivery) error {
			key, n := lo.Must(strconv.Atoi(d.RoutingKey)), lo.Must(strconv.Atoi(string(d.Body)))
			if running[key].Add(1) > 1 || n > next[key] {
				t.Errorf("key %d got message %d while running or before message %d", key, n, next[key])
			}
			defer running[key].Add(-1)
			if n == next[key] {
				next[key]++
				if handled.Add(1)%400 == 1 { // still running when its redelivery arrives
					proxy.Cut()
					<-ctx.Done()
					_ = c.Ready(r.Ctx())
					_ = p.Publish(r.Ctx(), "0", amqp.Publishing{Body: []byte("0")})
				}
			}
			return nil
		})()
		testkit.Eventually(t, "every message", func() bool { return handled.Load() == keys*each })
	})
}

func TestKeysKeepTheirOrderThroughPausesAndRestartsOfHandle(t *testing.T) {
	testkit.EachQueueType(t, func(t *testing.T, queueType pubsub.QueueType) {
		r := testkit.New(t)
		p, c := r.Pair(r.Connect(), ofType(queueType))
		const keys, rounds, each = 10, 5, 400
		r.Must(p.PublishBatch(r.Ctx(), lo.Times(rounds*each, func(i int) pubsub.Message { return testkit.Text(strconv.Itoa(i%keys), strconv.Itoa(i/keys)) })))
		var next [keys]int
		tokens := make(chan struct{}, rounds*each)
		for range rounds {
			stop := handle(r, c, pubsub.HandleOptions{Concurrency: 20, OrderingKey: byRoutingKey}, func(_ context.Context, d pubsub.Delivery) error {
				key := lo.Must(strconv.Atoi(d.RoutingKey))
				if string(d.Body) != strconv.Itoa(next[key]) {
					t.Errorf("key %d got message %s, want %d", key, d.Body, next[key])
				}
				next[key]++
				tokens <- struct{}{}
				return nil
			})
			for i := range each {
				if testkit.Receive(t, tokens); i == each/2 {
					r.Must(errors.Join(c.Pause(r.Ctx()), c.Resume(r.Ctx())))
				}
			}
			stop()
		}
	})
}

func TestAnOrderingKeyThatPanicsFailsItsMessage(t *testing.T) {
	r := inspectedRig(t)
	p, c := r.Pair(r.Connect(), pubsub.ConsumerOptions{})
	r.Send(p, "k", "body")
	defer handle(r, c, pubsub.HandleOptions{OrderingKey: func(pubsub.Delivery) string { panic("boom") }}, func(context.Context, pubsub.Delivery) error { return nil })()
	testkit.Equal(t, "dead letters", causes(r, 1), map[string]string{"body": "OrderingKey: panic: boom after 0"})
}

func TestMiddlewareWrapsInOrderAndTheContextKeepsItsValues(t *testing.T) {
	r := rig(t)
	p, c := r.Pair(r.Connect(), pubsub.ConsumerOptions{})
	type key struct{}
	add := func(name string) pubsub.Middleware {
		return func(next pubsub.Handler) pubsub.Handler {
			return func(ctx context.Context, d pubsub.Delivery) error {
				return next(context.WithValue(ctx, key{}, fmt.Sprint(ctx.Value(key{}), name)), d)
			}
		}
	}
	seen := make(chan any, 1)
	defer background(r, func(ctx context.Context) error {
		return c.Handle(context.WithValue(ctx, key{}, "root"), func(ctx context.Context, _ pubsub.Delivery) error {
			seen <- ctx.Value(key{})
			return nil
		}, pubsub.HandleOptions{Middleware: []pubsub.Middleware{add("/a"), add("/b")}})
	})()
	r.Send(p, "k", "body")
	testkit.Equal[any](t, "value", testkit.Receive(t, seen), "root/a/b")
}

type order struct{ ID int }

func TestTypedMessagesRoundTripAndBadBodiesAreNotRetried(t *testing.T) {
	r := inspectedRig(t)
	p, c := r.Pair(r.Connect(), pubsub.ConsumerOptions{RetryStrategy: pubsub.NewConstantRetryStrategy(5, 10*ms)})
	seen := make(chan string, 1)
	defer handle(r, c, pubsub.HandleOptions{}, pubsub.JSON(func(_ context.Context, o order, d pubsub.Delivery) error {
		seen <- fmt.Sprint(o.ID, " ", d.ContentType)
		return nil
	}))()
	r.Must(pubsub.PublishJSON(r.Ctx(), p, "k", order{7}))
	testkit.Equal(t, "order", testkit.Receive(t, seen), "7 application/json")
	r.Send(p, "k", "{")
	testkit.Equal(t, "dead letters", causes(r, 1), map[string]string{"{": "cannot decode the body as application/json: unexpected end of JSON input after 0"})
	testkit.ErrorIs(t, pubsub.PublishJSON(r.Ctx(), p, "k", func() {}), pubsub.ErrInvalidMessage)
}

// blockedHandler starts two workers on ten messages, and waits until both are
// running. Each publishes when released, unless its context has ended first.
func blockedHandler(r *testkit.Rig, conn *pubsub.Connection, keyed bool) (c *pubsub.Consumer, release func(), stop func()) {
	p, c := r.Pair(conn, pubsub.ConsumerOptions{RetryStrategy: pubsub.NewConstantRetryStrategy(1, time.Hour)})
	for i := range 10 {
		r.Send(p, strconv.Itoa(i%2), strconv.Itoa(i))
	}
	started, released := make(chan struct{}, 100), make(chan struct{})
	stop = handle(r, c, pubsub.HandleOptions{Concurrency: 2, OrderingKey: lo.Ternary(keyed, byRoutingKey, nil)}, func(ctx context.Context, _ pubsub.Delivery) error {
		started <- struct{}{}
		select {
		case <-released:
			return p.PublishMessage(ctx, pubsub.Message{Exchange: mo.Some(""), RoutingKey: r.Queue + ".deadLetter"})
		case <-ctx.Done():
			return ctx.Err()
		}
	})
	testkit.Receive(r.T, started)
	testkit.Receive(r.T, started)
	return c, func() { close(released) }, stop
}

func TestRunningHandlersFinishAndTheRestGoesBack(t *testing.T) {
	for _, how := range []string{"context", "shutdown", "pause"} {
		for _, keyed := range []bool{false, true} {
			t.Run(fmt.Sprint(how, "/keyed=", keyed), func(t *testing.T) {
				r := inspectedRig(t)
				conn := r.Connect()
				c, release, stop := blockedHandler(r, conn, keyed)
				switch how {
				case "context":
					time.AfterFunc(50*ms, release) // stop returns only after that
					stop()
				case "shutdown":
					done := testkit.Go(func() error { return conn.Shutdown(r.Ctx()) })
					testkit.AwaitClosed(t, c.Consume())
					release()
					r.Must(testkit.Receive(t, done))
					stop()
				case "pause":
					r.Must(c.Pause(r.Ctx()))
					r.AwaitCounts(r.Queue, 8, 2)
					release()
					defer stop()
				}
				r.AwaitCounts(r.Queue, 8, 0)
				r.AwaitCounts(r.Queue+".deadLetter", 2, 0)
				testkit.Equal(t, "acked", c.Stats().Acked, 2)
				if how == "context" {
					r.Expect(c, testkit.Numbers(10)[2:]...)
				}
			})
		}
	}
}

func TestWorkThatIsCutOffIsRequeuedWithoutSpendingAnAttempt(t *testing.T) {
	for _, how := range []string{"close", "shutdown runs out"} {
		t.Run(how, func(t *testing.T) {
			r := inspectedRig(t)
			conn := r.Connect()
			_, _, stop := blockedHandler(r, conn, false)
			if how == "close" {
				r.Must(conn.Close())
			} else {
				testkit.ErrorIs(t, conn.Shutdown(r.Within(50*ms)), context.DeadlineExceeded)
			}
			stop()
			r.AwaitCounts(r.Queue, 10, 0)
			testkit.Equal(t, "attempts", r.Next(r.Consumer(r.Connect(), pubsub.ConsumerOptions{})).Attempts(), 0)
		})
	}
}

func TestFlowControlUnderLoadLosesAndRepeatsNothing(t *testing.T) {
	testkit.EachMode(t, func(t *testing.T, opts pubsub.ConsumerOptions) {
		r := testkit.Shared(t)
		p, c := r.Pair(r.Connect(), opts)
		const n = 3000
		r.Send(p, "k", testkit.Numbers(n)...)
		var counts [n]atomic.Int32
		tokens := make(chan struct{}, n)
		h := func(_ context.Context, d pubsub.Delivery) error {
			counts[lo.Must(strconv.Atoi(string(d.Body)))].Add(1)
			tokens <- struct{}{}
			return nil
		}
		for round := range 6 {
			stop := handle(r, c, pubsub.HandleOptions{Concurrency: 4}, h)
			for range n / 6 {
				testkit.Receive(t, tokens)
			}
			r.Must(errors.Join(c.SetPrefetch(r.Ctx(), 10+50*round), c.Pause(r.Ctx())))
			delivered := c.Stats().Delivered
			r.AwaitQueue(r.Queue, func(q pubsubtest.QueueInfo) bool { return q.Unacked == 0 })
			if now := c.Stats().Delivered; now > delivered+4 { // each worker may have been counting one
				t.Fatalf("%d were handed out after Pause", now-delivered)
			}
			r.Must(c.Resume(r.Ctx()))
			stop()
		}
		r.AwaitCounts(r.Queue, 0, 0)
		for i := range counts {
			testkit.Equal(t, "runs of "+strconv.Itoa(i), counts[i].Load(), 1)
		}
	})
}

func TestBatchesFillBySizeOrByTime(t *testing.T) {
	r := rig(t)
	p, c := r.Pair(r.Connect(), pubsub.ConsumerOptions{})
	sizes := make(chan int, 10)
	run := func(opts pubsub.HandleBatchOptions) (stop func()) {
		return background(r, func(ctx context.Context) error {
			return c.HandleBatch(ctx, func(_ context.Context, batch []pubsub.Delivery) []error { sizes <- len(batch); return nil }, opts)
		})
	}
	r.Send(p, "k", testkit.Numbers(603)...)
	stop := run(pubsub.HandleBatchOptions{Size: 300, Wait: time.Hour}) // more than the default prefetch
	testkit.Equal(t, "sizes", []int{testkit.Receive(t, sizes), testkit.Receive(t, sizes)}, []int{300, 300})
	stop()
	defer run(pubsub.HandleBatchOptions{Size: 300, Wait: 50 * ms})()
	for left := 3; left > 0; {
		left -= testkit.Receive(t, sizes)
	}
	testkit.Eventually(t, "every ack", func() bool { return c.Stats().Acked == 603 })
}

func TestEachMessageOfABatchHasItsOwnResult(t *testing.T) {
	r := inspectedRig(t)
	p, c := r.Pair(r.Connect(), pubsub.ConsumerOptions{Prefetch: mo.Some(3)})
	r.Send(p, "k", "ok", "bad", "ok", "panic", "p1", "p2", "short", "s1", "s2")
	defer background(r, func(ctx context.Context) error {
		return c.HandleBatch(ctx, func(_ context.Context, batch []pubsub.Delivery) []error {
			switch string(batch[0].Body) {
			case "panic":
				panic("boom")
			case "short":
				return []error{nil}
			}
			return []error{nil, errors.New("failed"), nil}
		}, pubsub.HandleBatchOptions{Wait: time.Hour}) // the prefetch is the size
	})()
	const panicked, short = "panic: boom after 0", "the batch handler returned 1 results for 3 messages after 0"
	testkit.Equal(t, "dead letters", causes(r, 7), map[string]string{
		"bad": "failed after 0", "panic": panicked, "p1": panicked, "p2": panicked, "short": short, "s1": short, "s2": short,
	})
}

func TestBatchesAndTypedHandlersLoseNothingThroughCuts(t *testing.T) {
	const n = 2000
	for name, run := range map[string]func(context.Context, *pubsub.Consumer, func(int) error) error{
		"batch": func(ctx context.Context, c *pubsub.Consumer, work func(int) error) error {
			return c.HandleBatch(ctx, func(_ context.Context, batch []pubsub.Delivery) []error {
				return lo.Map(batch, func(d pubsub.Delivery, _ int) error { return work(lo.Must(strconv.Atoi(string(d.Body)))) })
			}, pubsub.HandleBatchOptions{Size: 30, Wait: 5 * ms, Concurrency: 3})
		},
		"typed": func(ctx context.Context, c *pubsub.Consumer, work func(int) error) error {
			return c.Handle(ctx, pubsub.JSON(func(_ context.Context, i int, _ pubsub.Delivery) error { return work(i) }), pubsub.HandleOptions{Concurrency: 8})
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := rig(t)
			conn, proxy := r.Proxied()
			p, c := r.Pair(conn, pubsub.ConsumerOptions{RetryStrategy: pubsub.NewConstantRetryStrategy(3, 10*ms)})
			var runs [n]atomic.Int32
			var done atomic.Int64
			defer background(r, func(ctx context.Context) error {
				return run(ctx, c, func(i int) error {
					run := runs[i].Add(1)
					if run == 1 && i%7 == 0 {
						return errors.New("failed")
					}
					if run == lo.Ternary[int32](i%7 == 0, 2, 1) && done.Add(1)%400 == 1 {
						proxy.Cut()
					}
					return nil
				})
			})()
			r.Send(p, "k", testkit.Numbers(n)...)
			testkit.Eventually(t, "every message", func() bool { return done.Load() == n })
		})
	}
}
