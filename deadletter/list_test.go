package deadletter_test

import (
	"bytes"
	"errors"
	"flag"
	"io"
	"strconv"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/deadletter"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/pubsubtest"
)

// The default is past the 2,000 that a quorum queue gives a consumer with no prefetch.
var many = flag.Int("letters", 2500, "how many dead letters the tests of order use")

func TestLookingKeepsContentsAndOrder(t *testing.T) {
	eachType(t, func(t *testing.T, r rig) {
		n := *many
		r.bury(n)
		r.sameIDs("first list", r.listed(), testkit.Numbers(n))
		testkit.Equal(t, "limited", len(r.letters(deadletter.Options{Limit: 7})), 7)
		_, err := deadletter.Export(r.Ctx(), r.conn, r.Queue, io.Discard, deadletter.Options{Filter: deadletter.Filter{Cause: "odd"}})
		r.Must(err)
		result, err := deadletter.Replay(r.Ctx(), r.conn, r.Queue, deadletter.ReplayOptions{DryRun: true})
		r.Must(err)
		testkit.Equal(t, "dry run", result, deadletter.Result{Total: n, Seen: n, Selected: n})

		enough := errors.New("enough")
		_, err = deadletter.List(r.Ctx(), r.conn, r.Queue, deadletter.Options{}, func(deadletter.Letter) error { return enough })
		testkit.ErrorIs(t, err, enough)
		stop := make(chan struct{})
		_, err = deadletter.List(r.Ctx(), r.conn, r.Queue, deadletter.Options{Stop: stop, Progress: when(seenSome, func() { close(stop) })}, ignore)
		testkit.ErrorIs(t, err, deadletter.ErrStopped)

		r.sameIDs("the queue", r.drain(r.dead), testkit.Numbers(n))
		r.AwaitCounts(r.Queue, 0, 0)
	})
}

func TestLookingPastTheDeliveryLimitDropsNothing(t *testing.T) {
	eachType(t, func(t *testing.T, r rig) {
		r.bury(40)
		first := r.letters(deadletter.Options{})
		for range 25 {
			testkit.Equal(t, "letters", r.letters(deadletter.Options{}), first)
		}
	})
}

func TestLookingNeedsFewChannelsASocket(t *testing.T) {
	t.Parallel()
	r := newRig(t, pubsub.QueueTypeQuorum)
	r.bury(600)
	r.conn = r.ConnectWith(pubsub.ConnectionOptions{Config: amqp.Config{ChannelMax: 2}})
	r.sameIDs("list", r.listed(), testkit.Numbers(600))
	testkit.Equal(t, "sockets afterwards", r.conn.Stats().Sockets, 1)
	r.sameIDs("the queue", r.drain(r.dead), testkit.Numbers(600))
}

func TestLargeBodiesBehindSmallOnesAreReadWhole(t *testing.T) {
	t.Parallel()
	r := newRig(t, pubsub.QueueTypeClassic)
	body := func(i int) []byte { return bytes.Repeat([]byte{byte(i)}, 1+min(i/32, 1)<<20) }
	r.buryBodies(70, body)
	result, err := deadletter.List(r.Ctx(), r.conn, r.Queue, deadletter.Options{}, func(l deadletter.Letter) error {
		if i, _ := strconv.Atoi(l.MessageId); !bytes.Equal(l.Body, body(i)) {
			t.Errorf("body %d differs", i)
		}
		return nil
	})
	r.Must(err)
	testkit.Equal(t, "selected", result.Selected, 70)
}

func TestListShowsWhatTheBrokerGaveUpOnAndStrays(t *testing.T) {
	eachType(t, func(t *testing.T, r rig) {
		raw := r.Raw()
		r.RawPublish(raw, "", r.Queue, amqp.Publishing{MessageId: "expired", Expiration: "1", DeliveryMode: amqp.Persistent})
		r.AwaitCounts(r.dead, 1, 0)
		r.RawPublish(raw, "", r.dead, amqp.Publishing{MessageId: "stray"})
		got := r.letters(deadletter.Options{})
		testkit.Equal(t, "expired", []string{got[0].Cause, got[0].RoutingKey, got[0].Expiration}, []string{"given up by the broker: expired", r.Queue, "1"})
		testkit.Equal(t, "its headers", got[0].Headers, nil)
		testkit.Equal(t, "stray", []any{got[1].MessageId, got[1].Cause, got[1].DiedAt}, []any{"stray", "", time.Time{}})
		testkit.Equal(t, "recent", len(r.letters(deadletter.Options{Filter: deadletter.Filter{NewerThan: time.Hour}})), 1)
	})
}

func TestPurge(t *testing.T) {
	eachType(t, func(t *testing.T, r rig) {
		purge := func(opts deadletter.Options, removed, left int) {
			result, err := deadletter.Purge(r.Ctx(), r.conn, r.Queue, opts)
			r.Must(err)
			testkit.Equal(t, "removed", result.Removed, removed)
			r.AwaitCounts(r.dead, left, 0)
		}
		r.bury(2000)
		purge(deadletter.Options{Filter: deadletter.Filter{Cause: "even"}}, 1000, 1000)
		purge(deadletter.Options{Limit: 100}, 100, 900)
		r.sameIDs("the rest", r.listed(), parity(2000, 1)[100:])
		purge(deadletter.Options{}, 900, 0)
	})
}

func TestStatusCountsEveryPlace(t *testing.T) {
	t.Parallel()
	r := testkit.Shared(t)
	conn := r.Connect()
	producer, consumer := r.Pair(conn, pubsub.ConsumerOptions{Defer: time.Hour, RetryStrategy: pubsub.NewLazyRetryStrategy(1)})
	direct := r.Producer(conn, pubsub.ProducerOptions{})
	r.Send(producer, "key", "deferred", "deferred")
	r.Must(direct.PublishMessage(r.Ctx(), pubsub.Message{RoutingKey: r.Queue, Delay: 500 * time.Second}))
	r.Send(direct, r.Queue, testkit.Numbers(5)...)
	for _, delay := range []time.Duration{900 * time.Second, 900 * time.Second, time.Hour, 72 * time.Hour} {
		r.Must(r.Next(consumer).RejectWithRetry(delay))
	}
	r.Must(r.Next(consumer).DeadLetter(errors.New("no")))
	r.AwaitQueue(r.Queue, func(q pubsubtest.QueueInfo) bool { return q.Unacked == 0 })
	counts, err := deadletter.Status(r.Ctx(), conn, r.Queue)
	r.Must(err)
	testkit.Equal(t, "counts", counts, deadletter.Counts{Consumers: 1, Deferred: 3, Retrying: 4, Dead: 1})

	r.Must(consumer.Close())
	r.Send(direct, r.Queue, testkit.Numbers(6)...)
	counts, err = deadletter.Status(r.Ctx(), conn, r.Queue)
	r.Must(err)
	testkit.Equal(t, "counts", counts, deadletter.Counts{Ready: 6, Deferred: 3, Retrying: 4, Dead: 1})
}

func TestMissingQueuesAndBadOptions(t *testing.T) {
	t.Parallel()
	r := testkit.Shared(t)
	conn := r.Connect()
	_, err := deadletter.Status(r.Ctx(), conn, r.Queue)
	testkit.ErrorIs(t, err, deadletter.ErrNoQueue)
	_, err = deadletter.List(r.Ctx(), conn, r.Queue, deadletter.Options{}, ignore)
	testkit.ErrorIs(t, err, deadletter.ErrNoQueue)
	_, err = deadletter.Purge(r.Ctx(), conn, r.Queue, deadletter.Options{})
	testkit.ErrorIs(t, err, deadletter.ErrNoQueue)
	_, err = deadletter.Purge(r.Ctx(), conn, r.Queue, deadletter.Options{Limit: -1})
	testkit.ErrorSays(t, err, "negative")
	_, err = deadletter.Status(r.Ctx(), conn, string(make([]byte, 250)))
	testkit.ErrorSays(t, err, "255")
	_, err = deadletter.Replay(r.Ctx(), nil, r.Queue, deadletter.ReplayOptions{})
	testkit.ErrorSays(t, err, "nil")
	r.Must(conn.Close())
	_, err = deadletter.Count(r.Ctx(), conn, r.Queue)
	testkit.ErrorIs(t, err, pubsub.ErrClosed)
}
