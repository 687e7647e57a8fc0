package bounds

import (
	"testing"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/pubsubtest"
)

func BenchmarkStalledReader(b *testing.B) {
	atBothSizes(b, "backlog", 20_000, func(r *testkit.Rig, n int) figures {
		consumer, grown := stall(r, n, kiB)
		return figures{"MiB": mebibytes(grown), "drain-µs/msg": microsEach(n, func() { takeAll(r, consumer, n, ack) })}
	})
}

func TestMemoryStaysFlatUnderAStalledReader(t *testing.T) {
	const n = 3000 // 12 MiB
	r := testkit.Shared(t)
	consumer, grown := stall(r, n, 4*kiB)
	growsAtMost(t, grown, 3*miB)
	takeAll(r, consumer, n, ack)
}

// stall builds a backlog for a consumer that nobody reads, and returns by how much memory grew.
func stall(r *testkit.Rig, n, size int) (consumer *pubsub.Consumer, grown int) {
	producer, consumer := r.Pair(r.Connect(), pubsub.ConsumerOptions{})
	consumer.Consume()
	before := live()
	fill(r, producer, n, size)
	r.AwaitQueue(r.Queue, func(q pubsubtest.QueueInfo) bool {
		return q.Unacked == consumer.Stats().Prefetch && q.Ready+q.Unacked == n
	})
	return consumer, live() - before
}
