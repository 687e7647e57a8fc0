package pubsub_test

import (
	"errors"
	"math"
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v4"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"
	"github.com/samber/mo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/pubsubtest"
)

const ms = time.Millisecond

// notEarly allows one millisecond for each rung, which is the broker's resolution.
func notEarly(t testing.TB, since time.Time, delay time.Duration) {
	t.Helper()
	if took := time.Since(since); took < delay-2*ms {
		t.Fatalf("came back after %v, before its delay of %v", took, delay)
	}
}

func TestStrategiesRetryOnScheduleAndThenDeadLetter(t *testing.T) {
	cases := map[string]struct {
		strategy pubsub.RetryStrategy
		delays   []time.Duration
	}{
		"none":        {nil, nil},
		"constant":    {pubsub.NewConstantRetryStrategy(2, 50*ms), []time.Duration{50 * ms, 50 * ms}},
		"immediate":   {pubsub.NewConstantRetryStrategy(2, 0), []time.Duration{0, 0}},
		"exponential": {pubsub.NewExponentialRetryStrategy(3, 30*ms, 2), []time.Duration{30 * ms, 60 * ms, 120 * ms}},
		"lazy":        {pubsub.NewLazyRetryStrategy(3), nil},
		"stepped": {
			pubsub.NewSteppedRetryStrategy(pubsub.RetryStep{Times: 2, Delay: 10 * ms}, pubsub.RetryStep{Times: 1, Delay: 100 * ms}),
			[]time.Duration{10 * ms, 10 * ms, 100 * ms},
		},
		"backoff": {pubsub.NewBackOffRetryStrategy(pubsub.RetryForever, func() backoff.BackOff {
			return backoff.WithMaxRetries(backoff.NewConstantBackOff(40*ms), 2)
		}), []time.Duration{40 * ms, 40 * ms}},
		"own": {pubsub.RetryStrategyFunc(func(d *amqp.Delivery, attempts int) (time.Duration, bool) {
			return 70 * ms, d.RoutingKey == "order.paid" && attempts < 1
		}), []time.Duration{70 * ms}},
	}
	testkit.EachMode(t, func(t *testing.T, opts pubsub.ConsumerOptions) {
		for name, tc := range cases {
			t.Run(name, func(t *testing.T) {
				r := testkit.New(t)
				opts.RetryStrategy = tc.strategy
				p, c := r.Pair(r.Connect(), opts)
				r.Send(p, "order.paid", "body")
				d := r.Next(c)
				for attempt, delay := range tc.delays {
					rejected := time.Now()
					r.Must(d.Reject(false))
					d = r.Next(c)
					notEarly(t, rejected, delay)
					testkit.Equal(t, "attempts", d.Attempts(), attempt+1)
				}
				r.Must(d.Nack(false, false))
				dead := r.Take(r.Raw(), r.Queue+".deadLetter")
				testkit.Equal(t, "body", string(dead.Body), "body")
				testkit.Equal[any](t, "attempts", dead.Headers["x-pubsub-dead-attempts"], int32(len(tc.delays)))
				testkit.Equal(t, "the one line logged is of giving up", r.Logs.Lines() == 1 && logged(r, "given up"), true)
			})
		}
	})
}

func fullPublishing() amqp.Publishing {
	return amqp.Publishing{
		Headers:     amqp.Table{"tenant": "acme", "n": int64(7), "nested": amqp.Table{"list": []any{true, "x"}}},
		ContentType: "text/plain", ContentEncoding: "utf-8", DeliveryMode: amqp.Persistent, Priority: 5,
		CorrelationId: "c", ReplyTo: "r", Expiration: "600000", MessageId: "m", Timestamp: time.Unix(1700000000, 0),
		Type: "t", UserId: "guest", AppId: "a", Body: []byte("body"),
	}
}

// visible is what an application sees of a delivery, without what differs
// between two deliveries of one message.
func visible(d amqp.Delivery) amqp.Delivery {
	d.Acknowledger, d.ConsumerTag, d.DeliveryTag, d.Redelivered = nil, "", 0, false
	d.Headers = lo.OmitByKeys(d.Headers, []string{"x-delivery-count"})
	return d
}

func TestRetryShowsTheOriginalAndReturnsToItsOwnQueueOnly(t *testing.T) {
	testkit.EachMode(t, func(t *testing.T, opts pubsub.ConsumerOptions) {
		r := testkit.Shared(t)
		conn := r.Connect()
		opts.RetryStrategy = pubsub.NewConstantRetryStrategy(2, 110*ms)
		p, c := r.Pair(conn, opts)
		other := r.Consumer(conn, r.Bound(pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: r.Queue + "-other"}}, "#"))
		r.Must(p.Publish(r.Ctx(), "order.paid", fullPublishing()))
		r.Expect(other, "body")

		d := r.Next(c)
		original := visible(d.Delivery)
		testkit.Equal(t, "route", d.Exchange+"/"+d.RoutingKey, r.Exchange+"/order.paid")
		for range 2 {
			r.Must(d.Reject(false))
			d = r.Next(c)
			testkit.Equal(t, "retried delivery", visible(d.Delivery), original)
		}
		r.Must(d.Ack(false))
		r.Send(p, "end", "end")
		r.Expect(other, "end")
	})
}

func TestDeadLetterCarriesItsFate(t *testing.T) {
	testkit.EachMode(t, func(t *testing.T, opts pubsub.ConsumerOptions) {
		r := testkit.Shared(t)
		conn := r.Connect()
		opts.RetryStrategy = pubsub.NewConstantRetryStrategy(5, 10*ms)
		p, c := r.Pair(conn, opts)
		r.Must(p.Publish(r.Ctx(), "order.paid", fullPublishing()))
		r.Must(r.Next(c).Reject(false))
		before := time.Now().Truncate(time.Second)
		r.Must(r.Next(c).DeadLetter(errors.New("no such customer")))

		dead := r.Next(r.Consumer(conn, pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: r.Queue + ".deadLetter", Existing: true}}))
		if at, _ := dead.Headers["x-pubsub-dead-at"].(time.Time); at.Before(before) || at.After(time.Now()) {
			t.Fatalf("died at %v", at)
		}
		want := fullPublishing()
		testkit.Equal(t, "headers", lo.OmitByKeys(visible(dead.Delivery).Headers, []string{"x-pubsub-dead-at"}), lo.Assign(want.Headers, amqp.Table{
			"x-pubsub-dead-cause": "no such customer", "x-pubsub-dead-attempts": int32(1), "x-pubsub-dead-queue": r.Queue,
			"x-pubsub-dead-exchange": r.Exchange, "x-pubsub-dead-routing-key": "order.paid",
		}))
		testkit.Equal(t, "kept properties", []string{dead.UserId, dead.Expiration}, []string{want.UserId, want.Expiration})
		r.AwaitCounts(r.Queue, 0, 0)
	})
}

func TestGivingUpIsLoggedOnceAndNamesAMissingStrategy(t *testing.T) {
	r := rig(t)
	p, c := r.Pair(r.Connect(), pubsub.ConsumerOptions{})
	r.Send(p, "k", "first", "second")
	first := r.Next(c)
	r.Must(first.RejectWithRetry(time.Second))
	r.Must(r.Next(c).DeadLetter(errors.New("too soon for another warning")))
	testkit.Equal(t, "the id and the cause are logged", logged(r, first.MessageId) && logged(r, "no RetryStrategy"), true)
	testkit.Equal(t, "warnings", strings.Count(r.Logs.String(), "given up"), 1)
}

func TestRejectWithRetryUsesTheCallersDelayWithinTheBudget(t *testing.T) {
	for name, strategy := range map[string]pubsub.RetryStrategy{
		"lazy": pubsub.NewLazyRetryStrategy(2), "constant": pubsub.NewConstantRetryStrategy(2, time.Hour),
	} {
		t.Run(name, func(t *testing.T) {
			r := rig(t)
			p, c := r.Pair(r.Connect(), pubsub.ConsumerOptions{RetryStrategy: strategy})
			r.Send(p, "k", "body")
			d := r.Next(c)
			for _, delay := range []time.Duration{130 * ms, -time.Second} {
				rejected := time.Now()
				r.Must(d.RejectWithRetry(delay))
				d = r.Next(c)
				notEarly(t, rejected, delay)
			}
			r.Must(d.RejectWithRetry(10 * ms))
			r.Take(r.Raw(), r.Queue+".deadLetter")
		})
	}
}

func TestWithoutDeadLettersARejectedMessageFollowsTheQueuesOwnExchange(t *testing.T) {
	r := inspectedRig(t)
	conn := r.Connect()
	graveyard := r.Consumer(conn, pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: r.Queue + "-own"}})
	p, c := r.Pair(conn, pubsub.ConsumerOptions{
		EnableDeadLetter: mo.Some(false),
		Queue:            pubsub.Queue{Args: amqp.Table{"x-dead-letter-exchange": "", "x-dead-letter-routing-key": graveyard.Queue()}},
	})
	r.Send(p, "k", "body")
	r.Must(r.Next(c).Reject(false))
	r.Expect(graveyard, "body")
	_, err := r.Broker.Queue(r.Ctx(), r.Queue+".deadLetter")
	testkit.ErrorIs(t, err, pubsubtest.ErrNotFound)
	testkit.Equal(t, "discarded", c.Stats().Discarded, 1)
}

func TestALongDelayNeverHoldsUpAShortOne(t *testing.T) {
	testkit.EachMode(t, func(t *testing.T, opts pubsub.ConsumerOptions) {
		r := testkit.New(t)
		opts.RetryStrategy = pubsub.NewLazyRetryStrategy(1)
		p, c := r.Pair(r.Connect(), opts)
		r.Send(p, "k", "long", "short")
		r.Must(r.Next(c).RejectWithRetry(time.Hour))
		rejected := time.Now()
		r.Must(r.Next(c).RejectWithRetry(200 * ms))
		r.Expect(c, "short")
		notEarly(t, rejected, 200*ms)
	})
}

func TestRandomDelaysAreNeverEarlyAndShareFewQueues(t *testing.T) {
	const n = 1000
	for _, consistency := range []pubsub.RetryConsistency{pubsub.EventuallyConsistentRetry, pubsub.ConsistentRetry} {
		t.Run(strconv.Itoa(int(consistency)), func(t *testing.T) {
			r := inspectedRig(t)
			p, c := r.Pair(r.Connect(), pubsub.ConsumerOptions{RetryStrategy: pubsub.NewLazyRetryStrategy(1), RetryConsistency: consistency})
			r.Send(p, "k", testkit.Numbers(n)...)
			random := rand.New(rand.NewPCG(1, 2))
			rejected, delays := map[string]time.Time{}, map[string]time.Duration{}
			for back := 0; back < n; {
				d := r.Next(c)
				id := string(d.Body)
				if d.Attempts() == 0 {
					rejected[id], delays[id] = time.Now(), time.Duration(random.Int64N(int64(2*time.Second)))
					r.Must(d.RejectWithRetry(delays[id]))
					continue
				}
				notEarly(t, rejected[id], delays[id])
				r.Must(d.Ack(false))
				back++
			}
			queues, err := r.Broker.Queues(r.Ctx())
			r.Must(err)
			if rungs := lo.CountBy(queues, func(q string) bool { return strings.HasPrefix(q, r.Queue+".retry.") }); rungs > 20 {
				t.Fatalf("%d rungs for delays of up to 2 s", rungs)
			}
			r.AwaitCounts(r.Queue, 0, 0)
		})
	}
}

func TestManyRetriesAreCountedExactly(t *testing.T) {
	testkit.EachMode(t, func(t *testing.T, opts pubsub.ConsumerOptions) {
		for _, delay := range []time.Duration{10 * ms, 110 * ms} {
			t.Run(delay.String(), func(t *testing.T) {
				r := inspectedRig(t)
				opts := opts
				opts.RetryStrategy = pubsub.NewConstantRetryStrategy(25, delay)
				p, c := r.Pair(r.Connect(), opts)
				r.Send(p, "k", "body")
				for attempt := range 26 {
					d := r.Next(c)
					testkit.Equal(t, "attempts", d.Attempts(), attempt)
					r.Must(d.Reject(false))
				}
				r.AwaitCounts(r.Queue+".deadLetter", 1, 0)
				r.AwaitCounts(r.Queue, 0, 0)
				testkit.Equal(t, "deliveries", c.Stats().Delivered, 26)
			})
		}
	})
}

func TestAwkwardMessagesAreRetriedOnTimeAndStayDead(t *testing.T) {
	cases := map[string]func(r *testkit.Rig, p *amqp.Publishing){
		"another login's UserId": func(r *testkit.Rig, p *amqp.Publishing) { p.UserId = r.Queue },
		"priority":               func(_ *testkit.Rig, p *amqp.Publishing) { p.Priority = 9 },
		"short expiration":       func(_ *testkit.Rig, p *amqp.Publishing) { p.Expiration = "250" },
		"CC":                     func(r *testkit.Rig, p *amqp.Publishing) { p.Headers = amqp.Table{"CC": []any{r.Queue + "-cc"}} },
		"nearly a frame of headers": func(_ *testkit.Rig, p *amqp.Publishing) {
			p.Headers = amqp.Table{"big": strings.Repeat("h", 130_900), "n": int16(3)}
		},
		"an earlier death": func(r *testkit.Rig, p *amqp.Publishing) {
			p.Headers = amqp.Table{"x-death": []any{amqp.Table{
				"queue": r.Queue + ".retry.300ms", "reason": "expired", "count": int64(1), "exchange": "",
				"routing-keys": []any{r.Queue}, "time": time.Unix(1700000000, 0),
			}}}
		},
	}
	testkit.EachMode(t, func(t *testing.T, opts pubsub.ConsumerOptions) {
		opts.RetryStrategy = pubsub.NewConstantRetryStrategy(1, 320*ms)
		for name, twist := range cases {
			t.Run(name, func(t *testing.T) {
				r := inspectedRig(t)
				conn := r.Connect()
				c := r.Consumer(conn, opts)
				raw := r.RawAt(login(r))
				_, err := raw.QueueDeclare(r.Queue+"-cc", true, false, false, false, nil)
				r.Must(err)
				msg := amqp.Publishing{Body: []byte("body")}
				twist(r, &msg)
				r.RawPublish(raw, "", r.Queue, msg)

				d := r.Next(c)
				original, rejected := visible(d.Delivery), time.Now()
				r.Must(d.Reject(false))
				d = r.Next(c)
				notEarly(t, rejected, 320*ms)
				testkit.Equal(t, "retried delivery", visible(d.Delivery), original)
				r.Must(d.Reject(false))

				r.AwaitCounts(r.Queue+".deadLetter", 1, 0)
				r.AwaitCounts(r.Queue+"-cc", lo.Ternary(name == "CC", 1, 0), 0)
				stored, _, err := raw.Get(r.Queue+".deadLetter", false)
				r.Must(err)
				testkit.Equal(t, "the dead letter's expiration", stored.Expiration, "")
				r.Must(stored.Nack(false, true))
				dead := r.Next(r.Consumer(conn, pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: r.Queue + ".deadLetter", Existing: true}}))
				testkit.Equal(t, "dead body", string(dead.Body), "body")
				testkit.Equal(t, "dead headers", lo.PickByKeys(dead.Headers, lo.Keys(original.Headers)), original.Headers)
				testkit.Equal(t, "reconnects", conn.Stats().Reconnects, 0)
			})
		}
	})
}

// login adds a user named after the rig's queue, and returns its URI.
func login(r *testkit.Rig) string {
	r.Must(r.Broker.AddUser(r.Ctx(), r.Queue, "secret"))
	return "amqp://" + r.Queue + ":secret@" + r.Broker.Addr() + "/"
}

func TestAHugeCauseIsCut(t *testing.T) {
	r := rig(t)
	p, c := r.Pair(r.Connect(), pubsub.ConsumerOptions{})
	r.Send(p, "k", "body")
	r.Must(r.Next(c).DeadLetter(errors.New(strings.Repeat("é", 1<<19))))
	cause, _ := r.Take(r.Raw(), r.Queue+".deadLetter").Headers["x-pubsub-dead-cause"].(string)
	testkit.Equal(t, "cause", cause, strings.Repeat("é", 510)+"…")
}

func TestAForgedAttemptsHeaderStillEndsInTheDeadLetterQueue(t *testing.T) {
	for name, tc := range map[string]struct {
		attempts   any
		deliveries int
	}{"text": {"many", 3}, "negative": {int64(-5), 3}, "huge": {int64(math.MaxInt64), 1}, "narrow": {int8(1), 2}} {
		t.Run(name, func(t *testing.T) {
			r := rig(t)
			c := r.Consumer(r.Connect(), pubsub.ConsumerOptions{RetryStrategy: pubsub.NewExponentialRetryStrategy(2, 10*ms, 2)})
			raw := r.Raw()
			r.RawPublish(raw, r.Queue+".retry.due", "k", amqp.Publishing{Headers: amqp.Table{"x-pubsub-exchange": "e", "x-pubsub-attempts": tc.attempts}})
			for range tc.deliveries {
				r.Must(r.Next(c).Reject(false))
			}
			r.Take(raw, r.Queue+".deadLetter")
		})
	}
}

func TestAStrategyThatPanicsDeadLetters(t *testing.T) {
	r := rig(t)
	p, c := r.Pair(r.Connect(), pubsub.ConsumerOptions{
		RetryStrategy: pubsub.RetryStrategyFunc(func(*amqp.Delivery, int) (time.Duration, bool) { panic("boom") }),
	})
	r.Send(p, "k", "body")
	r.Must(r.Next(c).Reject(false))
	cause, _ := r.Take(r.Raw(), r.Queue+".deadLetter").Headers["x-pubsub-dead-cause"].(string)
	testkit.ErrorSays(t, errors.New(cause), "strategy panicked: boom")
}

func TestAnOverflowingDelayWaitsForTheLongestTime(t *testing.T) {
	r := inspectedRig(t)
	p, c := r.Pair(r.Connect(), pubsub.ConsumerOptions{
		RetryStrategy: pubsub.RetryStrategyFunc(func(*amqp.Delivery, int) (time.Duration, bool) { return math.MaxInt64, true }),
	})
	r.Send(p, "k", "body")
	r.Must(r.Next(c).Reject(false))
	r.AwaitCounts(r.Queue+".retry.300000000s", 1, 0)
	r.AwaitCounts(r.Queue, 0, 0)
}

func TestAForwardedOrShovelledMessageStartsWithAFreshBudget(t *testing.T) {
	r := rig(t)
	conn, raw := r.Connect(), r.Raw()
	strategy := pubsub.NewConstantRetryStrategy(1, 10*ms)
	p, c := r.Pair(conn, pubsub.ConsumerOptions{RetryStrategy: strategy})
	next := r.Consumer(conn, pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: r.Queue + "-next"}, RetryStrategy: strategy})
	move := func(d amqp.Delivery, queue string) {
		r.RawPublish(raw, "", queue, amqp.Publishing{Headers: d.Headers, Body: d.Body})
	}

	// Another client takes the retried message, with all the library's headers.
	r.Send(p, "k", "body")
	first := r.Next(c)
	r.Must(c.Pause(r.Ctx()))
	r.Must(first.Reject(false))
	move(r.Take(raw, r.Queue), next.Queue())
	for attempt := range 2 {
		d := r.Next(next)
		testkit.Equal(t, "forwarded", []any{d.Attempts(), d.Exchange, d.RoutingKey}, []any{attempt, "", next.Queue()})
		r.Must(d.Reject(false))
	}

	r.Must(c.Resume(r.Ctx()))
	r.Send(p, "k", "body")
	r.Must(r.Next(c).Reject(false))
	r.Must(r.Next(c).Reject(false))
	move(r.Take(raw, r.Queue+".deadLetter"), r.Queue)
	d := r.Next(c)
	testkit.Equal(t, "shovelled", []any{d.Attempts(), d.Exchange, d.RoutingKey, len(visible(d.Delivery).Headers)}, []any{0, r.Exchange, "k", 0})
}

func TestAMessageRequeuedPastTheDeliveryLimitIsDeadLettered(t *testing.T) {
	r := inspectedRig(t)
	p, c := r.Pair(r.Connect(), pubsub.ConsumerOptions{})
	r.Send(p, "k", "body")
	for range 21 {
		r.Must(r.Next(c).Reject(true))
	}
	r.AwaitCounts(r.Queue+".deadLetter", 1, 0)

	// Looking at a dead letter never drops it.
	raw := r.Raw()
	for range 30 {
		var d amqp.Delivery
		testkit.Eventually(t, "the dead letter", func() (found bool) {
			d, found, _ = raw.Get(r.Queue+".deadLetter", false)
			return found
		})
		r.Must(d.Nack(false, true))
	}
	r.AwaitCounts(r.Queue+".deadLetter", 1, 0)
}
