// Package interop_test puts Node's amqplib on the other side of the broker.
package interop_test

import (
	"errors"
	"os/exec"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/proc"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/pubsubtest"
)

func TestMain(m *testing.M) { pubsubtest.Main(m) }

func peer(r *testkit.Rig, command string, args ...string) {
	r.T.Helper()
	node := lo.FirstOr(proc.Find(proc.Tools("node"), "bin/node"), "node")
	if out, err := exec.CommandContext(r.Ctx(), node, append([]string{"peer.js", command, r.URI}, args...)...).CombinedOutput(); err != nil {
		r.T.Fatalf("%v (`make setup` installs Node and amqplib)\n%s", err, out)
	}
}

func visible(d pubsub.Delivery) amqp.Delivery {
	d.Acknowledger, d.ConsumerTag, d.DeliveryTag = nil, "", 0
	d.Headers = lo.OmitByKeys(d.Headers, []string{"x-delivery-count"})
	return d.Delivery
}

func TestItsMessagesGoThroughDeferRetryAndDeadLetterUnchanged(t *testing.T) {
	testkit.EachMode(t, func(t *testing.T, opts pubsub.ConsumerOptions) {
		r := testkit.New(t)
		conn := r.Connect()
		plain := func(suffix string) pubsub.ConsumerOptions {
			return r.Bound(pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: r.Queue + suffix}}, "#")
		}
		r.Must(conn.Declare(r.Ctx(), pubsub.Topology{Consumers: []pubsub.ConsumerOptions{plain("-untouched")}}))
		direct := r.Consumer(conn, plain("-direct"))
		opts.Defer, opts.RetryStrategy = 20*time.Millisecond, pubsub.NewConstantRetryStrategy(2, 110*time.Millisecond)
		c := r.Consumer(conn, r.Bound(opts, "#"))

		peer(r, "publish", r.Exchange, "order.paid")
		original := visible(r.Next(direct))
		testkit.Equal(t, "id and number of headers", []any{original.MessageId, len(original.Headers)}, []any{"", 14})
		for range 3 {
			d := r.Next(c)
			testkit.Equal(t, "delivery", visible(d), original)
			r.Must(d.Settle(errors.New("given up")))
		}
		peer(r, "compare", r.Queue+"-untouched", r.Queue+".deadLetter")
	})
}

func TestItReadsOurMessages(t *testing.T) {
	r := testkit.New(t)
	conn := r.Connect()
	r.Must(conn.Declare(r.Ctx(), pubsub.Topology{Queues: []pubsub.Queue{{Name: r.Queue}}}))
	p := r.Producer(conn, pubsub.ProducerOptions{})
	msg := lo.Must(pubsub.Encode(pubsub.JSONCodec[struct{ ID int }]{}, struct{ ID int }{7}))
	msg.Headers = amqp.Table{"big": 1 << 40, "list": []string{"a", "b"}, "map": map[string]uint{"n": 1}}
	for _, delay := range []time.Duration{0, 110 * time.Millisecond} {
		r.Must(p.PublishMessage(r.Ctx(), pubsub.Message{RoutingKey: r.Queue, Delay: delay, Publishing: msg}))
		peer(r, "read", r.Queue)
	}
}
