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

func take(r *testkit.Rig, c *pubsub.Consumer, n int) []pubsub.Delivery {
	r.T.Helper()
	return lo.Times(n, func(int) pubsub.Delivery { return r.Next(c) })
}

func ofType(queueType pubsub.QueueType) pubsub.ConsumerOptions {
	return pubsub.ConsumerOptions{Queue: pubsub.Queue{Type: queueType}}
}

func TestTheQueueTypeDefaultsToQuorumWherePossible(t *testing.T) {
	r := inspectedRig(t)
	conn := r.Connect()
	for name, tc := range map[string]struct {
		opts pubsub.ConsumerOptions
		want string
	}{
		"plain":              {pubsub.ConsumerOptions{}, "quorum"},
		"single active":      {pubsub.ConsumerOptions{Queue: pubsub.Queue{SingleActiveConsumer: true}}, "quorum"},
		"by argument":        {pubsub.ConsumerOptions{Queue: pubsub.Queue{Args: amqp.Table{"x-queue-type": "classic"}}}, "classic"},
		"exclusive":          {pubsub.ConsumerOptions{Queue: pubsub.Queue{Exclusive: true}}, "classic"},
		"auto-delete":        {pubsub.ConsumerOptions{Queue: pubsub.Queue{AutoDelete: true}}, "classic"},
		"transient":          {pubsub.ConsumerOptions{Queue: pubsub.Queue{Durable: mo.Some(false)}}, "classic"},
		"priorities":         {pubsub.ConsumerOptions{Queue: pubsub.Queue{Args: amqp.Table{"x-max-priority": 5}}}, "classic"},
		"exclusive consumer": {pubsub.ConsumerOptions{ExclusiveConsumer: true}, "classic"},
	} {
		tc.opts.Queue.Name = r.Queue + name
		r.Consumer(conn, tc.opts)
		info := lo.Must(r.Broker.Queue(r.Ctx(), tc.opts.Queue.Name))
		testkit.Equal(t, name, []any{info.Type, info.Consumers}, []any{tc.want, 1})
	}
}

func TestAnExistingQueueIsUsedAsItIs(t *testing.T) {
	r := inspectedRig(t)
	raw := r.Raw()
	r.Must(lo.T2(raw.QueueDeclare(r.Queue, true, false, false, false, amqp.Table{"x-max-length": 10})).B)
	c := r.Consumer(r.Connect(), pubsub.ConsumerOptions{Queue: pubsub.Queue{Existing: true}})
	_, err := r.Broker.Queue(r.Ctx(), r.Queue+".deadLetter")
	testkit.ErrorIs(t, err, pubsubtest.ErrNotFound)
	r.RawPublish(raw, "", r.Queue, amqp.Publishing{Body: []byte("body")})
	r.Must(r.Next(c).Reject(false))
	r.AwaitCounts(r.Queue+".deadLetter", 1, 0)
}

func TestAServerNamedQueueIsReplacedAfterAReconnectAndDeletedOnClose(t *testing.T) {
	r := inspectedRig(t)
	conn, proxy := r.Proxied()
	c := lo.Must(pubsub.NewConsumer(conn, "watcher", r.Bound(pubsub.ConsumerOptions{}, "a")))
	p := r.Producer(conn, pubsub.ProducerOptions{Exchange: r.Topic()})
	first := c.Queue()
	r.Must(c.AddBinding(r.Ctx(), r.Key("b")))
	reconnect(t, conn, proxy)
	testkit.Equal(t, "routed", routed(r, p, "a", "b", "c"), []string{"a", "b"})
	r.Expect(c, "a")
	d := r.Next(c)
	if !strings.HasPrefix(d.Queue(), "amq.gen-") || d.Queue() == first || d.Queue() != c.Queue() {
		t.Fatalf("queue %q became %q, and the delivery is from %q", first, c.Queue(), d.Queue())
	}
	r.Must(c.Close())
	testkit.Eventually(t, "the queue to go", func() bool {
		return errors.Is(lo.T2(r.Broker.Queue(r.Ctx(), d.Queue())).B, pubsubtest.ErrNotFound)
	})
}

func TestASingleActiveConsumerHandsOverInOrder(t *testing.T) {
	testkit.EachQueueType(t, func(t *testing.T, queueType pubsub.QueueType) {
		for name, leave := range map[string]func(*pubsub.Consumer, context.Context) error{
			"shutdown": (*pubsub.Consumer).Shutdown, "pause": (*pubsub.Consumer).Pause,
			"set prefetch": func(c *pubsub.Consumer, ctx context.Context) error { return c.SetPrefetch(ctx, 7) },
		} {
			t.Run(name, func(t *testing.T) {
				r := rig(t)
				opts := pubsub.ConsumerOptions{Queue: pubsub.Queue{Type: queueType, SingleActiveConsumer: true}}
				p, active := r.Pair(r.Connect(), opts)
				standby := r.Consumer(r.Connect(), opts)
				all := testkit.Numbers(500)
				r.Send(p, "k", all...)
				for _, d := range slices.Backward(take(r, active, 100)) {
					r.Must(d.Ack(false))
				}
				r.Must(leave(active, r.Ctx()))
				r.Expect(standby, all[100:]...)
			})
		}
	})
}

func TestConsumeArgsReachTheBroker(t *testing.T) {
	r := rig(t)
	conn := r.Connect()
	p, _ := r.Pair(conn, ofType(pubsub.QueueTypeClassic))
	opts := ofType(pubsub.QueueTypeClassic)
	opts.ConsumeArgs = amqp.Table{"x-priority": 5}
	preferred := r.Consumer(conn, opts)
	r.Send(p, "k", "a", "b", "c")
	r.Expect(preferred, "a", "b", "c")
}

func TestADeliverySettlesOnce(t *testing.T) {
	testkit.EachMode(t, func(t *testing.T, opts pubsub.ConsumerOptions) {
		r := testkit.Shared(t)
		conn, proxy := r.Proxied()
		p, c := r.Pair(conn, opts)
		r.Send(p, "k", "a", "b", "c")
		everyWay := func(d pubsub.Delivery, want error) {
			t.Helper()
			plain := d.Delivery
			for _, err := range []error{d.Ack(true), plain.Ack(false), d.Nack(true, true), d.Reject(false), d.RejectWithRetry(0), d.DeadLetter(nil), d.Settle(nil)} {
				testkit.ErrorIs(t, err, want)
			}
		}
		held := take(r, c, 3)
		r.Must(held[1].Ack(false))
		everyWay(held[1], pubsub.ErrAlreadySettled)
		r.AwaitCounts(r.Queue, 0, 2)
		r.Must(held[0].Context().Err())

		proxy.Cut()
		testkit.AwaitClosed(t, held[0].Context().Done())
		again := take(r, c, 2)
		everyWay(held[0], pubsub.ErrStaleDelivery)
		everyWay(held[1], pubsub.ErrAlreadySettled)
		testkit.Equal(t, "redelivered", []any{string(again[0].Body), again[0].Redelivered, again[0].Attempts()}, []any{"a", true, 0})
		r.Must(again[1].Ack(false))
		r.AwaitCounts(r.Queue, 0, 1)
		stats := c.Stats()
		testkit.Equal(t, "stats", []uint64{stats.Delivered, stats.Acked, stats.Stale, uint64(stats.InFlight)}, []uint64{5, 2, 2, 1})
	})
}

func TestAZeroDeliveryReturnsErrors(t *testing.T) {
	var d pubsub.Delivery
	for _, err := range []error{d.Ack(false), d.Settle(nil), d.DeadLetter(nil), d.RejectWithRetry(0)} {
		testkit.ErrorIs(t, err, amqp.ErrDeliveryNotInitialized)
	}
	testkit.Equal(t, "state", []any{d.Attempts(), d.Queue(), d.Context().Err()}, []any{0, "", nil})
}

func TestMultipleSettlesEachMessageByItsOwnResult(t *testing.T) {
	testkit.EachMode(t, func(t *testing.T, opts pubsub.ConsumerOptions) {
		r := testkit.Shared(t)
		opts.RetryStrategy = pubsub.RetryStrategyFunc(func(d *amqp.Delivery, _ int) (time.Duration, bool) { return 10 * ms, string(d.Body) == "retry" })
		p, c := r.Pair(r.Connect(), opts)
		r.Send(p, "k", "acked", "acked", "retry", "alone", "dead", "requeued", "held")
		held := take(r, c, 7)
		r.Must(held[1].Ack(true))
		r.Must(held[3].Ack(false))
		r.Must(held[4].Nack(true, false))
		testkit.Equal(t, "attempts", r.Next(c).Attempts(), 1)
		r.Must(held[5].Nack(true, true))
		r.Expect(c, "requeued")
		testkit.Equal(t, "dead letter", string(r.Take(r.Raw(), r.Queue+".deadLetter").Body), "dead")
		r.AwaitCounts(r.Queue, 0, 2)
	})
}

func TestAHeldDeliveryHoldsUpNoOtherAndSurvivesACrash(t *testing.T) {
	testkit.EachMode(t, func(t *testing.T, opts pubsub.ConsumerOptions) {
		r := testkit.Shared(t)
		conn, proxy := r.Proxied()
		p, c := r.Pair(conn, opts)
		all := testkit.Numbers(3000)
		r.Send(p, "k", all...)
		r.Next(c)
		r.Expect(c, all[1:]...)
		r.AwaitCounts(r.Queue, 0, 1)
		proxy.Refuse() // to the broker, this is the process being killed
		r.AwaitCounts(r.Queue, 1, 0)
		testkit.Equal(t, "left", bodies(r.Drain(r.Queue)), all[:1])
	})
}

func TestAutoAckAcknowledgesOnlyWhatWasHandedOut(t *testing.T) {
	r := inspectedRig(t)
	p, c := r.Pair(r.Connect(), pubsub.ConsumerOptions{AutoAck: true})
	r.Send(p, "k", testkit.Numbers(10)...)
	testkit.ErrorIs(t, take(r, c, 4)[3].Reject(true), pubsub.ErrAlreadySettled)
	r.Must(c.Close())
	r.AwaitCounts(r.Queue, 6, 0)
}

func TestAcksJustBeforeClosingAreNotLost(t *testing.T) {
	testkit.EachMode(t, func(t *testing.T, opts pubsub.ConsumerOptions) {
		for _, paused := range []bool{false, true} {
			r := testkit.Shared(t)
			opts.Prefetch = mo.Some(500)
			conn := r.Connect()
			p, c := r.Pair(conn, opts)
			r.Send(p, "k", testkit.Numbers(401)...)
			held := take(r, c, 401)
			if paused {
				r.Must(c.Pause(r.Ctx()))
			}
			for _, d := range held[1:] { // behind an unsettled one, they cannot merge
				r.Must(d.Ack(false))
			}
			r.Must(conn.Close())
			r.AwaitCounts(r.Queue, 1, 0)
		}
	})
}

func TestShutdownWaitsForDeliveriesInHandAndRequeuesTheRest(t *testing.T) {
	testkit.EachMode(t, func(t *testing.T, opts pubsub.ConsumerOptions) {
		r := testkit.Shared(t)
		opts.RetryStrategy = pubsub.NewConstantRetryStrategy(1, 1000*time.Second)
		conn := r.Connect()
		p, c := r.Pair(conn, opts)
		r.Send(p, "k", testkit.Numbers(10)...)
		held := take(r, c, 3)
		done := testkit.Go(func() error { return conn.Shutdown(r.Ctx()) })
		testkit.Eventually(t, "the shutdown to start", func() bool { return c.Stats().State == pubsub.StateClosed })
		for d := range c.Consume() { // at most the one that was being offered
			r.Must(d.Reject(true))
		}
		r.Must(held[0].Context().Err())
		r.Send(p, "k", "published while draining")
		r.Must(errors.Join(held[0].Ack(false), held[1].Reject(false), held[2].DeadLetter(nil)))
		r.Must(testkit.Receive(t, done))
		r.AwaitCounts(r.Queue, 8, 0)
		r.AwaitCounts(r.Queue+".retry.1000s", 1, 0)
		r.AwaitCounts(r.Queue+".deadLetter", 1, 0)
	})
}

func TestAShutdownThatRunsOutMakesDeliveriesStale(t *testing.T) {
	r := inspectedRig(t)
	p, c := r.Pair(r.Connect(), pubsub.ConsumerOptions{})
	r.Send(p, "k", "body")
	d := r.Next(c)
	testkit.Eventually(t, "the delivery to be counted", func() bool { return c.Stats().InFlight == 1 })
	err := c.Shutdown(r.Within(50 * ms))
	testkit.ErrorIs(t, err, context.DeadlineExceeded)
	testkit.ErrorSays(t, err, "never settled")
	testkit.AwaitClosed(t, d.Context().Done())
	testkit.ErrorIs(t, d.Reject(false), pubsub.ErrStaleDelivery)
	r.AwaitCounts(r.Queue, 1, 0)
}

func TestCloseStillStoresRetriesThatWereUnderWay(t *testing.T) {
	testkit.EachMode(t, func(t *testing.T, opts pubsub.ConsumerOptions) {
		r := testkit.Shared(t)
		opts.RetryStrategy = pubsub.NewConstantRetryStrategy(1, 1000*time.Second)
		conn := r.Connect()
		p, c := r.Pair(conn, opts)
		r.Send(p, "k", testkit.Numbers(50)...)
		r.Must(take(r, c, 50)[48].Nack(true, false))
		r.Must(conn.Close())
		r.AwaitCounts(r.Queue+".retry.1000s", 49, 0)
		r.AwaitCounts(r.Queue, 1, 0)
	})
}

func TestPauseGivesBackWhatWasPrefetchedAndLastsAcrossReconnects(t *testing.T) {
	testkit.EachMode(t, func(t *testing.T, opts pubsub.ConsumerOptions) {
		r := testkit.Shared(t)
		conn, proxy := r.Proxied()
		p, c := r.Pair(conn, opts)
		all := testkit.Numbers(200)
		r.Send(p, "k", all...)
		held := r.Next(c)
		r.Must(c.Pause(r.Ctx()))
		r.Must(c.Pause(r.Ctx()))
		r.AwaitCounts(r.Queue, 199, 1)
		r.Must(held.Ack(false))
		r.AwaitCounts(r.Queue, 199, 0)

		reconnect(t, conn, proxy)
		r.Must(c.Ready(r.Ctx()))
		testkit.Equal(t, "state", c.Stats().State, pubsub.StatePaused)
		r.AwaitQueue(r.Queue, func(q pubsubtest.QueueInfo) bool { return q.Consumers == 0 && q.Ready == 199 })
		testkit.Equal(t, "delivered", c.Stats().Delivered, 1)

		goOffline(t, conn, proxy)
		r.Must(c.Resume(r.Ctx()))
		proxy.Restore()
		for left := lo.Keyify(all[1:]); len(left) > 0; { // a delivery held through Pause gives up the order
			d := r.Next(c)
			testkit.Equal(t, "a first delivery of "+string(d.Body), lo.HasKey(left, string(d.Body)), true)
			delete(left, string(d.Body))
			r.Must(d.Ack(false))
		}
		r.AwaitCounts(r.Queue, 0, 0)
	})
}

func TestSetPrefetchRepeatsNothingAndLastsAcrossReconnects(t *testing.T) {
	for name, queue := range map[string]pubsub.Queue{"quorum": {}, "classic": {Type: pubsub.QueueTypeClassic}, "auto-delete": {AutoDelete: true}} {
		t.Run(name, func(t *testing.T) {
			r := inspectedRig(t)
			conn, proxy := r.Proxied()
			p, c := r.Pair(conn, pubsub.ConsumerOptions{Queue: queue, Prefetch: mo.Some(5)})
			all := testkit.Numbers(600)
			r.Send(p, "k", all...)
			r.AwaitCounts(r.Queue, 595, 5)
			for i, chunk := range lo.Chunk(all, 20) {
				r.Expect(c, chunk...)
				r.Must(c.SetPrefetch(r.Ctx(), []int{9, 1, 4}[i%3]))
			}
			testkit.ErrorSays(t, c.SetPrefetch(r.Ctx(), -1), "Prefetch is -1")
			r.AwaitCounts(r.Queue, 0, 0)
			reconnect(t, conn, proxy)
			r.Must(c.Ready(r.Ctx()))
			r.Send(p, "k", all[:10]...)
			r.AwaitCounts(r.Queue, 6, 4)
		})
	}
}

func TestPauseKeepsAnAutoDeleteQueue(t *testing.T) {
	r := rig(t)
	p, c := r.Pair(r.Connect(), pubsub.ConsumerOptions{Queue: pubsub.Queue{AutoDelete: true}})
	r.Send(p, "k", "a", "b", "c")
	r.Expect(c, "a")
	r.Must(c.Pause(r.Ctx()))
	r.Send(p, "k", "d")
	r.Must(c.Resume(r.Ctx()))
	r.Expect(c, "b", "c", "d")
}
