package pubsub_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"strings"
	"sync/atomic"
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

// downProxy returns a proxy that refuses connections until Restore.
func downProxy(r *testkit.Rig) *pubsubtest.Proxy {
	proxy := pubsubtest.NewProxy(r.T, r.URI)
	proxy.Refuse()
	return proxy
}

// goOffline cuts the connection until the proxy is restored.
func goOffline(t *testing.T, conn *pubsub.Connection, proxy *pubsubtest.Proxy) {
	proxy.Refuse()
	testkit.Eventually(t, "the outage to be noticed", func() bool { return conn.Stats().Sockets == 0 })
}

// reconnect cuts the connection and waits until it is back.
func reconnect(t *testing.T, conn *pubsub.Connection, proxy *pubsubtest.Proxy) {
	goOffline(t, conn, proxy)
	proxy.Restore()
	testkit.Eventually(t, "a reconnect", func() bool { return conn.Stats().State == pubsub.StateReady })
}

func TestSocketsAreNamedAndOpenedAsNeeded(t *testing.T) {
	r := inspectedRig(t)
	conn := r.ConnectWith(pubsub.ConnectionOptions{PublishSockets: 2})
	expect := func(roles ...string) {
		t.Helper()
		want := lo.Map(roles, func(role string, _ int) string { return r.Queue + " (" + role + ")" })
		testkit.Eventually(t, fmt.Sprint(want), func() bool {
			names, err := r.Broker.Connections(r.Ctx())
			r.Must(err)
			return slices.Equal(want, lo.Filter(names, func(name string, _ int) bool { return strings.HasPrefix(name, r.Queue) }))
		})
	}
	r.Consumer(conn, pubsub.ConsumerOptions{})
	expect("consume")
	for range 3 {
		r.Producer(conn, pubsub.ProducerOptions{})
	}
	tx := r.Consumer(conn, pubsub.ConsumerOptions{RetryConsistency: pubsub.ConsistentRetry})
	expect("consume", "publish 1", "publish 2", "transactions of consumer")
	stats := conn.Stats()
	testkit.Equal(t, "stats", []any{stats.State, stats.Addr, stats.Producers, stats.Consumers}, []any{pubsub.StateReady, r.Broker.Addr(), 3, 2})
	r.Must(tx.Close())
	expect("consume", "publish 1", "publish 2")
	r.Must(conn.Close())
	expect()
	testkit.Equal(t, "log", r.Logs.String(), "")
}

func TestAnEagerConnectionFailsWithWhatToCheck(t *testing.T) {
	r := inspectedRig(t)
	for name, tc := range map[string]struct{ uri, says string }{
		"no broker":      {downProxy(r).URI(), "dial 127.0.0.1"},
		"wrong password": {"amqp://guest:wrong@" + r.Broker.Addr(), "check the user name and password"},
		"missing vhost":  {"amqp://guest:guest@" + r.Broker.Addr() + "/nowhere", `vhost "nowhere"`},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := pubsub.NewConnection("shop", r.Options(pubsub.ConnectionOptions{URI: tc.uri}))
			testkit.ErrorSays(t, err, `pubsub: connection "shop"`, tc.says)
		})
	}
}

func TestALazyConnectionSetsUpWhenTheBrokerAppears(t *testing.T) {
	r := rig(t)
	proxy := downProxy(r)
	conn := r.ConnectWith(pubsub.ConnectionOptions{URI: proxy.URI(), LazyConnection: true})
	p, c := r.Pair(conn, pubsub.ConsumerOptions{})
	testkit.Eventually(t, "both dials to fail", func() bool { return p.Stats().LastError != nil && c.Stats().LastError != nil })
	for _, ready := range []func(context.Context) error{conn.Ready, p.Ready, c.Ready} {
		err := ready(r.Within(20 * ms))
		testkit.ErrorIs(t, err, context.DeadlineExceeded)
		testkit.ErrorSays(t, err, proxy.Addr())
	}
	// The publish must not run ahead of its own process's queue.
	early := p.PublishAsync(r.Ctx(), testkit.Text("k", "early"))
	proxy.Restore()
	r.Must(errors.Join(conn.Ready(r.Ctx()), p.Ready(r.Ctx()), c.Ready(r.Ctx()), early.Wait(r.Ctx())))
	r.Expect(c, "early")
}

func TestFailoverTriesEachNode(t *testing.T) {
	r := rig(t)
	first, second := downProxy(r), pubsubtest.NewProxy(t, r.URI)
	conn := r.ConnectWith(pubsub.ConnectionOptions{URI: first.URI(), FailoverURIs: []string{second.URI()}})
	p, c := r.Pair(conn, pubsub.ConsumerOptions{})
	testkit.Equal(t, "node", conn.Stats().Addr, second.Addr())
	first.Restore()
	second.Refuse()
	testkit.Eventually(t, "the other node", func() bool { return conn.Stats().Addr == first.Addr() })
	r.Send(p, "k", "body")
	r.Expect(c, "body")
}

func TestANodeThatNeverAnswersIsSkipped(t *testing.T) {
	r := rig(t)
	frozen := pubsubtest.NewProxy(t, r.URI)
	frozen.BlackHole()
	conn := r.ConnectWith(pubsub.ConnectionOptions{URI: frozen.URI() + "?connection_timeout=100", FailoverURIs: []string{r.URI}})
	testkit.Equal(t, "state", conn.Stats().State, pubsub.StateReady)
	testkit.Equal(t, "dials of the frozen node", frozen.Accepted(), 1)
}

func TestEventsFollowTheConnection(t *testing.T) {
	r := rig(t)
	conn, proxy := r.Proxied()
	r.Pair(conn, pubsub.ConsumerOptions{})
	events := conn.Events(r.Ctx())
	next := func(want pubsub.EventKind) pubsub.Event {
		t.Helper()
		event := testkit.Receive(t, events)
		testkit.Equal(t, "event", []any{event.Kind, event.Connection, event.Addr}, []any{want, r.Queue, proxy.Addr()})
		return event
	}
	next(pubsub.EventConnected)
	goOffline(t, conn, proxy)
	if next(pubsub.EventDisconnected).Err == nil {
		t.Fatal("the event has no cause")
	}
	testkit.Equal(t, "a new reader's first event", testkit.Receive(t, conn.Events(r.Ctx())).Kind, pubsub.EventDisconnected)
	proxy.Restore()
	next(pubsub.EventConnected)
	testkit.Equal(t, "reconnects", conn.Stats().Reconnects, 1)

	ctx, cancel := context.WithCancel(r.Ctx())
	brief := conn.Events(ctx)
	cancel()
	testkit.Receive(t, brief)
	testkit.AwaitClosed(t, brief)

	r.Must(conn.Close())
	next(pubsub.EventClosed)
	testkit.AwaitClosed(t, events)
	testkit.Equal(t, "after closing", testkit.Receive(t, conn.Events(r.Ctx())).Kind, pubsub.EventClosed)
}

func quickRedial() backoff.BackOff { return backoff.NewConstantBackOff(ms) }

func TestReadersWhoNeverReadStallNothing(t *testing.T) {
	r := rig(t)
	proxy := pubsubtest.NewProxy(t, r.URI)
	conn := r.ConnectWith(pubsub.ConnectionOptions{URI: proxy.URI(), Reconnect: quickRedial})
	unread := conn.Events(r.Ctx())
	p, _ := r.Pair(conn, pubsub.ConsumerOptions{Queue: pubsub.Queue{Type: pubsub.QueueTypeClassic}})
	r.Send(p, "k", testkit.Numbers(500)...)
	for range 20 {
		reconnect(t, conn, proxy)
	}
	other := r.Consumer(conn, pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: r.Queue + "-other"}})
	r.Send(r.Producer(conn, pubsub.ProducerOptions{}), other.Queue(), "body")
	r.Expect(other, "body")
	r.Must(conn.Shutdown(r.Ctx()))
	events := lo.ChannelToSlice(unread)
	testkit.Equal(t, "the last event", events[len(events)-1].Kind, pubsub.EventClosed)
}

func TestABackOffThatStopsClosesTheConnection(t *testing.T) {
	r := rig(t)
	proxy := pubsubtest.NewProxy(t, r.URI)
	conn := r.ConnectWith(pubsub.ConnectionOptions{
		URI: proxy.URI(), Reconnect: func() backoff.BackOff { return backoff.WithMaxRetries(quickRedial(), 2) },
	})
	p, c := r.Pair(conn, pubsub.ConsumerOptions{})
	events := conn.Events(r.Ctx())
	proxy.Refuse()
	testkit.AwaitClosed(t, c.Consume())
	testkit.ErrorSays(t, lo.LastOrEmpty(lo.ChannelToSlice(events)).Err, "gave up")
	testkit.ErrorIs(t, p.Publish(r.Ctx(), "k", amqp.Publishing{}), pubsub.ErrClosed, pubsub.ErrNotSent)
}

func TestBeforeDialSuppliesARotatedPassword(t *testing.T) {
	r := inspectedRig(t)
	proxy := pubsubtest.NewProxy(t, login(r))
	var password atomic.Pointer[string]
	password.Store(new("secret"))
	config := amqp.Config{Properties: amqp.Table{"team": "shop"}}
	conn := r.ConnectWith(pubsub.ConnectionOptions{
		URI: "amqp://" + proxy.Addr(), Config: config,
		BeforeDial: func(_ context.Context, target *pubsub.DialTarget) error {
			target.Config.SASL = []amqp.Authentication{&amqp.PlainAuth{Username: r.Queue, Password: *password.Load()}}
			target.Config.Properties["dialled"] = true
			return nil
		},
	})
	password.Store(new("rotated"))
	r.Must(r.Broker.SetPassword(r.Ctx(), r.Queue, "rotated"))
	reconnect(t, conn, proxy)
	testkit.Equal(t, "the caller's properties", config.Properties, amqp.Table{"team": "shop"})

	failure := errors.New("the vault is sealed")
	_, err := pubsub.NewConnection("shop", r.Options(pubsub.ConnectionOptions{
		BeforeDial: func(context.Context, *pubsub.DialTarget) error { return failure },
	}))
	testkit.ErrorIs(t, err, failure)
}

func TestCloseEndsADialAtAnyStage(t *testing.T) {
	stages := map[string]func(*pubsubtest.Proxy, *pubsub.ConnectionOptions, <-chan struct{}) (reached func() bool){
		"back-off": func(proxy *pubsubtest.Proxy, opts *pubsub.ConnectionOptions, _ <-chan struct{}) func() bool {
			proxy.Refuse()
			opts.Reconnect = func() backoff.BackOff { return backoff.NewConstantBackOff(time.Hour) }
			return func() bool { return proxy.Accepted() > 0 }
		},
		"hook": func(_ *pubsubtest.Proxy, opts *pubsub.ConnectionOptions, release <-chan struct{}) func() bool {
			var entered atomic.Bool
			opts.BeforeDial = func(context.Context, *pubsub.DialTarget) error { entered.Store(true); <-release; return nil }
			return entered.Load
		},
		"dial": func(proxy *pubsubtest.Proxy, opts *pubsub.ConnectionOptions, release <-chan struct{}) func() bool {
			opts.Config.Dial = func(network, addr string) (net.Conn, error) {
				conn, err := net.Dial(network, addr)
				<-release
				return conn, err
			}
			return func() bool { return proxy.Accepted() > 0 }
		},
		"handshake": func(proxy *pubsubtest.Proxy, _ *pubsub.ConnectionOptions, _ <-chan struct{}) func() bool {
			proxy.BlackHole()
			return func() bool { return proxy.Accepted() > 0 }
		},
	}
	for name, stall := range stages {
		t.Run(name, func(t *testing.T) {
			r := rig(t)
			proxy, release := pubsubtest.NewProxy(t, r.URI), make(chan struct{})
			opts := pubsub.ConnectionOptions{URI: proxy.URI(), LazyConnection: true, DialTimeout: time.Hour}
			reached := stall(proxy, &opts, release)
			conn := r.ConnectWith(opts)
			testkit.Eventually(t, "the stage", reached)
			r.Must(testkit.Receive(t, testkit.Go(conn.Close))) // nothing else would end it for an hour
			accepted := proxy.Accepted()
			close(release)
			proxy.Restore()
			testkit.Eventually(t, "no connection", func() bool { return proxy.Open() == 0 })
			testkit.Equal(t, "dials", proxy.Accepted(), accepted)
		})
	}
}

func TestClosingIsIdempotentAndRefusesNewWork(t *testing.T) {
	r := rig(t)
	conn := r.Connect()
	p, c := r.Pair(conn, pubsub.ConsumerOptions{})
	var closings []<-chan error
	for range 2 {
		for _, closer := range []interface {
			Close() error
			Shutdown(context.Context) error
		}{conn, p, c} {
			closings = append(closings, testkit.Go(closer.Close), testkit.Go(func() error { return closer.Shutdown(r.Ctx()) }))
		}
	}
	for _, closing := range closings {
		r.Must(testkit.Receive(t, closing))
	}
	testkit.AwaitClosed(t, c.Consume())
	testkit.Equal(t, "states", []pubsub.State{conn.Stats().State, p.Stats().State, c.Stats().State}, slices.Repeat([]pubsub.State{pubsub.StateClosed}, 3))
	ctx := r.Ctx()
	for _, err := range []error{
		conn.Ready(ctx), p.Ready(ctx), c.Ready(ctx), conn.Declare(ctx, pubsub.Topology{}),
		p.Publish(ctx, "k", amqp.Publishing{}), p.PublishAsync(ctx, pubsub.Message{}).Wait(ctx), p.PublishBatch(ctx, []pubsub.Message{{}}),
		c.AddBinding(ctx, r.Key("k")), c.Pause(ctx), c.SetPrefetch(ctx, 1),
		lo.T2(pubsub.NewProducer(conn, "late", pubsub.ProducerOptions{})).B,
		lo.T2(pubsub.NewConsumer(conn, "late", pubsub.ConsumerOptions{RetryConsistency: pubsub.ConsistentRetry, Queue: pubsub.Queue{Name: r.Queue}})).B,
	} {
		testkit.ErrorIs(t, err, pubsub.ErrClosed)
	}
}

func TestThePasswordNeverShows(t *testing.T) {
	r := rig(t)
	const password = "hunter2"
	addr := downProxy(r).Addr()
	var shown bytes.Buffer
	for _, uri := range []string{
		"amqp://u:hunter2@" + addr, "amqp://u:hunter2%zz@" + addr, "amqp://u:hunter2 x@" + addr, "amqp://u:1/hunter2@" + addr,
		"amqp://u:1?hunter2@" + addr, "amqp://u:1#hunter2@" + addr, "amqp://u:hunter2", "u:hunter2@" + addr, "http://u:hunter2@" + addr,
	} {
		opts := r.Options(pubsub.ConnectionOptions{
			URI: uri, FailoverURIs: []string{uri},
			Config: amqp.Config{SASL: []amqp.Authentication{&amqp.PlainAuth{Password: password}}},
		})
		_, err := pubsub.NewConnection("shop", opts)
		if err == nil {
			t.Fatalf("%s connected", uri)
		}
		fmt.Fprintf(&shown, "%v %v %+v %#v %s %+v\n", err, opts, opts, opts, opts, &opts)
		slog.New(slog.NewJSONHandler(&shown, nil)).Info("starting", "options", opts)
	}
	conn := r.ConnectWith(pubsub.ConnectionOptions{URI: "amqp://u:hunter2@" + addr, LazyConnection: true})
	testkit.Eventually(t, "a failed dial to be logged", func() bool { return r.Logs.Lines() > 0 })
	fmt.Fprintf(&shown, "%+v %+v %v %s", testkit.Receive(t, conn.Events(r.Ctx())), conn.Stats(), conn.Ready(r.Within(ms)), r.Logs)
	if strings.Contains(shown.String(), password) {
		t.Fatalf("the password shows:\n%s", &shown)
	}
}

func TestDeclareBuildsAndRestoresATopology(t *testing.T) {
	r := inspectedRig(t)
	proxy := downProxy(r)
	conn := r.ConnectWith(pubsub.ConnectionOptions{URI: proxy.URI(), LazyConnection: true, AuditInterval: mo.Some[time.Duration](0)})
	inner := pubsub.Exchange{Name: r.Exchange + "-inner", Kind: pubsub.ExchangeKindFanout, Internal: true}
	r.Must(conn.Declare(r.Ctx(), pubsub.Topology{
		Exchanges:        []pubsub.Exchange{r.Topic(), inner},
		Queues:           []pubsub.Queue{{Name: r.Queue}},
		Bindings:         []pubsub.QueueBinding{{Queue: r.Queue, Exchange: inner.Name}},
		ExchangeBindings: []pubsub.ExchangeBinding{{Source: r.Exchange, Destination: inner.Name, RoutingKey: "order.*"}},
	}))
	proxy.Restore()
	r.Must(conn.Ready(r.Ctx()))
	p := r.Producer(conn, pubsub.ProducerOptions{Exchange: r.Topic()})
	r.Send(p, "order.paid", "first")
	c := r.Consumer(conn, pubsub.ConsumerOptions{}) // agrees with Declare about the queue
	r.Expect(c, "first")

	err := conn.Declare(r.Ctx(), pubsub.Topology{Bindings: []pubsub.QueueBinding{{Queue: r.Queue, Exchange: "missing"}}})
	testkit.ErrorSays(t, err, "declare", `exchange "missing"`)
	r.Must(c.Shutdown(r.Ctx()))
	r.Must(r.Raw().ExchangeDelete(inner.Name, false, false))
	reconnect(t, conn, proxy)
	r.Must(conn.Ready(r.Ctx())) // the refused binding is forgotten
	r.Send(p, "order.paid", "second")
	r.AwaitCounts(r.Queue, 1, 0)
}

func TestAPublisherCanDeclareAConsumersTopologyBeforeOrAfterIt(t *testing.T) {
	for _, publisherFirst := range []bool{true, false} {
		t.Run(fmt.Sprint(publisherFirst), func(t *testing.T) {
			r := rig(t)
			opts := r.Bound(pubsub.ConsumerOptions{
				Queue: pubsub.Queue{Name: r.Queue}, Defer: 50 * ms, RetryStrategy: pubsub.NewConstantRetryStrategy(1, 10*ms),
			}, "#")
			if !publisherFirst {
				r.Must(r.Consumer(r.Connect(), opts).Close())
			}
			conn := r.Connect()
			r.Must(conn.Declare(r.Ctx(), pubsub.Topology{Consumers: []pubsub.ConsumerOptions{opts}}))
			r.Send(r.Producer(conn, pubsub.ProducerOptions{Exchange: r.Topic()}), "k", "early")
			r.Expect(r.Consumer(r.Connect(), opts), "early")
		})
	}
}
