package deadletter_test

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/deadletter"
	"github.com/pubsub/pubsub/internal/envelope"
	"github.com/pubsub/pubsub/internal/message"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/pubsubtest"
)

func TestMain(m *testing.M) { pubsubtest.Main(m) }

// rig is a queue with its dead-letter queue.
type rig struct {
	*testkit.Rig
	conn *pubsub.Connection
	dead string
}

func newRig(tb testing.TB, kind pubsub.QueueType) rig { return declare(testkit.Shared(tb), kind) }

func declare(r *testkit.Rig, kind pubsub.QueueType) rig {
	conn := r.Connect()
	r.Must(conn.Declare(r.Ctx(), pubsub.Topology{Queues: []pubsub.Queue{{Name: r.Queue, Type: kind}}}))
	return rig{r, conn, r.Queue + ".deadLetter"}
}

// eachType runs a test in parallel for both types of queue.
func eachType(t *testing.T, test func(*testing.T, rig)) {
	testkit.EachQueueType(t, func(t *testing.T, kind pubsub.QueueType) { test(t, newRig(t, kind)) })
}

// bury adds n dead letters with the ids 0, 1 and so on. Those with an even id
// have the cause "even", and the others "odd".
func (r rig) bury(n int) {
	r.buryBodies(n, func(i int) []byte { return fmt.Appendf(nil, "%0100d", i) })
}

func (r rig) buryBodies(n int, body func(int) []byte) {
	producer := r.Producer(r.conn, pubsub.ProducerOptions{})
	for _, chunk := range lo.Chunk(lo.Range(n), 5000) {
		r.Must(producer.PublishBatch(r.Ctx(), lo.Map(chunk, func(i, _ int) pubsub.Message {
			original := amqp.Delivery{Exchange: "shop", RoutingKey: "order.paid", MessageId: strconv.Itoa(i), Body: body(i)}
			fate := envelope.Fate{Queue: r.Queue, Cause: lo.Ternary(i%2 == 0, "even", "odd"), Attempts: 3, At: time.Now()}
			return pubsub.Message{RoutingKey: r.dead, Publishing: envelope.Dead(&original, fate, message.FrameSize)}
		})))
	}
}

func (r rig) letters(opts deadletter.Options) (all []deadletter.Letter) {
	_, err := deadletter.List(r.Ctx(), r.conn, r.Queue, opts, func(l deadletter.Letter) error {
		all = append(all, l)
		return nil
	})
	r.Must(err)
	return all
}

// listed returns the ids that List finds.
func (r rig) listed() (ids []string) {
	_, err := deadletter.List(r.Ctx(), r.conn, r.Queue, deadletter.Options{}, func(l deadletter.Letter) error {
		ids = append(ids, l.MessageId)
		return nil
	})
	r.Must(err)
	return ids
}

// drain empties a queue without the library, and returns the ids.
func (r rig) drain(queue string) []string {
	ch := r.Raw()
	defer ch.Close()
	state, err := ch.QueueDeclarePassive(queue, true, false, false, false, nil)
	r.Must(err)
	deliveries, err := ch.Consume(queue, "", true, false, false, false, nil)
	r.Must(err)
	return lo.Times(state.Messages, func(int) string { return testkit.Receive(r.T, deliveries).MessageId })
}

func (r rig) replay(opts deadletter.Options) deadletter.Result {
	result, err := deadletter.Replay(r.Ctx(), r.conn, r.Queue, deadletter.ReplayOptions{Options: opts})
	r.Must(err)
	return result
}

// sameIDs is Equal for long lists.
func (r rig) sameIDs(what string, got, want []string) {
	r.T.Helper()
	if slices.Equal(got, want) {
		return
	}
	at := 0
	for at < min(len(got), len(want)) && got[at] == want[at] {
		at++
	}
	r.T.Fatalf("%s: %d ids, want %d; from index %d they are %v, want %v",
		what, len(got), len(want), at, lo.Slice(got, at, at+5), lo.Slice(want, at, at+5))
}

func parity(n, rest int) []string {
	return lo.Filter(testkit.Numbers(n), func(_ string, i int) bool { return i%2 == rest })
}

func ignore(deadletter.Letter) error { return nil }

// when returns a Progress that calls act the first time that ok holds.
func when(ok func(deadletter.Result) bool, act func()) func(deadletter.Result) {
	var once sync.Once
	return func(r deadletter.Result) {
		if ok(r) {
			once.Do(act)
		}
	}
}

func seenSome(r deadletter.Result) bool    { return r.Seen > 0 }
func removedSome(r deadletter.Result) bool { return r.Removed > 0 }

// endsWithContext checks that call returns its context's error, far sooner than a
// heartbeat would free it.
func endsWithContext(t *testing.T, what string, call func(context.Context) error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 1500*time.Millisecond)
	defer cancel()
	testkit.ErrorIs(t, call(ctx), context.DeadlineExceeded)
	if deadline, _ := ctx.Deadline(); time.Since(deadline) > 2*time.Second {
		t.Errorf("%s returned %v after its deadline", what, time.Since(deadline))
	}
}
