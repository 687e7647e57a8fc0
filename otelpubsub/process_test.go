package otelpubsub_test

import (
	"context"
	"strconv"
	"testing"
	"time"

	"github.com/samber/mo"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/otelpubsub"
)

func TestARangeLoopsSpanLastsFromHandOverToSettlement(t *testing.T) {
	t.Parallel()
	r := rig{testkit.Shared(t), newSDK(t, otelpubsub.Options{})}
	p, c := r.Pair(r.connect(), pubsub.ConsumerOptions{})
	r.Send(p, "k", "a", "b", "c")
	r.AwaitCounts(r.Queue, 0, 3)
	testkit.Equal(t, "spans started while all is only prefetched", len(r.spans.Started()), 3)
	r.is(0, "messaging.client.consumed.messages")

	before := time.Now()
	d := r.Next(c)
	_, work := r.tracer.Start(d.Context(), "work")
	work.End()
	r.is(1, "pubsub.consumer.unsettled")
	r.processes(0)
	r.Must(d.Ack(false))
	process := r.processes(1)[0]
	testkit.Equal(t, "started at the hand-over", process.StartTime().Before(before), false)
	r.childOf(r.ended(trace.SpanKindInternal, 1)[0], process.SpanContext())
	if took := r.collect()["messaging.process.duration"][0].sum; took <= 0 || took > time.Since(before).Seconds() {
		t.Errorf("the duration is %v s, within %v", took, time.Since(before))
	}

	testkit.ErrorIs(t, d.Ack(false), pubsub.ErrAlreadySettled)
	r.Next(c)
	r.Must(r.Next(c).Ack(true))
	r.processes(3)
	r.is(3, "messaging.process.duration", "pubsub.outcome=ack")
	r.is(0, "pubsub.consumer.unsettled")
}

func TestAHandlersWorkJoinsTheMessagesTrace(t *testing.T) {
	r := newRig(t)
	p, c := r.Pair(r.connect(), pubsub.ConsumerOptions{})
	r.background(func(ctx context.Context) error {
		ctx, _ = r.tracer.Start(ctx, "not the parent")
		return c.Handle(ctx, func(ctx context.Context, d pubsub.Delivery) error {
			if d.RoutingKey == "second" {
				return nil
			}
			return p.PublishMessage(ctx, testkit.Text("second", ""))
		}, pubsub.HandleOptions{})
	})
	r.Send(p, "first", "")
	processes, sends := r.processes(2), r.sends(2)
	r.childOf(processes[0], sends[0].SpanContext())
	r.childOf(sends[1], processes[0].SpanContext())
	r.childOf(processes[1], sends[1].SpanContext())
	r.is(2, "messaging.process.duration", "pubsub.outcome=ack")
	r.is(2, "messaging.client.operation.duration")
}

func TestEachDeliveryOfABatchHasItsOwnSpanAndOutcome(t *testing.T) {
	r := newRig(t)
	p, c := r.Pair(r.connect(), pubsub.ConsumerOptions{})
	r.background(func(ctx context.Context) error {
		return c.HandleBatch(ctx, func(ctx context.Context, msgs []pubsub.Delivery) []error {
			_, batch := r.tracer.Start(ctx, "batch")
			defer batch.End()
			for _, d := range msgs {
				batch.AddLink(trace.LinkFromContext(d.Context()))
			}
			return []error{nil, errBoom, nil}
		}, pubsub.HandleBatchOptions{Size: 3, Wait: time.Hour})
	})
	r.Send(p, "k", "a", "b", "c")
	processes, sends, batch := r.processes(3), r.sends(3), r.ended(trace.SpanKindInternal, 1)[0]
	testkit.Equal(t, "the batch belongs to one message's trace", batch.Parent().IsValid(), false)
	for i, outcome := range []string{"ack", "dead_letter", "ack"} {
		r.childOf(processes[i], sends[i].SpanContext())
		r.has(processes[i], attrs{"pubsub.outcome": outcome})
		testkit.Equal(t, "link", batch.Links()[i].SpanContext.SpanID(), processes[i].SpanContext().SpanID())
	}
}

func TestTheTraceGoesThroughRetriesToTheDeadLetter(t *testing.T) {
	testkit.EachMode(t, func(t *testing.T, opts pubsub.ConsumerOptions) {
		r := rig{testkit.New(t), newSDK(t, otelpubsub.Options{})}
		opts.RetryStrategy = pubsub.NewConstantRetryStrategy(2, 10*time.Millisecond)
		conn := r.connect()
		p, c := r.Pair(conn, opts)
		r.Send(p, "k", "a")
		for range 3 {
			r.Must(r.Next(c).Settle(errBoom))
		}
		r.Expect(r.Consumer(conn, pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: r.Queue + ".deadLetter", Existing: true}}), "a")

		processes, send := r.processes(4), r.sends(1)[0]
		for _, process := range processes {
			r.childOf(process, send.SpanContext())
		}
		for i, outcome := range []string{"retry", "retry", "dead_letter"} {
			r.has(processes[i], attrs{
				"pubsub.outcome": outcome, "pubsub.message.attempts": strconv.Itoa(i), "error.type": "rejected",
				"messaging.destination.name": r.Exchange + ":k:" + r.Queue,
			})
			testkit.Equal(t, "cause", processes[i].Status().Description, "boom")
		}
		r.is(2, "pubsub.consumer.retries")
		r.is(1, "pubsub.consumer.dead_letters")
		r.is(1, "messaging.client.sent.messages")
	})
}

func TestTheTraceGoesThroughDefer(t *testing.T) {
	r := newRig(t)
	p, c := r.Pair(r.connect(), pubsub.ConsumerOptions{Defer: 20 * time.Millisecond})
	r.Send(p, "k", "a")
	r.Expect(c, "a")
	process := r.processes(1)[0]
	r.childOf(process, r.sends(1)[0].SpanContext())
	r.has(process, attrs{"messaging.destination.name": r.Exchange + ":k:" + r.Queue})
}

func TestTheTraceGoesThroughADelay(t *testing.T) {
	r := newRig(t)
	conn := r.connect()
	c := r.Consumer(conn, pubsub.ConsumerOptions{})
	msg := testkit.Text(r.Queue, "a")
	msg.Delay = 20 * time.Millisecond
	r.Must(r.Producer(conn, pubsub.ProducerOptions{}).PublishMessage(r.Ctx(), msg))
	r.Expect(c, "a")
	send, process := r.sends(1)[0], r.processes(1)[0]
	r.childOf(process, send.SpanContext())
	testkit.Equal(t, "name", send.Name(), "send amq.default")
	r.has(send, attrs{"pubsub.message.delay": "0.02", "messaging.destination.name": r.Queue})
	r.has(process, attrs{"messaging.destination.name": r.Queue})
}

func TestOnlyAFailureIsAnError(t *testing.T) {
	r := newRig(t)
	p, c := r.Pair(r.connect(), pubsub.ConsumerOptions{
		EnableDeadLetter: mo.Some(false), RetryStrategy: pubsub.NewConstantRetryStrategy(1, 10*time.Millisecond),
	})
	r.Send(p, "k", "a")
	r.Must(r.Next(c).Reject(true))
	r.Must(r.Next(c).Settle(pubsub.Postpone(10 * time.Millisecond)))
	r.Must(r.Next(c).Settle(context.DeadlineExceeded))
	r.Must(r.Next(c).Reject(false))
	processes := r.processes(4)
	for i, want := range [][2]string{{"requeue", ""}, {"postpone", ""}, {"retry", "timeout"}, {"discard", "rejected"}} {
		r.has(processes[i], attrs{"pubsub.outcome": want[0], "error.type": want[1]})
		testkit.Equal(t, want[0]+" is an error", processes[i].Status().Code == codes.Error, want[1] != "")
		r.is(1, "messaging.process.duration", "pubsub.outcome="+want[0], "error.type="+want[1])
	}
	r.is(1, "pubsub.consumer.retries")
	r.is(0, "pubsub.consumer.dead_letters")
}

func TestAPanicReachesTheSpan(t *testing.T) {
	r := newRig(t)
	p, c := r.Pair(r.connect(), pubsub.ConsumerOptions{})
	r.background(func(ctx context.Context) error {
		return c.Handle(ctx, func(context.Context, pubsub.Delivery) error { panic("boom") }, pubsub.HandleOptions{})
	})
	r.Send(p, "k", "a")
	testkit.Equal(t, "cause", r.processes(1)[0].Status().Description, "panic: boom")
}

func TestAutoAckEndsTheSpanAtTheHandOver(t *testing.T) {
	r := newRig(t)
	p, c := r.Pair(r.connect(), pubsub.ConsumerOptions{AutoAck: true})
	r.Send(p, "k", "a")
	d := r.Next(c)
	process := r.processes(1)[0]
	r.has(process, attrs{"pubsub.outcome": "ack"})
	testkit.Equal(t, "the context's span", trace.SpanContextFromContext(d.Context()), process.SpanContext())
}

func TestAStaleDeliverysSpanEndsWithoutTheApplication(t *testing.T) {
	r := newRig(t)
	conn, proxy := r.proxied()
	p, c := r.Pair(conn, pubsub.ConsumerOptions{})
	r.Send(p, "k", "a")
	held := r.Next(c)
	proxy.Cut()
	stale := r.processes(1)[0]
	r.has(stale, attrs{"pubsub.outcome": "stale", "error.type": "stale"})
	testkit.Equal(t, "cause", stale.Status().Description, pubsub.ErrStaleDelivery.Error())
	r.is(0, "pubsub.consumer.unsettled")
	testkit.ErrorIs(t, held.Ack(false), pubsub.ErrStaleDelivery)

	r.Next(c)
	r.Must(c.Close())
	again := r.processes(2)[1]
	r.has(again, attrs{"pubsub.outcome": "stale", "pubsub.message.redelivered": "true"})
	r.childOf(again, r.sends(1)[0].SpanContext())
	r.is(0, "pubsub.consumer.unsettled")
}

func TestServerNamedQueuesShareOneSeries(t *testing.T) {
	r := newRig(t)
	conn := r.connect()
	for i := range 3 {
		p, c := r.Pair(conn, pubsub.ConsumerOptions{Queue: pubsub.Queue{Exclusive: true}})
		key := "key" + strconv.Itoa(i)
		r.Send(p, key, "a")
		r.Expect(c, "a")
		process := r.processes(i + 1)[i]
		testkit.Equal(t, "name", process.Name(), "process amq.gen-{id}")
		r.has(process, attrs{"messaging.destination.anonymous": "true", "messaging.destination.name": r.Exchange + ":" + key + ":" + c.Queue()})
	}
	for name, points := range r.collect() {
		testkit.Equal(t, "series of "+name, len(points), 1)
	}
	r.is(3, "messaging.client.consumed.messages")
}
