package deadletter_test

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/deadletter"
	"github.com/pubsub/pubsub/internal/message"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/pubsubtest"
)

// elaborate has every type of header, and the properties that do not travel well.
// It has no MessageId and no Timestamp, so that filling them in shows.
func elaborate() amqp.Publishing {
	return amqp.Publishing{
		Headers: amqp.Table{
			"bool": true, "int8": int8(-8), "int16": int16(16), "int32": int32(32), "int64": int64(1) << 60,
			"float32": float32(1.5), "float64": 2.0, "decimal": amqp.Decimal{Scale: 2, Value: 1999}, "text": "é\x1b\xff",
			"bytes": []byte{0, 255}, "time": time.Unix(1_700_000_000, 0), "nil": nil,
			"list": []any{"a", int32(1)}, "table": amqp.Table{"$key": int16(1)}, "CC": []any{"copy"},
		},
		ContentType: "application/x-protobuf", ContentEncoding: "gzip", DeliveryMode: amqp.Persistent, Priority: 3,
		CorrelationId: "c", ReplyTo: "r", Expiration: "600000", Type: "t", UserId: "guest", AppId: "a",
		Body: []byte{0, 1, 0xff, '\n'},
	}
}

// sameMessage compares what a consumer sees. The broker's counters do not matter.
func sameMessage(t *testing.T, got amqp.Delivery, exchange, key string, want amqp.Publishing) {
	t.Helper()
	got.Headers = lo.OmitByKeys(got.Headers, []string{"x-delivery-count"})
	testkit.Equal(t, "route", []string{got.Exchange, got.RoutingKey}, []string{exchange, key})
	testkit.Equal(t, "message", message.FromDelivery(&got), want)
}

func TestReplayRestoresTheOriginalInItsOwnQueueWithAFreshBudget(t *testing.T) {
	testkit.EachQueueType(t, func(t *testing.T, kind pubsub.QueueType) {
		r := newRig(t, kind)
		_, consumer := r.Pair(r.conn, pubsub.ConsumerOptions{
			Queue: pubsub.Queue{Type: kind}, RetryStrategy: pubsub.NewConstantRetryStrategy(1, 10*time.Millisecond),
		})
		bystander := r.Consumer(r.conn, r.Bound(pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: r.Queue + "-other"}}, "#"))
		crowded := elaborate()
		crowded.Headers["filler"] = strings.Repeat("x", message.FrameSize-1800)
		for _, msg := range []amqp.Publishing{elaborate(), crowded} {
			r.RawPublish(r.Raw(), r.Exchange, "order.paid", msg)
			r.Must(r.Next(bystander).Ack(false))
			r.Must(r.Next(consumer).Reject(false))
			r.Must(r.Next(consumer).DeadLetter(errors.New("out of stock")))
			r.AwaitCounts(r.dead, 1, 0)
			letter := r.letters(deadletter.Options{})[0]
			testkit.Equal(t, "fate", []any{letter.Cause, letter.Attempts}, []any{"out of stock", 1})

			testkit.Equal(t, "result", r.replay(deadletter.Options{}), deadletter.Result{Total: 1, Seen: 1, Selected: 1, Removed: 1})
			again := r.Next(consumer)
			sameMessage(t, again.Delivery, r.Exchange, "order.paid", msg)
			testkit.Equal(t, "attempts", again.Attempts(), 0)
			r.Must(again.Ack(false))
			r.AwaitCounts(r.dead, 0, 0)
			r.AwaitCounts(bystander.Queue(), 0, 0)
		}
	})
}

// Every other message is acknowledged singly, which a closing channel is apt to drop.
func TestFilteredReplayRemovesExactlyItsOwnAndKeepsOrder(t *testing.T) {
	eachType(t, func(t *testing.T, r rig) {
		n := *many
		r.bury(n)
		r.listed() // a quorum queue now has them all among its returned messages
		testkit.Equal(t, "limited", r.replay(deadletter.Options{Filter: deadletter.Filter{Cause: "EVEN"}, Limit: 10}).Removed, 10)
		testkit.Equal(t, "the rest", r.replay(deadletter.Options{Filter: deadletter.Filter{Cause: "even"}}).Removed, n/2-10)
		r.sameIDs("left", r.drain(r.dead), parity(n, 1))
		r.sameIDs("replayed", r.drain(r.Queue), parity(n, 0))
	})
}

func TestLimitedReplayReadsNoFurther(t *testing.T) {
	eachType(t, func(t *testing.T, r rig) {
		r.bury(500)
		r.listed()
		testkit.Equal(t, "result", r.replay(deadletter.Options{Limit: 300}), deadletter.Result{Total: 500, Seen: 300, Selected: 300, Removed: 300})
		r.sameIDs("left", r.drain(r.dead), testkit.Numbers(500)[300:])
	})
}

func TestReplayEndsAlthoughMessagesDieAgain(t *testing.T) {
	testkit.EachQueueType(t, func(t *testing.T, kind pubsub.QueueType) {
		r := newRig(t, kind)
		r.bury(600)
		consumer := r.Consumer(r.conn, pubsub.ConsumerOptions{Queue: pubsub.Queue{Type: kind}})
		testkit.Go(func() error {
			return consumer.Handle(r.Ctx(), func(context.Context, pubsub.Delivery) error { return errors.New("again") }, pubsub.HandleOptions{})
		})
		diedAgain := func() { r.AwaitQueue(r.dead, func(q pubsubtest.QueueInfo) bool { return q.Ready > 600-32 }) }
		testkit.Equal(t, "removed", r.replay(deadletter.Options{Progress: when(func(r deadletter.Result) bool { return r.Seen == 32 }, diedAgain)}).Removed, 600)
		r.AwaitCounts(r.dead, 600, 0)
		r.sameIDs("dead again", lo.Map(r.letters(deadletter.Options{Filter: deadletter.Filter{Cause: "again"}}),
			func(l deadletter.Letter, _ int) string { return l.MessageId }), testkit.Numbers(600))
	})
}

func TestReplayEndsWhenSomeoneElseDrainsTheQueue(t *testing.T) {
	eachType(t, func(t *testing.T, r rig) {
		r.bury(300)
		var stolen []string
		result := r.replay(deadletter.Options{Progress: when(seenSome, func() { stolen = r.drain(r.dead) })})
		testkit.Equal(t, "missed", result.Missed, len(stolen))
		r.sameIDs("all", append(r.drain(r.Queue), stolen...), testkit.Numbers(300))
	})
}

func TestReplayToAMissingQueueLosesNothing(t *testing.T) {
	eachType(t, func(t *testing.T, r rig) {
		r.bury(500)
		remove := func() { lo.Must(r.Raw().QueueDelete(r.Queue, false, false, false)) }
		opts := deadletter.ReplayOptions{Options: deadletter.Options{Progress: when(seenSome, remove)}}
		result, err := deadletter.Replay(r.Ctx(), r.conn, r.Queue, opts)
		testkit.ErrorIs(t, err, pubsub.ErrUnroutable)
		_, err = deadletter.Replay(r.Ctx(), r.conn, r.Queue, deadletter.ReplayOptions{})
		testkit.ErrorIs(t, err, deadletter.ErrNoQueue)
		if result.Removed > 1 {
			t.Errorf("%d were removed, and one was sent before the queue went", result.Removed)
		}
		r.sameIDs("left", r.drain(r.dead), testkit.Numbers(500)[result.Removed:])
	})
}

func TestReplayToAFullQueueKeepsTheRefused(t *testing.T) {
	t.Parallel()
	base := testkit.Shared(t)
	r := rig{base, base.Connect(), base.Queue + ".deadLetter"}
	full := pubsub.Queue{Name: r.Queue, Type: pubsub.QueueTypeClassic, Args: amqp.Table{"x-max-length": 10, "x-overflow": "reject-publish"}}
	r.Must(r.conn.Declare(r.Ctx(), pubsub.Topology{Queues: []pubsub.Queue{full}}))
	r.bury(50)
	result, err := deadletter.Replay(r.Ctx(), r.conn, r.Queue, deadletter.ReplayOptions{})
	testkit.ErrorIs(t, err, pubsub.ErrRefused)
	testkit.Equal(t, "result", result, deadletter.Result{Total: 50, Seen: 50, Selected: 50, Removed: 10, Failed: 40})
	r.sameIDs("all", append(r.drain(r.Queue), r.drain(r.dead)...), testkit.Numbers(50))
}

func TestStoppedReplayIsExactAndRateIsKept(t *testing.T) {
	eachType(t, func(t *testing.T, r rig) {
		r.bury(3000)
		r.listed()
		stop, start := make(chan struct{}), time.Now()
		opts := deadletter.Options{Stop: stop, Progress: when(func(r deadletter.Result) bool { return r.Removed > 20 }, func() { close(stop) })}
		result, err := deadletter.Replay(r.Ctx(), r.conn, r.Queue, deadletter.ReplayOptions{Options: opts, Rate: 40})
		testkit.ErrorIs(t, err, deadletter.ErrStopped)
		if allowed := 1 + 40*time.Since(start).Seconds(); float64(result.Removed) > allowed {
			t.Errorf("replayed %d, and the rate allows %.0f", result.Removed, allowed)
		}
		r.sameIDs("replayed", r.drain(r.Queue), testkit.Numbers(result.Removed))
		r.sameIDs("left", r.drain(r.dead), testkit.Numbers(3000)[result.Removed:])
	})
}

// noneLost checks that each of n messages is in the queue, or still dead.
func (r rig) noneLost(n int) {
	r.AwaitQueue(r.dead, func(q pubsubtest.QueueInfo) bool { return q.Unacked == 0 })
	missing, _ := lo.Difference(testkit.Numbers(n), slices.Concat(r.drain(r.Queue), r.drain(r.dead)))
	r.sameIDs("missing", missing, nil)
}

func TestLostConnectionFailsAReplayAndLosesNothing(t *testing.T) {
	eachType(t, func(_ *testing.T, r rig) {
		r.bury(500)
		conn, proxy := r.Proxied()
		opts := deadletter.ReplayOptions{Options: deadletter.Options{Progress: when(removedSome, proxy.Cut)}, Rate: 200}
		if _, err := deadletter.Replay(r.Ctx(), conn, r.Queue, opts); err == nil {
			r.T.Error("the replay reported success")
		}
		r.noneLost(500)
	})
}

func TestFrozenLinkOutlastsNoContext(t *testing.T) {
	t.Parallel()
	r := newRig(t, pubsub.QueueTypeQuorum)
	r.bury(500)
	conn, proxy := r.Proxied()
	endsWithContext(t, "Replay", func(ctx context.Context) error {
		opts := deadletter.ReplayOptions{Options: deadletter.Options{Progress: when(seenSome, proxy.BlackHole)}}
		return lo.T2(deadletter.Replay(ctx, conn, r.Queue, opts)).B
	})
	endsWithContext(t, "Status", func(ctx context.Context) error { return lo.T2(deadletter.Status(ctx, conn, r.Queue)).B })
	proxy.Restore()
	r.noneLost(500)
}

func TestAlarmHoldsUpOnlyPublishing(t *testing.T) {
	t.Parallel()
	r := declare(testkit.On(t, pubsubtest.NewBroker(t, pubsubtest.BrokerOptions{})), pubsub.QueueTypeQuorum)
	r.bury(100)
	r.Must(r.Broker.SetAlarm(r.Ctx(), pubsubtest.DiskAlarm, true))
	r.sameIDs("list", r.listed(), testkit.Numbers(100))
	// The broker stops reading a socket only after its first message.
	var replayed deadletter.Result
	endsWithContext(t, "Replay", func(ctx context.Context) (err error) {
		replayed, err = deadletter.Replay(ctx, r.conn, r.Queue, deadletter.ReplayOptions{})
		return err
	})
	endsWithContext(t, "Import", func(ctx context.Context) error {
		lines := strings.NewReader(strings.Repeat("{}\n", 100))
		return lo.T2(deadletter.Import(ctx, r.conn, lines, deadletter.ImportOptions{Queue: r.Queue})).B
	})
	r.AwaitCounts(r.dead, 100-replayed.Removed, 0)
	_, err := deadletter.Purge(r.Ctx(), r.conn, r.Queue, deadletter.Options{Limit: 60})
	r.Must(err)
	r.AwaitCounts(r.dead, 40-replayed.Removed, 0)
}

// BenchmarkReplay replays 100,000 dead letters with bodies of 100 bytes, and
// reports the most heap that was in use meanwhile.
func BenchmarkReplay(b *testing.B) {
	const n = 100_000
	for _, kind := range []pubsub.QueueType{pubsub.QueueTypeQuorum, pubsub.QueueTypeClassic} {
		b.Run(string(kind), func(b *testing.B) {
			r := newRig(b, kind)
			var peak uint64
			sample := func(deadletter.Result) {
				var stats runtime.MemStats
				runtime.ReadMemStats(&stats)
				peak = max(peak, stats.HeapInuse)
			}
			for b.Loop() {
				b.StopTimer()
				r.bury(n)
				runtime.GC()
				b.StartTimer()
				r.replay(deadletter.Options{Progress: sample})
				b.StopTimer()
				r.AwaitCounts(r.dead, 0, 0)
				r.AwaitCounts(r.Queue, n, 0)
				lo.Must(r.Raw().QueuePurge(r.Queue, false))
				b.StartTimer()
			}
			b.ReportMetric(float64(n*b.N)/b.Elapsed().Seconds(), "msg/s")
			b.ReportMetric(float64(peak)/(1<<20), "peak-heap-MiB")
		})
	}
}
