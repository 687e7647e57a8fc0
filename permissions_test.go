package pubsub_test

import (
	"strings"
	"testing"

	"github.com/samber/mo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/pubsubtest"
)

// limited returns a connection with the given permissions, written as in
// doc/storage.md.
func limited(r *testkit.Rig, configure, write, read string) *pubsub.Connection {
	uri := login(r)
	pattern := func(names string) string {
		return "^(" + strings.NewReplacer("amq.default", `amq\.default`, ".*", `\..*`, "q", r.Queue, "x", r.Exchange, " ", "|").Replace(names) + ")$"
	}
	r.Must(r.Broker.SetPermissions(r.Ctx(), r.Queue, pubsubtest.Permissions{Configure: pattern(configure), Write: pattern(write), Read: pattern(read)}))
	return r.ConnectWith(pubsub.ConnectionOptions{URI: uri})
}

func TestTheDocumentedPermissionsAreEnough(t *testing.T) {
	t.Run("to retry, defer and dead-letter", func(t *testing.T) {
		r := inspectedRig(t)
		p := r.Producer(r.Connect(), pubsub.ProducerOptions{Exchange: r.Topic()})
		c := r.Consumer(limited(r, "q q.*", "q q.* amq.default", "q q.* x"), pubsub.ConsumerOptions{
			Bindings: []pubsub.Binding{r.Key("k")}, Defer: 10 * ms, RetryStrategy: pubsub.NewConstantRetryStrategy(1, 110*ms),
		})
		r.Send(p, "k", "body")
		r.Must(r.Next(c).Reject(false))
		r.Must(r.Next(c).Reject(false))
		r.AwaitCounts(r.Queue+".deadLetter", 1, 0)
	})
	t.Run("to bind an existing queue", func(t *testing.T) {
		r := inspectedRig(t)
		sink(r, pubsub.Queue{}, "old")
		c := r.Consumer(limited(r, "", "q", "q x"), pubsub.ConsumerOptions{Queue: pubsub.Queue{Existing: true}, Bindings: []pubsub.Binding{r.Key("old")}})
		r.Must(c.SetBindings(r.Ctx(), []pubsub.Binding{r.Key("new")}))
		testkit.Equal(t, "routed", routed(r, r.Producer(r.Connect(), pubsub.ProducerOptions{Exchange: r.Topic()}), "old", "new"), []string{"new"})
	})
	for _, name := range []string{"q", "x"} {
		t.Run("to delay to "+name, func(t *testing.T) {
			r := inspectedRig(t)
			c := r.Consumer(r.Connect(), r.Bound(pubsub.ConsumerOptions{}, "#"))
			msg := delayed(r.Queue, "body", 110*ms)
			if name == "x" {
				msg.Exchange = mo.Some(r.Exchange)
			}
			p := r.Producer(limited(r, name+".*", name+" "+name+".*", name+".*"), pubsub.ProducerOptions{AllowUnroutable: true})
			r.Must(p.PublishMessage(r.Ctx(), msg))
			r.Expect(c, "body")
		})
	}
}

func TestAUserWhoMayNotDeclareCanUseWhatExists(t *testing.T) {
	r := inspectedRig(t)
	r.Must(r.Consumer(r.Connect(), r.Bound(pubsub.ConsumerOptions{}, "#")).Close())
	conn := limited(r, "", "x", "q")

	_, err := pubsub.NewConsumer(conn, "indexer", pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: r.Queue}})
	testkit.ErrorSays(t, err, "grant the permission, or set Queue.Existing")

	c := r.Consumer(conn, pubsub.ConsumerOptions{Queue: pubsub.Queue{Existing: true}})
	r.Send(r.Producer(conn, pubsub.ProducerOptions{Exchange: pubsub.Exchange{Name: r.Exchange, Existing: true}}), "k", "body")
	r.Expect(c, "body")
	testkit.Equal(t, "log", r.Logs.String(), "")
}
