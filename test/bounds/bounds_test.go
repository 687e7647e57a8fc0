// Package bounds checks that memory stays flat and cost follows the count. Each bound is a benchmark, at a usual size
// and ten times it, and a small test. Run the benchmarks with -benchtime 1x.
//
// Memory is the whole process's, so nothing here runs in parallel.
package bounds

import (
	"fmt"
	"runtime"
	"strconv"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/pubsubtest"
)

func TestMain(m *testing.M) { pubsubtest.Main(m) }

const (
	kiB = 1 << 10
	miB = 1 << 20
)

// live returns the bytes of reachable heap and of goroutine stacks.
func live() int {
	runtime.GC()
	runtime.GC() // the first leaves what pools hold
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc + stats.StackInuse)
}

func growsAtMost(t *testing.T, grown, limit int) {
	t.Helper()
	t.Logf("memory grew by %d KiB", grown/kiB)
	if grown > limit {
		t.Errorf("that is over the limit of %d KiB", limit/kiB)
	}
}

// figures are a benchmark's results, by unit.
type figures map[string]float64

func mebibytes(bytes int) float64 { return float64(bytes) / miB }

// microsEach runs do, and returns its time in microseconds for each of n things.
func microsEach(n int, do func()) float64 {
	start := time.Now()
	do()
	return float64(time.Since(start).Microseconds()) / float64(n)
}

func atBothSizes(b *testing.B, what string, usual int, measure func(r *testkit.Rig, n int) figures) {
	for _, n := range []int{usual, 10 * usual} {
		b.Run(fmt.Sprint(what, "=", n), func(b *testing.B) {
			var result figures
			for b.Loop() {
				result = measure(testkit.Shared(b), n)
			}
			b.ReportMetric(0, "ns/op")
			for unit, value := range result {
				b.ReportMetric(value, unit)
			}
		})
	}
}

// numbered returns a message with a body of its own.
func numbered(i, size int) pubsub.Message {
	return pubsub.Message{Publishing: amqp.Publishing{MessageId: strconv.Itoa(i), Body: make([]byte, size)}}
}

// fill publishes messages 0 to n-1.
func fill(r *testkit.Rig, p *pubsub.Producer, n, size int) {
	for _, chunk := range lo.Chunk(lo.Range(n), 5000) {
		r.Must(p.PublishBatch(r.Ctx(), lo.Map(chunk, func(i, _ int) pubsub.Message { return numbered(i, size) })))
	}
}

// takeAll passes deliveries to settle until it has seen each of the messages 0 to n-1.
func takeAll(r *testkit.Rig, c *pubsub.Consumer, n int, settle func(int, pubsub.Delivery) error) {
	seen := make([]bool, n)
	for left := n; left > 0; {
		d := r.Next(c)
		i, err := strconv.Atoi(d.MessageId)
		r.Must(err)
		r.Must(settle(i, d))
		if !seen[i] {
			seen[i] = true
			left--
		}
	}
}

func ack(_ int, d pubsub.Delivery) error { return d.Ack(false) }
