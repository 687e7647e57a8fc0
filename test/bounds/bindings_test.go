package bounds

import (
	"fmt"
	"testing"
	"time"

	"github.com/samber/lo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
)

func BenchmarkBindings(b *testing.B) { atBothSizes(b, "bindings", 1000, manyBindings) }

func TestManyBindingsAreAddedRestoredAndRemoved(t *testing.T) { manyBindings(testkit.Shared(t), 200) }

// manyBindings sets n bindings on one consumer, recovers from a cut, routes a message by each, and removes them.
func manyBindings(r *testkit.Rig, n int) figures {
	conn, proxy := r.Proxied()
	consumer := r.Consumer(conn, r.Bound(pubsub.ConsumerOptions{}))
	producer := r.Producer(r.Connect(), pubsub.ProducerOptions{Exchange: r.Topic()})
	ctx, before, result := r.Within(time.Hour), live(), figures{}
	key := func(i int) string { return fmt.Sprintf("customer.%d.order", i) }

	result["bind-µs/binding"] = microsEach(n, func() {
		r.Must(consumer.SetBindings(ctx, lo.Times(n, func(i int) pubsub.Binding { return r.Key(key(i)) })))
	})
	result["B/binding"] = float64(live()-before) / float64(n)
	const more = 20
	result["add-one-more-µs"] = microsEach(more, func() {
		for i := range more {
			r.Must(consumer.AddBinding(ctx, r.Key(key(n+i))))
		}
	})

	r.Send(producer, key(0), "held")
	r.Next(consumer)
	result["recover-µs/binding"] = microsEach(n, func() {
		proxy.Cut()
		r.Expect(consumer, "held")
	})

	msgs := lo.Times(n, func(i int) pubsub.Message {
		msg := numbered(i, 0)
		msg.RoutingKey = key(i)
		return msg
	})
	result["route-µs/msg"] = microsEach(n, func() {
		r.Must(producer.PublishBatch(ctx, msgs))
		takeAll(r, consumer, n, ack)
	})

	result["unbind-µs/binding"] = microsEach(n, func() { r.Must(consumer.SetBindings(ctx, nil)) })
	left, err := r.Broker.Bindings(ctx, r.Queue)
	r.Must(err)
	testkit.Equal(r.T, "bindings left", len(left), 0)
	return result
}
