package bounds

import (
	"fmt"
	"testing"
	"time"

	"github.com/samber/lo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/pubsubtest"
)

func BenchmarkWaitingRetries(b *testing.B) {
	atBothSizes(b, "retries", 20_000, func(r *testkit.Rig, n int) figures {
		// Long enough for the last to be waiting before the first is due. If it is not, the benchmark fails.
		delay := lo.Ternary(n > 20_000, 50*time.Second, 30*time.Second)
		w := reject(r, n, delay)
		w.awaitAllWaiting()
		took := time.Since(w.due[0].Add(-delay))
		grown := live() - w.before
		return figures{
			"MiB": mebibytes(grown), "reject-µs/msg": float64(took.Microseconds()) / float64(n),
			"latest-ms": w.comeBack().Seconds() * 1000,
		}
	})
}

func TestWaitingRetriesTakeNoMemory(t *testing.T) {
	w := reject(testkit.Shared(t), 3000, 1000*time.Second)
	w.awaitAllWaiting()
	growsAtMost(t, live()-w.before, 3*miB/2) // their bodies alone are 3 MiB
}

func TestManyRetriesAllComeBack(t *testing.T) {
	reject(testkit.Shared(t), 2000, time.Second).comeBack()
}

type waitingRetries struct {
	*testkit.Rig
	consumer *pubsub.Consumer
	delay    time.Duration
	due      []time.Time
	before   int
}

// reject has n messages retried after delay, which is a whole number of seconds with one significant digit.
func reject(r *testkit.Rig, n int, delay time.Duration) *waitingRetries {
	producer, consumer := r.Pair(r.Connect(), pubsub.ConsumerOptions{RetryStrategy: pubsub.NewConstantRetryStrategy(1, delay)})
	fill(r, producer, n, kiB)
	w := &waitingRetries{Rig: r, consumer: consumer, delay: delay, due: make([]time.Time, n)}
	w.before = live()
	for i := range n {
		d := r.Next(consumer)
		testkit.Equal(r.T, "the next message", d.MessageId, fmt.Sprint(i))
		w.due[i] = time.Now().Add(delay)
		r.Must(d.Reject(false))
	}
	return w
}

func (w *waitingRetries) awaitAllWaiting() {
	w.AwaitQueue(fmt.Sprintf("%s.retry.%.0fs", w.Queue, w.delay.Seconds()), func(q pubsubtest.QueueInfo) bool { return q.Ready == len(w.due) })
	w.AwaitCounts(w.Queue, 0, 0)
}

// comeBack takes every retry, and returns by how much the latest was late.
func (w *waitingRetries) comeBack() (latest time.Duration) {
	takeAll(w.Rig, w.consumer, len(w.due), func(i int, d pubsub.Delivery) error {
		testkit.Equal(w.T, "attempts", d.Attempts(), 1)
		latest = max(latest, time.Since(w.due[i]))
		return d.Ack(false)
	})
	return latest
}
