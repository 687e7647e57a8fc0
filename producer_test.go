package pubsub_test

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"
	"github.com/samber/mo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/internal/wait"
	"github.com/pubsub/pubsub/pubsubtest"
)

// sink declares the rig's queue, bound with key, with nobody consuming from it.
func sink(r *testkit.Rig, queue pubsub.Queue, key string) {
	queue.Name = lo.CoalesceOrEmpty(queue.Name, r.Queue)
	r.Must(r.Connect().Declare(r.Ctx(), pubsub.Topology{Consumers: []pubsub.ConsumerOptions{r.Bound(pubsub.ConsumerOptions{Queue: queue}, key)}}))
}

func bodies(deliveries []amqp.Delivery) []string {
	return lo.Map(deliveries, func(d amqp.Delivery, _ int) string { return string(d.Body) })
}

// fates are the errors that say what became of a message.
var fates = []error{pubsub.ErrNotSent, pubsub.ErrUnconfirmed, pubsub.ErrUnroutable, pubsub.ErrRefused, pubsub.ErrInvalidMessage}

func hasOnlyFate(t testing.TB, err, want error) {
	t.Helper()
	if got := lo.Filter(fates, func(fate error, _ int) bool { return errors.Is(err, fate) }); !slices.Equal(got, []error{want}) {
		t.Fatalf("error %v has the fates %q, want only %q", err, got, want)
	}
}

func results(t testing.TB, err error) []error {
	t.Helper()
	batch, ok := errors.AsType[*pubsub.BatchError](err)
	if !ok {
		t.Fatalf("%v is no BatchError", err)
	}
	return batch.Errors
}

func TestEveryWayOfPublishingDeliversInOrderWithDefaults(t *testing.T) {
	r := rig(t)
	p, c := r.Pair(r.Connect(), pubsub.ConsumerOptions{})
	start := time.Now().Truncate(time.Second)
	r.Must(p.Publish(r.Ctx(), "k", amqp.Publishing{Body: []byte("0")}))
	async := p.PublishAsync(r.Ctx(), testkit.Text("k", "1"))
	r.Must(p.PublishBatch(r.Ctx(), []pubsub.Message{testkit.Text("k", "2"), testkit.Text("k", "3")}))
	direct := testkit.Text(r.Queue, "4")
	direct.Exchange = mo.Some("")
	r.Must(p.PublishMessage(r.Ctx(), direct))
	r.Must(p.PublishBatch(r.Ctx(), nil))
	testkit.AwaitClosed(t, async.Done())
	r.Must(async.Wait(r.Ctx()))

	ids := map[string]bool{"": true}
	for _, want := range testkit.Numbers(5) {
		d := r.Next(c)
		if string(d.Body) != want || d.DeliveryMode != amqp.Persistent || ids[d.MessageId] || d.Timestamp.Before(start) || d.Headers["x-pubsub-exchange"] != nil {
			t.Fatalf("message %s arrived as %+v", want, d)
		}
		ids[d.MessageId] = true
	}
	stats := p.Stats()
	testkit.Equal(t, "stats", []any{stats.State, stats.Published, stats.Failed, stats.InFlight, stats.InFlightBytes}, []any{pubsub.StateReady, uint64(5), uint64(0), 0, 0})
}

func TestHeadersAsGoProgramsWriteThemArriveWithTheSameValues(t *testing.T) {
	r := rig(t)
	p, c := r.Pair(r.Connect(), pubsub.ConsumerOptions{Queue: pubsub.Queue{Type: pubsub.QueueTypeClassic}})
	type level string
	headers := func() amqp.Table {
		return amqp.Table{
			"map": map[string]any{"deep": []int{1, 1 << 40}}, "strings": []string{"a", "b"}, "big": 1 << 31, "small": -5,
			"uint": uint64(math.MaxInt64), "duration": time.Second, "named": level("high"), "labels": map[string]string{"a": "b"},
		}
	}
	given := headers()
	r.Must(p.Publish(r.Ctx(), "k", amqp.Publishing{Headers: given}))
	testkit.Equal(t, "headers", r.Next(c).Headers, amqp.Table{
		"map": amqp.Table{"deep": []any{int32(1), int64(1 << 40)}}, "strings": []any{"a", "b"}, "big": int64(1 << 31), "small": int32(-5),
		"uint": int64(math.MaxInt64), "duration": int64(time.Second), "named": "high", "labels": amqp.Table{"a": "b"},
	})
	testkit.Equal(t, "the caller's headers", given, headers())
}

func TestOneBadPublishFailsAloneAndOnce(t *testing.T) {
	r := inspectedRig(t)
	sink(r, pubsub.Queue{}, "#")
	conn := r.Connect()
	p := r.Producer(conn, pubsub.ProducerOptions{Exchange: r.Topic()})
	header := func(name string, value any) func(*pubsub.Message) {
		return func(m *pubsub.Message) { m.Headers = amqp.Table{name: value} }
	}
	deep, cycle := amqp.Table{}, amqp.Table{}
	for range 33 {
		deep = amqp.Table{"d": deep}
	}
	cycle["a"], cycle["b"] = cycle, cycle
	cases := []struct {
		spoil func(*pubsub.Message)
		fate  error
		says  string
	}{
		{func(m *pubsub.Message) { m.RoutingKey = long }, pubsub.ErrInvalidMessage, "RoutingKey is 256 bytes"},
		{func(m *pubsub.Message) { m.MessageId = long }, pubsub.ErrInvalidMessage, "MessageId is 256 bytes"},
		{func(m *pubsub.Message) { m.Expiration = "1.5" }, pubsub.ErrInvalidMessage, "Expiration"},
		{func(m *pubsub.Message) { m.Expiration = "-1" }, pubsub.ErrInvalidMessage, "Expiration"},
		{func(m *pubsub.Message) { m.DeliveryMode = 3 }, pubsub.ErrInvalidMessage, "DeliveryMode"},
		{func(m *pubsub.Message) { m.ReplyTo = "amq.rabbitmq.reply-to" }, pubsub.ErrInvalidMessage, "ReplyTo"},
		{func(m *pubsub.Message) { m.Delay = pubsub.MaxDelay + 1 }, pubsub.ErrInvalidMessage, "Delay"},
		{header(long, 1), pubsub.ErrInvalidMessage, "256 bytes"},
		{header("h", strings.Repeat("x", 131_072)), pubsub.ErrInvalidMessage, "into the body"},
		{header("h", strings.Repeat("x", 130_900)), pubsub.ErrInvalidMessage, "into the body"},
		{header("h", math.NaN()), pubsub.ErrInvalidMessage, "NaN"},
		{header("h", uint64(math.MaxUint64)), pubsub.ErrInvalidMessage, "2^63"},
		{header("h", struct{}{}), pubsub.ErrInvalidMessage, "no type for struct {}"},
		{header("h", deep), pubsub.ErrInvalidMessage, "32 deep"},
		{header("h", cycle), pubsub.ErrInvalidMessage, "32 deep"},
		{header("h", make([]bool, 8193)), pubsub.ErrInvalidMessage, "8192 items"},
		{header("CC", "key"), pubsub.ErrInvalidMessage, "CC must be a list"},
		{func(m *pubsub.Message) { m.UserId = "somebody-else" }, pubsub.ErrRefused, "set UserId"},
		{func(m *pubsub.Message) { m.Exchange = mo.Some(r.Exchange + "-missing") }, pubsub.ErrRefused, "declare the exchange"},
	}
	const each = 21
	for _, tc := range cases {
		msgs := lo.Map(testkit.Numbers(each), func(body string, _ int) pubsub.Message { return testkit.Text("k", body) })
		tc.spoil(&msgs[10])
		errs := results(t, p.PublishBatch(r.Ctx(), msgs))
		hasOnlyFate(t, errs[10], tc.fate)
		testkit.ErrorSays(t, errs[10], `producer "producer"`, tc.says)
		r.Must(errors.Join(slices.Delete(errs, 10, 11)...))
	}
	r.AwaitCounts(r.Queue, (each-1)*len(cases), 0)
	testkit.Equal(t, "resent, reconnects", []uint64{p.Stats().Resent, conn.Stats().Reconnects}, []uint64{0, 0})
}

func TestAMessageThatClosesTheChannelUnforeseenIsFoundAndFailsAlone(t *testing.T) {
	t.Parallel()
	r := testkit.On(t, tunedBroker(t))
	sink(r, pubsub.Queue{}, "#")
	p := r.Producer(r.Connect(), pubsub.ProducerOptions{Exchange: r.Topic()})
	for _, size := range []int{tunedMessageSize + 1, 2 << 20} {
		msgs := lo.Map(testkit.Numbers(200), func(body string, _ int) pubsub.Message { return testkit.Text("k", body) })
		msgs[100].Body = make([]byte, size)
		errs := results(t, p.PublishBatch(r.Ctx(), msgs))
		hasOnlyFate(t, errs[100], pubsub.ErrRefused)
		testkit.ErrorSays(t, errs[100], "max_message_size")
		r.Must(errors.Join(slices.Delete(errs, 100, 101)...))
		testkit.Equal(t, "stored", lo.Uniq(bodies(r.Drain(r.Queue))), slices.Delete(testkit.Numbers(200), 100, 101))
	}
}

func TestExactlyTheUnroutableMessagesFail(t *testing.T) {
	r := rig(t)
	exchange := pubsub.Exchange{Name: r.Exchange, Kind: pubsub.ExchangeKindHeaders}
	conn := r.Connect()
	r.Must(conn.Declare(r.Ctx(), pubsub.Topology{
		Exchanges: []pubsub.Exchange{exchange}, Queues: []pubsub.Queue{{Name: r.Queue}},
		Bindings: []pubsub.QueueBinding{{Queue: r.Queue, Exchange: r.Exchange, Args: amqp.Table{"routable": true}}},
	}))
	// Only a header tells those that share an id apart.
	random := rand.New(rand.NewPCG(3, 4))
	msgs := lo.Times(10_000, func(int) pubsub.Message {
		return pubsub.Message{Publishing: amqp.Publishing{
			MessageId: lo.Ternary(random.IntN(2) == 0, "shared", ""), Headers: amqp.Table{"routable": random.IntN(3) > 0, "n": 1},
		}}
	})
	for i, err := range results(t, r.Producer(conn, pubsub.ProducerOptions{Exchange: exchange}).PublishBatch(r.Ctx(), msgs)) {
		if msgs[i].Headers["routable"] == true {
			r.Must(err)
		} else {
			hasOnlyFate(t, err, pubsub.ErrUnroutable)
		}
	}
	r.Must(r.Producer(conn, pubsub.ProducerOptions{Exchange: exchange, AllowUnroutable: true}).Publish(r.Ctx(), "", amqp.Publishing{}))
}

func TestEachResultMatchesTheMessagesRealFate(t *testing.T) {
	testkit.EachQueueType(t, func(t *testing.T, queueType pubsub.QueueType) {
		r := testkit.New(t)
		sink(r, pubsub.Queue{Type: queueType}, "open")
		sink(r, pubsub.Queue{Name: r.Queue + "-small", Type: queueType, Args: amqp.Table{"x-max-length": 20, "x-overflow": "reject-publish"}}, "small")
		p := r.Producer(r.Connect(), pubsub.ProducerOptions{Exchange: r.Topic(), MaxInFlight: 16})
		errs := make([]error, 3000)
		var publishers sync.WaitGroup
		for worker := range 30 {
			publishers.Go(func() {
				body := make([]byte, 0, 8) // reused, so that the race detector sees any late read
				for i := worker; i < len(errs); i += 30 {
					ctx, cancel := context.WithTimeout(r.T.Context(), lo.Ternary(i%7 == 0, time.Duration(i)*3*time.Microsecond, testkit.Patience))
					body = strconv.AppendInt(body[:0], int64(i), 10)
					errs[i] = p.Publish(ctx, []string{"open", "small", "nowhere", "open"}[i%4], amqp.Publishing{Body: body, MessageId: "same"})
					cancel()
				}
			})
		}
		publishers.Wait()
		testkit.Eventually(t, "the broker's last answers", func() bool { return p.Stats().InFlight == 0 })
		stored := lo.CountValues(bodies(append(r.Drain(r.Queue), r.Drain(r.Queue+"-small")...)))
		for i, err := range errs {
			copies := stored[strconv.Itoa(i)]
			if copies > 1 || err == nil && copies == 0 || err != nil && copies > 0 && !errors.Is(err, pubsub.ErrUnconfirmed) {
				t.Fatalf("message %d is stored %d times, and its result was %v", i, copies, err)
			}
		}
		testkit.ErrorIs(t, errors.Join(errs...), pubsub.ErrRefused, pubsub.ErrUnroutable, pubsub.ErrNotSent, context.DeadlineExceeded)
	})
}

func TestAChannelThatHasRefusedIsReplacedWithNothingResent(t *testing.T) {
	r := rig(t)
	sink(r, pubsub.Queue{Type: pubsub.QueueTypeClassic, Args: amqp.Table{"x-max-length": 0, "x-overflow": "reject-publish"}}, "#")
	conn, proxy := r.Proxied()
	p := r.Producer(conn, pubsub.ProducerOptions{Exchange: r.Topic()})
	closing := proxy.CutOn(pubsubtest.Trigger{Method: pubsubtest.ChannelCloseOk})
	testkit.Eventually(t, "the channel to be replaced", func() bool {
		hasOnlyFate(t, p.Publish(r.Ctx(), "k", amqp.Publishing{}), pubsub.ErrRefused)
		return wait.Closed(closing)
	})
	testkit.Equal(t, "resent", p.Stats().Resent, 0)
}

func TestUnconfirmedMessagesAreResentInOrderWithTheirIDs(t *testing.T) {
	for name, direction := range map[string]pubsubtest.Direction{"messages lost": pubsubtest.ToBroker, "confirms lost": pubsubtest.ToClient} {
		t.Run(name, func(t *testing.T) {
			r := inspectedRig(t)
			sink(r, pubsub.Queue{}, "#")
			conn, proxy := r.Proxied()
			p := r.Producer(conn, pubsub.ProducerOptions{Exchange: r.Topic()})
			all := testkit.Numbers(500)
			r.Send(p, "k", all[0])
			proxy.Drop(direction)
			pending := lo.Map(all[1:], func(body string, _ int) *pubsub.Confirmation { return p.PublishAsync(r.Ctx(), testkit.Text("k", body)) })
			testkit.ErrorIs(t, pending[0].Wait(r.Within(50*ms)), pubsub.ErrUnconfirmed, context.DeadlineExceeded)
			proxy.Cut()
			for _, confirmation := range pending {
				r.Must(confirmation.Wait(r.Ctx()))
			}
			stored := r.Drain(r.Queue)
			testkit.Equal(t, "first copies", bodies(lo.UniqBy(stored, func(d amqp.Delivery) string { return d.MessageId })), all)
			if p.Stats().Resent == 0 {
				t.Fatal("nothing was resent")
			}
		})
	}
}

func TestATimeoutSaysWhetherTheMessageWasSent(t *testing.T) {
	r := rig(t)
	conn, proxy := r.Proxied()
	_, c := r.Pair(conn, pubsub.ConsumerOptions{})
	p := r.Producer(conn, pubsub.ProducerOptions{Exchange: r.Topic(), Timeout: mo.Some(300 * ms)})
	r.Send(p, "k", "before")
	proxy.Drop(pubsubtest.ToBroker)
	err := p.Publish(t.Context(), "k", amqp.Publishing{Body: []byte("dropped")})
	hasOnlyFate(t, err, pubsub.ErrUnconfirmed)
	testkit.ErrorIs(t, err, context.DeadlineExceeded)

	goOffline(t, conn, proxy)
	cancelled, cancel := context.WithCancel(t.Context())
	async := p.PublishAsync(cancelled, testkit.Text("k", "cancelled"))
	cancel()
	testkit.AwaitClosed(t, async.Done())
	testkit.ErrorIs(t, async.Wait(r.Ctx()), pubsub.ErrNotSent, context.Canceled)
	for _, err := range []error{
		p.Publish(t.Context(), "k", amqp.Publishing{}), p.PublishAsync(t.Context(), testkit.Text("k", "")).Wait(r.Ctx()),
		p.PublishBatch(t.Context(), make([]pubsub.Message, 5000)),
	} {
		hasOnlyFate(t, err, pubsub.ErrNotSent)
		testkit.ErrorIs(t, err, context.DeadlineExceeded)
		testkit.ErrorSays(t, err, proxy.Addr())
	}
	proxy.Restore()
	r.Send(p, "k", "after")
	r.Expect(c, "before", "after")
}

func TestMessagesThatAreNeverAnsweredDoNotWedgeTheProducer(t *testing.T) {
	r := rig(t)
	sink(r, pubsub.Queue{}, "#")
	conn, proxy := r.Proxied()
	p := r.Producer(conn, pubsub.ProducerOptions{Exchange: r.Topic(), MaxInFlight: 5})
	r.Send(p, "k", "first")
	proxy.Drop(pubsubtest.ToClient)
	for range 3 { // each time, the window is free again, and so they are all written
		for _, err := range results(t, p.PublishBatch(r.Within(300*ms), make([]pubsub.Message, 5))) {
			hasOnlyFate(t, err, pubsub.ErrUnconfirmed)
		}
	}
	testkit.Equal(t, "in flight", p.Stats().InFlight, 0)
}

func TestCallersWaitBeyondTheInFlightLimits(t *testing.T) {
	for name, opts := range map[string]pubsub.ProducerOptions{"count": {MaxInFlight: 3}, "bytes": {MaxInFlightBytes: 3500}} {
		t.Run(name, func(t *testing.T) {
			r := rig(t)
			conn, proxy := r.Proxied()
			c := r.Consumer(conn, pubsub.ConsumerOptions{})
			p := r.Producer(conn, opts)
			goOffline(t, conn, proxy)
			body := strings.Repeat("x", 1000)
			for range 3 {
				p.PublishAsync(r.Ctx(), testkit.Text(r.Queue, body))
			}
			fourth := p.PublishAsync(r.Within(50*ms), testkit.Text(r.Queue, body))
			testkit.ErrorIs(t, fourth.Wait(r.Ctx()), pubsub.ErrNotSent, context.DeadlineExceeded)
			testkit.Equal(t, "in flight", p.Stats().InFlight, 3)
			proxy.Restore()
			huge := strings.Repeat("y", 10_000)
			r.Send(p, r.Queue, huge)
			r.Expect(c, body, body, body, huge)
		})
	}
}

func TestClosingAProducerFlushesWhatItAccepted(t *testing.T) {
	for name, confirm := range map[string]bool{"confirmed": true, "unconfirmed": false} {
		t.Run(name, func(t *testing.T) {
			r := inspectedRig(t)
			sink(r, pubsub.Queue{}, "#")
			conn := r.Connect()
			p := r.Producer(conn, pubsub.ProducerOptions{Exchange: r.Topic(), Confirm: mo.Some(confirm)})
			for _, body := range testkit.Numbers(300) {
				p.PublishAsync(r.Ctx(), testkit.Text("k", body))
			}
			r.Must(conn.Close())
			testkit.Equal(t, "published", p.Stats().Published, 300)
			r.AwaitCounts(r.Queue, 300, 0)
		})
	}
}

func TestShutdownWithoutConfirmsSaysIfTheBrokerHasNotReadEverything(t *testing.T) {
	r := rig(t)
	conn, proxy := r.Proxied()
	p := r.Producer(conn, pubsub.ProducerOptions{Confirm: mo.Some(false)})
	r.Must(p.Ready(r.Ctx()))
	proxy.Drop(pubsubtest.ToBroker)
	r.Send(p, r.Queue, "unread")
	testkit.ErrorIs(t, p.Shutdown(r.Within(50*ms)), context.DeadlineExceeded)
	proxy.Cut()
}

func TestAShutdownThatRunsOutFailsWhatIsLeft(t *testing.T) {
	r := rig(t)
	conn, proxy := r.Proxied()
	p := r.Producer(conn, pubsub.ProducerOptions{MaxInFlight: 1})
	goOffline(t, conn, proxy)
	accepted := p.PublishAsync(r.Ctx(), testkit.Text("k", ""))
	waiting := testkit.Go(func() error { return p.Publish(r.Ctx(), "k", amqp.Publishing{}) })
	err := p.Shutdown(r.Within(100 * ms))
	testkit.ErrorIs(t, err, context.DeadlineExceeded)
	testkit.ErrorSays(t, err, "not confirmed")
	testkit.ErrorIs(t, accepted.Wait(r.Ctx()), pubsub.ErrNotSent, pubsub.ErrClosed)
	testkit.ErrorIs(t, testkit.Receive(t, waiting), pubsub.ErrNotSent, pubsub.ErrClosed)
	r.Must(p.Close())
}

func TestProducerMiddlewareSeesEveryWayOfPublishing(t *testing.T) {
	r := rig(t)
	conn, proxy := r.Proxied()
	c := r.Consumer(conn, r.Bound(pubsub.ConsumerOptions{}, "k"))
	var mu sync.Mutex
	seen := map[string]error{}
	tag := func(name string) pubsub.ProducerMiddleware {
		return func(next pubsub.PublishFunc) pubsub.PublishFunc {
			return func(ctx context.Context, msg pubsub.Message) error {
				if string(msg.Body) == "panic" {
					panic("boom")
				}
				before, _ := msg.Headers["path"].(string)
				msg.Headers["path"] = before + name
				err := next(ctx, msg)
				mu.Lock()
				defer mu.Unlock()
				seen[string(msg.Body)] = err
				return err
			}
		}
	}
	p := r.Producer(conn, pubsub.ProducerOptions{Exchange: r.Topic(), Middleware: []pubsub.ProducerMiddleware{tag("a"), tag("b")}})
	own, all := amqp.Table{"path": ""}, testkit.Numbers(300)
	r.Must(p.Publish(r.Ctx(), "k", amqp.Publishing{Headers: own, Body: []byte(all[0])}))
	testkit.Equal(t, "the caller's headers", own, amqp.Table{"path": ""})
	r.Expect(c, all[0])
	r.Must(c.Pause(r.Ctx()))
	goOffline(t, conn, proxy) // so these can only return without their results
	for _, body := range all[1:100] {
		p.PublishAsync(r.Ctx(), testkit.Text("k", body))
	}
	proxy.Restore()
	r.Send(p, "k", all[100:]...)
	r.Must(c.Resume(r.Ctx()))
	for _, want := range all[1:] {
		d := r.Next(c)
		testkit.Equal(t, "message", []any{string(d.Body), d.Headers["path"]}, []any{want, "ab"})
		r.Must(d.Ack(false))
	}
	errs := results(t, p.PublishBatch(r.Ctx(), []pubsub.Message{testkit.Text("nowhere", "lost"), testkit.Text("k", "panic")}))
	testkit.ErrorSays(t, errs[1], "panicked: boom")
	r.Must(p.Close())
	testkit.ErrorIs(t, seen["lost"], pubsub.ErrUnroutable)
	testkit.Equal(t, "results seen", len(seen), 301)
}
