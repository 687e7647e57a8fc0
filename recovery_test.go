package pubsub_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"regexp"
	"runtime/pprof"
	"strconv"
	"strings"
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

// skipUntil acknowledges deliveries up to the one with that body. Those before it
// are duplicates from a cut.
func skipUntil(r *testkit.Rig, deliveries <-chan pubsub.Delivery, body string) {
	r.T.Helper()
	for {
		d := testkit.Receive(r.T, deliveries)
		if _ = d.Ack(false); string(d.Body) == body {
			return
		}
	}
}

func TestConsumersResumeAfterACutAtEachStepOfSetUp(t *testing.T) {
	testkit.EachMode(t, func(t *testing.T, opts pubsub.ConsumerOptions) {
		r := testkit.New(t)
		proxy := pubsubtest.NewProxy(t, r.URI)
		conn := r.ConnectWith(pubsub.ConnectionOptions{URI: proxy.URI(), Reconnect: quickRedial})
		opts.RetryStrategy = pubsub.NewLazyRetryStrategy(1)
		first := r.Consumer(conn, r.Bound(opts, "a"))
		r.Must(first.AddBinding(r.Ctx(), r.Key("b")))
		second := r.Consumer(conn, r.Bound(pubsub.ConsumerOptions{Queue: pubsub.Queue{Exclusive: true}}, "c"))
		p := r.Producer(conn, pubsub.ProducerOptions{Exchange: r.Topic()})
		firsts, seconds := first.Consume(), second.Consume()
		for _, method := range []pubsubtest.Method{
			pubsubtest.ConnectionStart, pubsubtest.ConnectionStartOk, pubsubtest.ConnectionOpen, pubsubtest.ChannelOpen,
			pubsubtest.ExchangeDeclare, pubsubtest.QueueDeclare, pubsubtest.QueueBind, pubsubtest.ConfirmSelect,
			pubsubtest.BasicQos, pubsubtest.BasicConsume, pubsubtest.BasicConsumeOk,
		} {
			for _, after := range []bool{false, true} {
				goOffline(t, conn, proxy)
				cut := proxy.CutOn(pubsubtest.Trigger{Method: method, After: after})
				proxy.Restore()
				testkit.AwaitClosed(t, cut)
				body := fmt.Sprint(method, after)
				// The server-named queue goes with each connection, and with it what it held.
				testkit.Eventually(t, "the server-named queue to work", func() bool {
					_ = p.Publish(r.Ctx(), "c", amqp.Publishing{Body: []byte(body)})
					select {
					case d := <-seconds:
						return d.Ack(false) == nil && string(d.Body) == body
					case <-time.After(50 * ms):
						return false
					}
				})
				for _, key := range []string{"a", "b"} {
					r.Send(p, key, body+key)
					skipUntil(r, firsts, body+key)
				}
			}
		}
	})
}

// goroutinesLabelled counts the goroutines that descend from pprof.Do with the label.
func goroutinesLabelled(label string) (n int) {
	var profile bytes.Buffer
	_ = pprof.Lookup("goroutine").WriteTo(&profile, 1)
	for _, record := range regexp.MustCompile(`(?m)^(\d+) @ .*\n# labels: .*`+label).FindAllStringSubmatch(profile.String(), -1) {
		n += lo.Must(strconv.Atoi(record[1]))
	}
	return n
}

func TestManyCutsLeaveOneConsumerAndNoGoroutines(t *testing.T) {
	r := inspectedRig(t)
	proxy := pubsubtest.NewProxy(t, r.URI)
	var conn *pubsub.Connection
	var p *pubsub.Producer
	var c *pubsub.Consumer
	pprof.Do(t.Context(), pprof.Labels("owner", r.Queue), func(context.Context) {
		conn = r.ConnectWith(pubsub.ConnectionOptions{URI: proxy.URI()})
		p, c = r.Pair(conn, pubsub.ConsumerOptions{RetryStrategy: pubsub.NewLazyRetryStrategy(1)})
	})
	before := goroutinesLabelled(r.Queue)
	if before == 0 {
		t.Fatal("the goroutines are not labelled")
	}
	for _, body := range testkit.Numbers(50) {
		r.Send(p, "k", body)
		skipUntil(r, c.Consume(), body)
		r.AwaitCounts(r.Queue, 0, 0)
		proxy.Cut()
	}
	r.Send(p, "k", "last")
	skipUntil(r, c.Consume(), "last")
	r.AwaitQueue(r.Queue, func(q pubsubtest.QueueInfo) bool { return q.Consumers == 1 && q.Ready+q.Unacked == 0 })
	testkit.Eventually(t, "the goroutines to be as before", func() bool { return goroutinesLabelled(r.Queue) <= before })
	if lines := r.Logs.Lines(); lines > 30 {
		t.Fatalf("%d lines logged", lines)
	}
	r.Must(conn.Close())
	testkit.Eventually(t, "the goroutines to end", func() bool { return goroutinesLabelled(r.Queue) == 0 })
}

func TestADeletedQueueIsDeclaredAgainWithItsBindings(t *testing.T) {
	testkit.EachMode(t, func(t *testing.T, opts pubsub.ConsumerOptions) {
		r := testkit.Shared(t)
		conn := r.ConnectWith(pubsub.ConnectionOptions{AuditInterval: mo.Some[time.Duration](0)})
		opts.RetryStrategy = pubsub.NewConstantRetryStrategy(1, 10*ms)
		p, c := r.Pair(conn, opts)
		r.Send(p, "k", "before")
		held := r.Next(c)
		r.Must(lo.T2(r.Raw().QueueDelete(r.Queue, false, false, false)).B)
		testkit.AwaitClosed(t, held.Context().Done())
		// Ready would not do: the consumer can briefly subscribe to the queue that is being deleted.
		testkit.Eventually(t, "the binding", func() bool { return len(routed(r, p, "after")) == 1 })
		r.Must(r.Next(c).Reject(false))
		r.Expect(c, "after")
	})
}

// tappedConn tells when a word is written.
type tappedConn struct {
	net.Conn
	word    []byte
	written wait.Signal
}

func (c tappedConn) Write(p []byte) (int, error) {
	if bytes.Contains(p, c.word) {
		c.written.Notify()
	}
	return c.Conn.Write(p)
}

func TestADeletedExchangeIsDeclaredAgainWithItsBindings(t *testing.T) {
	t.Run("a producer notices", func(t *testing.T) {
		r := rig(t)
		p, c := r.Pair(r.ConnectWith(pubsub.ConnectionOptions{AuditInterval: mo.Some[time.Duration](0)}), pubsub.ConsumerOptions{})
		r.Send(p, "k", "before")
		r.Must(r.Raw().ExchangeDelete(r.Exchange, false, false))
		r.Send(p, "k", "a", "b", "c")
		r.Expect(c, "before", "a", "b", "c")
	})
	t.Run("the audit notices", func(t *testing.T) {
		r := rig(t)
		c := r.Consumer(r.ConnectWith(pubsub.ConnectionOptions{AuditInterval: mo.Some(50 * ms)}), r.Bound(pubsub.ConsumerOptions{}, "k"))
		r.Must(r.Raw().ExchangeDelete(r.Exchange, false, false))
		p := r.Producer(r.Connect(), pubsub.ProducerOptions{Exchange: r.Topic()})
		testkit.Eventually(t, "the binding", func() bool { return len(routed(r, p, "k")) == 1 })
		r.Expect(c, "k")
	})
	t.Run("the audit is binding to it just then", func(t *testing.T) {
		r := rig(t)
		keys, auditing := testkit.Numbers(60), wait.NewSignal()
		keys[20] = "midway"
		opts := pubsub.ConnectionOptions{AuditInterval: mo.Some(10 * ms)}
		opts.Config.Dial = func(network, addr string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(t.Context(), network, addr)
			return tappedConn{conn, []byte(keys[20]), auditing}, err
		}
		r.Consumer(r.ConnectWith(opts), r.Bound(pubsub.ConsumerOptions{}, keys...))
		p := r.Producer(r.Connect(), pubsub.ProducerOptions{Exchange: pubsub.Exchange{Name: r.Exchange, Existing: true}})
		raw := r.Raw()
		all := lo.Map(keys, func(key string, _ int) pubsub.Message { return testkit.Text(key, key) })
		for range 8 { // the deletion overtakes a binding about one time in three
			for range 2 { // the first signal is an old one
				r.Must(wait.For(r.Ctx(), auditing))
			}
			r.Must(raw.ExchangeDelete(r.Exchange, false, false))
			testkit.Eventually(t, "every binding to route", func() bool { return p.PublishBatch(r.Ctx(), all) == nil })
		}
	})
	t.Run("it is not the producer's to declare", func(t *testing.T) {
		r := rig(t)
		raw := r.Raw()
		r.Must(raw.ExchangeDeclare(r.Exchange, "topic", true, false, false, false, nil))
		p := r.Producer(r.Connect(), pubsub.ProducerOptions{Exchange: pubsub.Exchange{Name: r.Exchange, Existing: true}})
		r.Must(raw.ExchangeDelete(r.Exchange, false, false))
		hasOnlyFate(t, p.Publish(r.Ctx(), "k", amqp.Publishing{}), pubsub.ErrRefused)
	})
}

func TestConsumingResumesAfterTheConsumerTimeout(t *testing.T) {
	t.Parallel()
	r := testkit.On(t, tunedBroker(t))
	conn := r.Connect()
	p, c := r.Pair(conn, pubsub.ConsumerOptions{})
	r.Send(p, "k", "body")
	held := r.Next(c)
	testkit.AwaitClosed(t, held.Context().Done())
	testkit.ErrorIs(t, held.Ack(false), pubsub.ErrStaleDelivery)
	r.Expect(c, "body")
	testkit.Equal(t, "reconnects", conn.Stats().Reconnects, 0)
}

func TestAMissingExchangeCostsOnlyItsOwnBinding(t *testing.T) {
	r := rig(t)
	raw, foreign := r.Raw(), r.Exchange+"-foreign"
	r.Must(raw.ExchangeDeclare(foreign, "fanout", true, false, false, false, nil))
	conn, proxy := r.Proxied()
	c := r.Consumer(conn, r.Bound(pubsub.ConsumerOptions{Bindings: []pubsub.Binding{{Exchange: foreign}}}, "k"))
	p := r.Producer(conn, pubsub.ProducerOptions{Exchange: r.Topic()})
	goOffline(t, conn, proxy)
	r.Must(raw.ExchangeDelete(foreign, false, false))
	proxy.Restore()

	r.Send(p, "k", "meanwhile")
	r.Expect(c, "meanwhile")
	testkit.ErrorSays(t, c.Stats().LastError, foreign)
	testkit.Eventually(t, "the cause to be logged", func() bool { return logged(r, foreign) })
	r.Must(raw.ExchangeDeclare(foreign, "fanout", true, false, false, false, nil))
	testkit.Eventually(t, "the binding to return", func() bool { return c.Stats().LastError == nil })
	r.RawPublish(raw, foreign, "", amqp.Publishing{Body: []byte("back")})
	r.Expect(c, "back")
}

func TestARefusalOfALateSetUpIsWhatReadyReports(t *testing.T) {
	r := rig(t)
	proxy := downProxy(r)
	conn := r.ConnectWith(pubsub.ConnectionOptions{URI: proxy.URI(), LazyConnection: true})
	p := r.Producer(conn, pubsub.ProducerOptions{Exchange: pubsub.Exchange{Name: r.Exchange, Existing: true}})
	c := r.Consumer(conn, pubsub.ConsumerOptions{Bindings: []pubsub.Binding{r.Key("k")}})
	proxy.Restore()
	for _, ready := range []func(context.Context) error{p.Ready, c.Ready} {
		testkit.Eventually(t, "the refusal", func() bool { return strings.Contains(fmt.Sprint(ready(r.Within(10*ms))), "NOT_FOUND") })
	}
	r.Must(r.Raw().ExchangeDeclare(r.Exchange, "topic", true, false, false, false, nil))
	r.Must(errors.Join(p.Ready(r.Ctx()), c.Ready(r.Ctx())))
	r.Send(p, "k", "body")
	r.Expect(c, "body")
}

// backsOff checks that eight more dials take as long as a growing back-off must.
func backsOff(r *testkit.Rig, proxy *pubsubtest.Proxy) {
	start, dials := time.Now(), proxy.Accepted()
	testkit.Eventually(r.T, "eight dials", func() bool { return proxy.Accepted() >= dials+8 })
	if took, lines := time.Since(start), r.Logs.Lines(); took < 600*ms || lines > 8 {
		r.T.Fatalf("eight dials took %v, and logged %d lines", took, lines)
	}
}

func TestRedialsBackOffWhenEveryConnectionDies(t *testing.T) {
	t.Run("right after it opens", func(t *testing.T) {
		r := rig(t)
		proxy := pubsubtest.NewProxy(t, r.URI)
		for range 50 {
			proxy.CutOn(pubsubtest.Trigger{Method: pubsubtest.ChannelOpen})
		}
		r.Consumer(r.ConnectWith(pubsub.ConnectionOptions{URI: proxy.URI(), LazyConnection: true}), pubsub.ConsumerOptions{})
		backsOff(r, proxy)
	})
	t.Run("from a queued message", func(t *testing.T) {
		r := rig(t)
		conn, proxy := r.Proxied()
		r.Consumer(conn, ofType(pubsub.QueueTypeClassic))
		r.RawPublish(r.Raw(), "", r.Queue, amqp.Publishing{Headers: amqp.Table{"list": make([]any, 9000)}})
		backsOff(r, proxy)
		testkit.Equal(t, "the cause is logged", logged(r, "could not be read"), true)
	})
}

func TestWaitingMessagesSurviveABrokerRestartAndACrash(t *testing.T) {
	t.Parallel()
	r := testkit.On(t, pubsubtest.NewBroker(t, pubsubtest.BrokerOptions{AdvancedConfig: pubsubtest.QuickDeadLettering}))
	conn := r.Connect()
	const n = 40
	var consumers []*pubsub.Consumer
	for i, queueType := range []pubsub.QueueType{pubsub.QueueTypeQuorum, pubsub.QueueTypeClassic} {
		consumers = append(consumers, r.Consumer(conn, r.Bound(pubsub.ConsumerOptions{
			Queue: pubsub.Queue{Name: r.Queue + string(queueType), Type: queueType}, Defer: 300 * ms,
			RetryStrategy: pubsub.NewLazyRetryStrategy(1), RetryConsistency: pubsub.RetryConsistency(i),
		}, "#")))
	}
	p := r.Producer(conn, pubsub.ProducerOptions{Exchange: r.Topic(), AllowUnroutable: true})
	delay := func(i int) time.Duration { return time.Duration(i%4+1) * 500 * ms }
	for round, stop := range []func() error{func() error { return r.Broker.Stop(r.Ctx()) }, r.Broker.Kill} {
		retried := lo.Times(n, func(i int) string { return fmt.Sprint(round, "retried", i) })
		late := lo.Times(n, func(i int) string { return fmt.Sprint(round, "delayed", i) })
		r.Send(p, "k", retried...)
		var held []pubsub.Delivery
		for _, c := range consumers {
			for missing := lo.Keyify(retried); len(missing) > 0; {
				d := r.Next(c)
				delete(missing, string(d.Body))
				held = append(held, d)
			}
		}
		for i, d := range held {
			r.Must(d.RejectWithRetry(delay(i)))
		}
		r.Must(p.PublishBatch(r.Ctx(), lo.Map(late, func(body string, i int) pubsub.Message { return delayed("k", body, delay(i)) })))
		for _, c := range consumers {
			r.AwaitQueue(c.Queue()+".retry.2s", func(q pubsubtest.QueueInfo) bool { return q.Ready > 0 })
		}
		r.Must(stop())
		r.Must(r.Broker.Start(r.Ctx()))
		for _, c := range consumers {
			for missing := lo.Keyify(append(late, retried...)); len(missing) > 0; {
				d := r.Next(c)
				delete(missing, string(d.Body))
				_ = d.Ack(false)
			}
		}
	}
}
