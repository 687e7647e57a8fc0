package pubsub_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"
	"github.com/samber/mo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/pubsubtest"
)

// These tests do not run in parallel with others, because they check how late a
// call returns.
const (
	overrun    = 100 * ms
	closeBound = 5 * time.Second
)

// lateness returns how long after its deadline a call returned, and its error. A
// timer with the same deadline is the reference, so that a busy machine does not
// count against the call.
func lateness(r *testkit.Rig, call func(context.Context) error) (time.Duration, error) {
	ctx := r.Within(100 * ms)
	noticed := lo.Async(func() time.Time { <-ctx.Done(); return time.Now() })
	err := call(ctx)
	return time.Since(<-noticed), err
}

func meetsItsDeadline(r *testkit.Rig, name string, call func(context.Context) error) {
	r.T.Helper()
	late, err := lateness(r, call)
	if late > overrun || !errors.Is(err, context.DeadlineExceeded) {
		r.T.Errorf("%s returned %v after its deadline: %v", name, late, err)
	}
}

func publishesMeetTheirDeadlines(r *testkit.Rig, p *pubsub.Producer) {
	r.T.Helper()
	big := pubsub.Message{RoutingKey: "k", Publishing: amqp.Publishing{Body: make([]byte, 1<<20)}}
	meetsItsDeadline(r, "PublishBatch", func(ctx context.Context) error { return p.PublishBatch(ctx, slices.Repeat([]pubsub.Message{big}, 100)) })
	meetsItsDeadline(r, "Publish", func(ctx context.Context) error { return p.PublishMessage(ctx, big) })
	meetsItsDeadline(r, "PublishAsync", func(ctx context.Context) error { return p.PublishAsync(ctx, big).Wait(r.Ctx()) })
	big.Exchange, big.RoutingKey, big.Delay = mo.Some(""), r.Queue, time.Second
	meetsItsDeadline(r, "a delayed publish", func(ctx context.Context) error { return p.PublishMessage(ctx, big) })
	if bytes := p.Stats().InFlightBytes; bytes > 32<<20 {
		r.T.Errorf("%d bytes in flight", bytes)
	}
}

func closesWithinItsBound(r *testkit.Rig, conn *pubsub.Connection) error {
	r.T.Helper()
	start := time.Now()
	err := conn.Close()
	if took := time.Since(start); took > closeBound {
		r.T.Errorf("Close took %v", took)
	}
	return err
}

func awaitEvent(r *testkit.Rig, events <-chan pubsub.Event, kind pubsub.EventKind) pubsub.Event {
	r.T.Helper()
	for {
		if event := testkit.Receive(r.T, events); event.Kind == kind {
			return event
		}
	}
}

func TestUnderAnAlarm(t *testing.T) {
	broker := pubsubtest.SharedBroker(t) // no other test is running
	raise := func(r *testkit.Rig, alarm pubsubtest.Alarm) (release func()) {
		r.Must(broker.SetAlarm(r.Ctx(), alarm, true))
		release = func() { r.Must(broker.SetAlarm(context.Background(), alarm, false)) }
		r.T.Cleanup(release)
		return release
	}

	for _, alarm := range []pubsubtest.Alarm{pubsubtest.MemoryAlarm, pubsubtest.DiskAlarm} {
		t.Run("calls meet their deadlines/"+string(alarm), func(t *testing.T) {
			r := testkit.On(t, broker)
			conn := r.Connect()
			p, c := r.Pair(conn, pubsub.ConsumerOptions{})
			r.Send(p, "k", strings.Repeat("x", 1<<20)) // so that the next ones go out together, and fill the socket
			events := conn.Events(r.Ctx())
			raise(r, alarm)
			publishesMeetTheirDeadlines(r, p)
			testkit.Equal(t, "the event has a reason", awaitEvent(r, events, pubsub.EventBlocked).Reason != "", true)
			testkit.ErrorSays(t, p.Publish(r.Within(20*ms), "k", amqp.Publishing{}), "not sent", "blocking publishers")
			meetsItsDeadline(r, "Ready", p.Ready)

			// All that does not publish goes on.
			r.Must(errors.Join(c.AddBinding(r.Ctx(), r.Key("new")), c.Pause(r.Ctx()), c.Resume(r.Ctx())))
			r.Must(conn.Declare(r.Ctx(), pubsub.Topology{Queues: []pubsub.Queue{{Name: r.Queue + "-new"}}}))
			late := r.Producer(conn, pubsub.ProducerOptions{})
			pending := late.PublishAsync(r.Ctx(), testkit.Text(r.Queue, ""))
			if alarm == pubsubtest.MemoryAlarm {
				testkit.ErrorSays(t, closesWithinItsBound(r, conn), "1 messages not confirmed")
			} else {
				meetsItsDeadline(r, "Shutdown", conn.Shutdown)
			}
			testkit.ErrorIs(t, pending.Wait(r.Ctx()), pubsub.ErrNotSent, pubsub.ErrClosed)
		})
	}

	t.Run("consumers drain their backlog", func(t *testing.T) {
		r := testkit.On(t, broker)
		conn := r.Connect()
		opts := pubsub.ConsumerOptions{Prefetch: mo.Some(20), RetryStrategy: pubsub.NewConstantRetryStrategy(1, 10*ms)}
		p, c := r.Pair(conn, opts)
		opts.Queue.Name, opts.RetryConsistency = r.Queue+"-tx", pubsub.ConsistentRetry
		tx := r.Consumer(conn, r.Bound(opts, "first"))
		backlog := testkit.Numbers(200)
		r.Send(p, "first", "retried")
		r.Send(p, "k", backlog...)

		release := raise(r, pubsubtest.MemoryAlarm)
		pending := p.PublishAsync(r.Ctx(), testkit.Text("k", "pending"))
		r.Must(errors.Join(r.Next(c).Reject(false), r.Next(tx).Reject(false)))
		testkit.Eventually(t, "both sockets to be blocked", func() bool {
			return p.Stats().State == pubsub.StateBlocked && tx.Stats().State == pubsub.StateBlocked
		})
		r.Expect(c, backlog...)
		r.AwaitCounts(r.Queue, 0, 1)
		release()
		r.Must(pending.Wait(r.Ctx()))
		r.Expect(tx, "retried")
		got := lo.Map(take(r, c, 2), func(d pubsub.Delivery, _ int) string { return string(d.Body) })
		testkit.Equal(t, "after the alarm", lo.ElementsMatch(got, []string{"pending", "retried"}), true)
	})

	t.Run("it is not taken for a stall", func(t *testing.T) {
		const timeout = 1500 * ms
		r := testkit.On(t, broker)
		conn := r.ConnectWith(impatient(broker.URI(), timeout))
		p := r.Producer(conn, pubsub.ProducerOptions{AllowUnroutable: true}) // so that no disk is waited for
		r.Send(p, r.Queue, "before")
		before := conn.Stats().Reconnects
		release := raise(r, pubsubtest.MemoryAlarm)
		twoFrames := testkit.Text(r.Queue, strings.Repeat("x", 200_000)) // the broker stops reading after the first
		testkit.ErrorIs(t, p.PublishMessage(r.Within(timeout+500*ms), twoFrames), pubsub.ErrUnconfirmed)
		testkit.Equal(t, "reconnects", conn.Stats().Reconnects, before)
		release()
		r.Send(p, r.Queue, "after")
	})

	// b raises the alarm, u clears it, d cuts the connection and r lets it return.
	for _, order := range []string{"bu", "bdru", "bdur", "dbru", "bdrdru", "bubu"} {
		t.Run("publishing resumes/"+order, func(t *testing.T) {
			r := testkit.On(t, broker)
			conn, proxy := r.Proxied()
			p, _ := r.Pair(conn, ofType(pubsub.QueueTypeClassic))
			var pending []*pubsub.Confirmation
			var release func()
			alarm, online := false, true
			for _, step := range order {
				switch step {
				case 'b':
					release, alarm = raise(r, pubsubtest.MemoryAlarm), true
				case 'u':
					release()
					alarm = false
				case 'd':
					goOffline(t, conn, proxy)
					online = false
				case 'r':
					proxy.Restore()
					online = true
				}
				want := lo.If(!online, pubsub.StateConnecting).ElseIf(alarm, pubsub.StateBlocked).Else(pubsub.StateReady)
				testkit.Eventually(t, "state "+string(want), func() bool {
					pending = append(pending, p.PublishAsync(r.Ctx(), testkit.Text("k", "")))
					return conn.Stats().State == want
				})
			}
			for _, confirmation := range pending {
				r.Must(confirmation.Wait(r.Ctx()))
			}
		})
	}
}

func TestOnAFrozenLink(t *testing.T) {
	frozen := func(t *testing.T, heartbeat time.Duration) (*testkit.Rig, *pubsub.Connection, *pubsubtest.Proxy) {
		r := testkit.New(t)
		proxy := pubsubtest.NewProxy(t, r.URI)
		return r, r.ConnectWith(pubsub.ConnectionOptions{URI: proxy.URI(), Config: amqp.Config{Heartbeat: heartbeat}}), proxy
	}

	t.Run("calls meet their deadlines", func(t *testing.T) {
		r, conn, proxy := frozen(t, time.Minute)
		p, c := r.Pair(conn, pubsub.ConsumerOptions{RetryStrategy: pubsub.NewLazyRetryStrategy(1)})
		tx := r.Consumer(conn, r.Bound(pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: r.Queue + "-tx"}, RetryConsistency: pubsub.ConsistentRetry}, "#"))
		r.Send(p, "k", strings.Repeat("x", 1<<20), "second")
		held := append(take(r, c, 2), r.Next(tx))
		proxy.BlackHole()
		publishesMeetTheirDeadlines(r, p)
		r.Must(errors.Join(held[0].RejectWithRetry(ms), held[1].Ack(false), held[2].Ack(false)))
		meetsItsDeadline(r, "AddBinding", func(ctx context.Context) error { return c.AddBinding(ctx, r.Key("new")) })
		meetsItsDeadline(r, "SetBindings", func(ctx context.Context) error { return c.SetBindings(ctx, nil) })
		meetsItsDeadline(r, "Declare", func(ctx context.Context) error {
			return conn.Declare(ctx, pubsub.Topology{Exchanges: []pubsub.Exchange{r.Topic()}})
		})
		meetsItsDeadline(r, "SetPrefetch", func(ctx context.Context) error { return c.SetPrefetch(ctx, 1) })
		meetsItsDeadline(r, "Pause", c.Pause)
		meetsItsDeadline(r, "Handle", func(ctx context.Context) error {
			return errors.Join(c.Handle(ctx, func(context.Context, pubsub.Delivery) error { return nil }, pubsub.HandleOptions{}), ctx.Err())
		})
		meetsItsDeadline(r, "Shutdown", tx.Shutdown)
		r.Must(closesWithinItsBound(r, conn))
		testkit.AwaitClosed(t, c.Consume())
	})

	for name, freeze := range map[string]func(*pubsubtest.Proxy){
		"discarding": func(proxy *pubsubtest.Proxy) { proxy.Drop() }, "stalled": (*pubsubtest.Proxy).BlackHole,
	} {
		t.Run("the connection is replaced/"+name, func(t *testing.T) {
			t.Parallel()
			r, conn, proxy := frozen(t, time.Second)
			p, c := r.Pair(conn, pubsub.ConsumerOptions{})
			body := strings.Repeat("x", 1<<20)
			r.Send(p, "k", body)
			freeze(proxy)
			published := testkit.Go(func() error {
				return p.PublishBatch(r.Ctx(), slices.Repeat([]pubsub.Message{testkit.Text("k", body)}, 12))
			})
			testkit.Eventually(t, "the links to be given up", func() bool { return strings.Count(r.Logs.String(), "not connected") == 2 })
			proxy.Restore()
			r.Must(testkit.Receive(t, published))
			r.Send(p, "k", "last")
			skipUntil(r, c.Consume(), "last")
		})
	}
}
