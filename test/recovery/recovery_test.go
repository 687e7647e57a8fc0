// Package recovery measures how soon consumers are back at work after a cut.
package recovery

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/samber/lo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/pubsubtest"
)

func TestMain(m *testing.M) { pubsubtest.Main(m) }

// rest lies between cuts, so that each is a new failure and meets no back-off from the last.
const rest = time.Second

// BenchmarkRecovery times a cut up to the moment when every consumer has had a delivery on the new connection. Run it
// with a count, such as -benchtime 21x.
func BenchmarkRecovery(b *testing.B) {
	for _, queueType := range []pubsub.QueueType{pubsub.QueueTypeQuorum, pubsub.QueueTypeClassic} {
		for _, size := range []struct{ consumers, bindings int }{{1, 1}, {20, 10}, {200, 10}} {
			b.Run(fmt.Sprintf("%s/consumers=%d/bindings=%d", queueType, size.consumers, size.bindings), func(b *testing.B) {
				f := newFleet(b, queueType, size.consumers, size.bindings)
				var times []time.Duration
				for b.Loop() {
					f.hold(len(times))
					time.Sleep(rest)
					times = append(times, f.cut())
				}
				slices.Sort(times)
				b.ReportMetric(0, "ns/op")
				b.ReportMetric(times[len(times)/2].Seconds()*1000, "median-ms")
				b.ReportMetric(slices.Max(times).Seconds()*1000, "worst-ms")
			})
		}
	}
}

func TestManyConsumersResumeWithAllTheirBindings(t *testing.T) {
	const bindings = 3
	f := newFleet(t, pubsub.QueueTypeQuorum, 10, bindings)
	for round := range bindings {
		f.hold(round)
		f.cut()
	}
}

// fleet is consumers that share a connection, each with a queue of its own and the same keys.
type fleet struct {
	*testkit.Rig
	proxy     *pubsubtest.Proxy
	producer  *pubsub.Producer // is not cut
	consumers []*pubsub.Consumer
	keys      []string
	held      string
}

func newFleet(tb testing.TB, queueType pubsub.QueueType, consumers, bindings int) *fleet {
	f := &fleet{Rig: testkit.Shared(tb), keys: testkit.Numbers(bindings)}
	queues := lo.Times(consumers, func(i int) string { return fmt.Sprint(f.Queue, "-", i) })
	raw := f.Raw()
	tb.Cleanup(func() { // so that they do not weigh on the next measurement
		for _, queue := range queues {
			for _, name := range []string{queue, queue + ".deadLetter"} {
				_, err := raw.QueueDelete(name, false, false, false)
				f.Must(err)
			}
		}
	})
	var conn *pubsub.Connection
	conn, f.proxy = f.Proxied()
	for _, queue := range queues {
		opts := pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: queue, Type: queueType}}
		f.consumers = append(f.consumers, f.Consumer(conn, f.Bound(opts, f.keys...)))
	}
	f.producer = f.Producer(f.Connect(), pubsub.ProducerOptions{Exchange: f.Topic()})
	return f
}

// hold leaves every consumer with one unsettled delivery, which the broker delivers again after a cut.
func (f *fleet) hold(round int) {
	f.held = fmt.Sprint("round ", round)
	f.Send(f.producer, f.keys[round%len(f.keys)], f.held)
	for _, c := range f.consumers {
		testkit.Equal(f.T, "body", string(f.Next(c).Body), f.held)
	}
}

func (f *fleet) cut() time.Duration {
	start := time.Now()
	f.proxy.Cut()
	deliveries := lo.Map(f.consumers, func(c *pubsub.Consumer, _ int) pubsub.Delivery { return f.Next(c) })
	took := time.Since(start)
	for _, d := range deliveries {
		testkit.Equal(f.T, "body", string(d.Body), f.held)
		testkit.Equal(f.T, "redelivered", d.Redelivered, true)
		f.Must(d.Ack(false))
	}
	for _, d := range deliveries {
		f.AwaitCounts(d.Queue(), 0, 0)
	}
	return took
}
