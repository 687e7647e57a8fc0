package pubsub_test

import (
	"strconv"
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

func TestDeferHoldsTheFirstDeliveryAndShowsTheOriginal(t *testing.T) {
	testkit.EachMode(t, func(t *testing.T, opts pubsub.ConsumerOptions) {
		r := testkit.Shared(t)
		conn := r.Connect()
		opts.Defer, opts.RetryStrategy = 250*ms, pubsub.NewConstantRetryStrategy(1, 10*ms)
		p, c := r.Pair(conn, opts)
		plain := r.Consumer(conn, r.Bound(pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: r.Queue + "-plain"}}, "#"))
		msg := fullPublishing()
		msg.Headers["CC"] = []string{"copy"}
		sent := time.Now()
		r.Must(p.Publish(r.Ctx(), "order.paid", msg))
		original := r.Next(plain)
		r.Must(original.Ack(false))
		for attempt := range 2 {
			d := r.Next(c)
			notEarly(t, sent, 250*ms)
			testkit.Equal(t, "delivery", visible(d.Delivery), visible(original.Delivery))
			testkit.Equal(t, "attempts", d.Attempts(), attempt)
			r.Must(d.Reject(false))
		}
		r.AwaitCounts(r.Queue+".deadLetter", 1, 0)
		r.AwaitCounts(plain.Queue(), 0, 0)
	})
}

func TestBindingsChangedAtRunTimeAreDeferredToo(t *testing.T) {
	r := inspectedRig(t)
	conn := r.Connect()
	c := r.Consumer(conn, r.Bound(pubsub.ConsumerOptions{Defer: time.Hour}, "old"))
	p := r.Producer(conn, pubsub.ProducerOptions{Exchange: r.Topic()})
	r.Must(c.SetBindings(r.Ctx(), []pubsub.Binding{r.Key("new")}))
	testkit.Equal(t, "routed", routed(r, p, "old", "new"), []string{"new"})
	r.AwaitCounts(r.Queue+".defer", 1, 0)
	r.AwaitCounts(r.Queue, 0, 0)
}

func TestTurningDeferOnAndOffUnderLoadDoublesAndDropsNothing(t *testing.T) {
	testkit.EachQueueType(t, func(t *testing.T, queueType pubsub.QueueType) {
		r := testkit.Shared(t)
		deploy := func(delay time.Duration) {
			conn := r.Connect()
			opts := r.Bound(pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: r.Queue, Type: queueType}, Defer: delay}, "a", "b")
			r.Must(conn.Declare(r.Ctx(), pubsub.Topology{Consumers: []pubsub.ConsumerOptions{opts}}))
			r.Must(conn.Close())
		}
		deploy(0)
		p := r.Producer(r.Connect(), pubsub.ProducerOptions{Exchange: r.Topic()})
		var stop atomic.Bool
		sent := 0
		load := testkit.Go(func() error {
			for ; !stop.Load(); sent += 2 {
				if err := p.PublishBatch(r.Ctx(), []pubsub.Message{testkit.Text("a", strconv.Itoa(sent)), testkit.Text("b", strconv.Itoa(sent+1))}); err != nil {
					return err
				}
			}
			return nil
		})
		length := func(queue string) int { return lo.Must(r.Broker.Queue(r.Ctx(), queue)).Ready }
		for _, delay := range []time.Duration{time.Hour, time.Hour, 0, time.Hour, 0} {
			deploy(delay)
			target := lo.Ternary(delay > 0, r.Queue+".defer", r.Queue)
			before := length(target)
			r.AwaitQueue(target, func(q pubsubtest.QueueInfo) bool { return q.Ready > before+10 })
		}
		stop.Store(true)
		r.Must(testkit.Receive(t, load))
		stored := bodies(append(r.Drain(r.Queue), r.Drain(r.Queue+".defer")...))
		testkit.Equal(t, "stored, distinct", []int{len(stored), len(lo.Uniq(stored))}, []int{sent, sent})
	})
}

func TestRemovingABindingAfterDeferWasTurnedOffRemovesIt(t *testing.T) {
	r := rig(t)
	conn := r.Connect()
	r.Must(r.Consumer(conn, r.Bound(pubsub.ConsumerOptions{Defer: time.Hour}, "a", "b")).Close())
	c := r.Consumer(conn, r.Bound(pubsub.ConsumerOptions{}, "a", "b"))
	r.Must(c.RemoveBinding(r.Ctx(), r.Key("a")))
	testkit.Equal(t, "routed", routed(r, r.Producer(conn, pubsub.ProducerOptions{Exchange: r.Topic()}), "a", "b"), []string{"b"})
	r.Expect(c, "b")
}

func delayed(key, body string, delay time.Duration) pubsub.Message {
	msg := testkit.Text(key, body)
	msg.Delay = delay
	return msg
}

func TestADelayedMessageArrivesAsItWasSent(t *testing.T) {
	for _, via := range []string{"queue", "exchange", "amq.topic"} {
		t.Run(via, func(t *testing.T) {
			r := rig(t)
			conn := r.Connect()
			// The exchange shares the queue's name, and their ladders must not mix.
			exchange := pubsub.Exchange{Name: map[string]string{"exchange": r.Queue, "amq.topic": via}[via]}
			opts := pubsub.ConsumerOptions{RetryStrategy: pubsub.NewLazyRetryStrategy(1)}
			if exchange.Name != "" {
				opts.Exchanges, opts.Bindings = []pubsub.Exchange{exchange}, []pubsub.Binding{{Exchange: exchange.Name, RoutingKey: r.Queue}}
			}
			c := r.Consumer(conn, opts)
			p := r.Producer(conn, pubsub.ProducerOptions{Exchange: exchange, AllowUnroutable: exchange.Name != ""})
			msg := pubsub.Message{RoutingKey: r.Queue, Publishing: fullPublishing()}
			r.Must(p.PublishMessage(r.Ctx(), msg))
			original := r.Next(c)

			r.Must(p.PublishMessage(r.Ctx(), delayed(r.Queue, "much later", time.Hour)))
			msg.Delay = 230 * ms
			sent := time.Now()
			r.Must(p.PublishMessage(r.Ctx(), msg))
			testkit.Equal(t, "the caller's message", msg.Publishing, fullPublishing())
			for attempt := range 2 {
				d := r.Next(c)
				notEarly(t, sent, msg.Delay)
				testkit.Equal(t, "delivery", visible(d.Delivery), visible(original.Delivery))
				testkit.Equal(t, "attempts", d.Attempts(), attempt)
				r.Must(d.RejectWithRetry(0))
			}
		})
	}
}

func TestADelayAndADeferAddUp(t *testing.T) {
	r := rig(t)
	conn := r.Connect()
	c := r.Consumer(conn, r.Bound(pubsub.ConsumerOptions{Defer: 200 * ms}, "#"))
	p := r.Producer(conn, pubsub.ProducerOptions{Exchange: r.Topic(), AllowUnroutable: true})
	sent := time.Now()
	r.Must(p.PublishMessage(r.Ctx(), delayed("k", "body", 200*ms)))
	d := r.Next(c)
	notEarly(t, sent, 400*ms)
	testkit.Equal(t, "delivery", []any{d.Exchange, d.RoutingKey, len(visible(d.Delivery).Headers)}, []any{r.Exchange, "k", 0})
}

func TestADelayThatCouldLoseTheMessageIsRefused(t *testing.T) {
	r := inspectedRig(t)
	conn := r.Connect()
	strict := r.Producer(conn, pubsub.ProducerOptions{Exchange: r.Topic()})
	err := strict.PublishMessage(r.Ctx(), delayed("k", "", time.Second))
	hasOnlyFate(t, err, pubsub.ErrInvalidMessage)
	testkit.ErrorSays(t, err, "AllowUnroutable")

	p := r.Producer(conn, pubsub.ProducerOptions{AllowUnroutable: true})
	err = p.PublishMessage(r.Ctx(), delayed(r.Queue, "", time.Second))
	hasOnlyFate(t, err, pubsub.ErrUnroutable)
	testkit.ErrorSays(t, err, "needs queue")
	missing := delayed("k", "", time.Second)
	missing.Exchange = mo.Some(r.Exchange + "-missing")
	hasOnlyFate(t, p.PublishMessage(r.Ctx(), missing), pubsub.ErrRefused)
	crowded := delayed(r.Queue, "", time.Second)
	crowded.Headers = amqp.Table{"h": strings.Repeat("x", 129_800)}
	hasOnlyFate(t, p.PublishMessage(r.Ctx(), crowded), pubsub.ErrInvalidMessage)

	queues, err := r.Broker.Queues(r.Ctx())
	r.Must(err)
	testkit.Equal(t, "queues left behind", lo.Filter(queues, func(q string, _ int) bool { return strings.Contains(q, r.Queue[2:]) }), []string{})
}

func TestADelayReachesAQueueThatWasDeletedAndDeclaredAgain(t *testing.T) {
	r := rig(t)
	raw, p := r.Raw(), r.Producer(r.Connect(), pubsub.ProducerOptions{})
	for _, body := range []string{"first", "second"} {
		r.Must(lo.T2(raw.QueueDeclare(r.Queue, true, false, false, false, nil)).B)
		r.Must(p.PublishMessage(r.Ctx(), delayed(r.Queue, body, 1100*ms)))
		testkit.Equal(t, "body", string(r.Take(raw, r.Queue).Body), body)
		r.Must(lo.T2(raw.QueueDelete(r.Queue, false, false, false)).B)
	}
}

func TestDelayedMessagesWithNoRouteHoldUpNoOther(t *testing.T) {
	r := inspectedRig(t)
	conn := r.Connect()
	c := r.Consumer(conn, r.Bound(pubsub.ConsumerOptions{}, "routable"))
	p := r.Producer(conn, pubsub.ProducerOptions{Exchange: r.Topic(), AllowUnroutable: true})
	msgs := lo.Times(100, func(int) pubsub.Message { return delayed("nowhere", "", 100*ms) })
	r.Must(p.PublishBatch(r.Ctx(), append(msgs, delayed("routable", "body", 100*ms))))
	r.Expect(c, "body") // a stalled rung would hold it for three minutes
	r.AwaitCounts(r.Exchange+".exchangeDelay.unrouted", 0, 0)
}
