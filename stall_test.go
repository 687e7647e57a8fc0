package pubsub_test

import (
	"context"
	"errors"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"
	"github.com/samber/mo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/pubsubtest"
)

// impatient options notice a stall after the given time, and a frozen link not within any test.
func impatient(uri string, timeout time.Duration) pubsub.ConnectionOptions {
	return pubsub.ConnectionOptions{
		URI: uri, Config: amqp.Config{Heartbeat: 10 * time.Minute},
		StallTimeout: mo.Some(timeout), AuditInterval: mo.Some(time.Duration(0)),
	}
}

// giveFault makes a quorum queue unavailable, until the returned function is called.
func giveFault(r *testkit.Rig, queue string, fault pubsubtest.QueueFault) (mend func()) {
	r.Must(r.Broker.SetQueueFault(r.Ctx(), queue, fault, true))
	return func() { r.Must(r.Broker.SetQueueFault(context.Background(), queue, fault, false)) }
}

func TestASocketThatGetsNoAnswersIsReplaced(t *testing.T) {
	type user struct {
		*testkit.Rig
		conn *pubsub.Connection
		p    *pubsub.Producer
		c    *pubsub.Consumer
		held pubsub.Delivery
	}
	retry := func(u user) {
		_ = u.held.Reject(false) // if it is stale, it comes again too
		skipUntil(u.Rig, u.c.Consume(), "first")
	}
	for name, act := range map[string]func(user){
		"a publish": func(u user) { u.Send(u.p, "k", "second") },
		"publishes that each give up sooner": func(u user) {
			testkit.Eventually(u.T, "a confirm", func() bool { return u.p.PublishMessage(u.Within(300*ms), testkit.Text("k", "")) == nil })
		},
		"a binding": func(u user) {
			u.Must(u.c.AddBinding(u.Ctx(), u.Key("new")))
			testkit.Eventually(u.T, "the binding", func() bool {
				bindings, _ := u.Broker.Bindings(u.Ctx(), u.Queue)
				return slices.ContainsFunc(bindings, func(b pubsubtest.BindingInfo) bool { return b.RoutingKey == "new" })
			})
		},
		"a new consumer": func(u user) {
			u.Must(u.Consumer(u.conn, pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: u.Queue + "-new"}}).Ready(u.Ctx()))
		},
		"a subscription": func(u user) {
			u.Must(u.c.SetPrefetch(u.Ctx(), 5))
			skipUntil(u.Rig, u.c.Consume(), "first")
		},
		"a retry":  retry,
		"a commit": retry,
	} {
		t.Run(name, func(t *testing.T) {
			r := inspectedRig(t)
			proxy := pubsubtest.NewProxy(t, r.URI)
			var deaf atomic.Bool
			opts := impatient(proxy.URI(), 2*time.Second)
			opts.BeforeDial = func(_ context.Context, target *pubsub.DialTarget) error {
				target.URI = lo.Ternary(deaf.Load(), r.URI, target.URI)
				return nil
			}
			conn := r.ConnectWith(opts)
			p, c := r.Pair(conn, pubsub.ConsumerOptions{
				RetryStrategy:    pubsub.NewConstantRetryStrategy(1, 10*ms),
				RetryConsistency: lo.Ternary(name == "a commit", pubsub.ConsistentRetry, pubsub.EventuallyConsistentRetry),
			})
			r.Send(p, "k", "first")
			held := r.Next(c)
			deaf.Store(true)
			proxy.Drop(pubsubtest.ToBroker)
			act(user{r, conn, p, c, held})
			testkit.Eventually(t, "the cause to be logged", func() bool { return logged(r, "has not answered") })
		})
	}
}

func TestAQueueThatAnswersNothingDoesNotStopAProducerForGood(t *testing.T) {
	r := inspectedRig(t)
	other := r.Queue + "-other"
	r.Must(r.Connect().Declare(r.Ctx(), pubsub.Topology{Queues: []pubsub.Queue{{Name: r.Queue}, {Name: other}}}))
	p := r.Producer(r.ConnectWith(impatient(r.URI, 2*time.Second)), pubsub.ProducerOptions{})
	r.Send(p, other, "before")
	mend := giveFault(r, r.Queue, pubsubtest.QueueFrozen)

	// A channel's first publish to a quorum queue blocks it in the broker, for longer than this test may take.
	testkit.Eventually(t, "a publish to go unanswered", func() bool {
		err := p.PublishMessage(r.Within(200*ms), testkit.Text(r.Queue, "held"))
		return errors.Is(err, pubsub.ErrUnconfirmed) && errors.Is(err, context.DeadlineExceeded)
	})
	r.Must(p.PublishMessage(r.Within(testkit.Patience/2), testkit.Text(other, "meanwhile")))
	mend()
	r.Send(p, r.Queue, "after")
}

func TestSteadyPublishingIsNotTakenForAStall(t *testing.T) {
	const timeout = 4 * time.Second
	r := rig(t)
	proxy := pubsubtest.NewProxy(t, r.URI)
	conn := r.ConnectWith(impatient(proxy.URI(), timeout))
	p := r.Producer(conn, pubsub.ProducerOptions{AllowUnroutable: true}) // so that no disk is waited for
	r.Send(p, r.Queue, "first")
	proxy.SetDelay(100 * ms) // so that there is always a publish without its confirm
	var pending []*pubsub.Confirmation
	for tick, end := time.Tick(20*ms), time.Now().Add(timeout+500*ms); (<-tick).Before(end); {
		pending = append(pending, p.PublishAsync(r.Ctx(), testkit.Text(r.Queue, "")))
	}
	for _, confirmation := range pending {
		r.Must(confirmation.Wait(r.Ctx()))
	}
	testkit.Equal(t, "reconnects", conn.Stats().Reconnects, 0)
}

// slowConn receives about 1 MiB a second.
type slowConn struct{ net.Conn }

func (c slowConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	time.Sleep(time.Duration(n) * time.Microsecond)
	return n, err
}

func TestAnAnswerBehindSlowDeliveriesIsNotTakenForAStall(t *testing.T) {
	const n = 24
	r := rig(t)
	sender := r.Connect()
	r.Must(sender.Declare(r.Ctx(), pubsub.Topology{Queues: []pubsub.Queue{{Name: r.Queue, Type: pubsub.QueueTypeClassic}}}))
	r.Send(r.Producer(sender, pubsub.ProducerOptions{}), r.Queue, slices.Repeat([]string{strings.Repeat("x", 256<<10)}, n)...)
	opts := impatient(r.URI, 4*time.Second)
	opts.Config.Dial = func(network, addr string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(t.Context(), network, addr)
		return slowConn{conn}, err
	}
	conn := r.ConnectWith(opts)
	c := r.Consumer(conn, pubsub.ConsumerOptions{Queue: pubsub.Queue{Existing: true}, RetryConsistency: pubsub.ConsistentRetry})
	for range n {
		r.Must(r.Next(c).Ack(false)) // the first commit's answer comes after all the deliveries
	}
	testkit.Equal(t, "reconnects", conn.Stats().Reconnects, 0)
}
