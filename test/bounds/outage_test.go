package bounds

import (
	"context"
	"testing"
	"time"

	"github.com/samber/lo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
)

// window is the default MaxInFlight.
const window = 2048

func BenchmarkOutage(b *testing.B) {
	atBothSizes(b, "seconds", 6, func(r *testkit.Rig, seconds int) figures {
		o := beginOutage(r)
		offered := 0
		for end := time.Now().Add(time.Duration(seconds) * time.Second); time.Now().Before(end); {
			offered += o.offer()
		}
		grown := live() - o.before
		o.end()
		return figures{"MiB": mebibytes(grown), "offered": float64(offered)}
	})
}

func TestMemoryStaysFlatThroughAnOutage(t *testing.T) {
	o := beginOutage(testkit.Shared(t))
	o.offer()
	early := live()
	for range 15 { // 45 MiB
		o.offer()
	}
	growsAtMost(t, live()-early, miB)
	o.end()
}

// outage has one producer whose window is full of messages that wait for the broker, and another that goes on being
// offered messages which time out.
type outage struct {
	*testkit.Rig
	before   int
	hasty    *pubsub.Producer
	consumer *pubsub.Consumer
	waiting  []*pubsub.Confirmation
	restore  func()
}

func beginOutage(r *testkit.Rig) *outage {
	conn, proxy := r.Proxied()
	patient, consumer := r.Pair(conn, pubsub.ConsumerOptions{})
	o := &outage{Rig: r, hasty: r.Producer(conn, pubsub.ProducerOptions{Exchange: r.Topic()}), consumer: consumer, restore: proxy.Restore}
	conn.Events(r.T.Context()) // and never read
	o.before = live()
	proxy.Refuse()
	testkit.Eventually(r.T, "the outage", func() bool { return conn.Stats().Sockets == 0 })
	ctx := r.Within(time.Hour)
	o.waiting = lo.Times(window, func(i int) *pubsub.Confirmation { return patient.PublishAsync(ctx, numbered(i, kiB)) })
	return o
}

// offer publishes more than a window, and returns how many that was once all have failed.
func (o *outage) offer() int {
	ctx, cancel := context.WithTimeout(context.Background(), 50*time.Millisecond)
	defer cancel()
	results := lo.Times(window*3/2, func(int) *pubsub.Confirmation { return o.hasty.PublishAsync(ctx, numbered(-1, kiB)) })
	for _, result := range results {
		testkit.ErrorIs(o.T, result.Wait(o.T.Context()), pubsub.ErrNotSent)
	}
	return len(results)
}

// end checks that the messages which waited arrive.
func (o *outage) end() {
	o.restore()
	ctx := o.Ctx()
	for _, result := range o.waiting {
		o.Must(result.Wait(ctx))
	}
	takeAll(o.Rig, o.consumer, window, ack)
}
