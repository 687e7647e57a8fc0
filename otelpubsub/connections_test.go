package otelpubsub_test

import (
	"fmt"
	"net/url"
	"strconv"
	"strings"
	"testing"
	"time"

	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/otelpubsub"
	"github.com/pubsub/pubsub/pubsubtest"
)

func TestReconnectsAreCounted(t *testing.T) {
	r := newRig(t)
	proxy := pubsubtest.NewProxy(t, r.URI)
	proxy.Refuse()
	conn := r.ConnectWith(pubsub.ConnectionOptions{URI: proxy.URI(), LazyConnection: true, Instrumentation: r.in})
	testkit.Eventually(t, "a failed dial", func() bool { return len(r.collect()["pubsub.connection.up"]) == 1 })
	for reconnects := range 3 {
		r.is(0, "pubsub.connection.up")
		proxy.Restore()
		r.becomes(1, "pubsub.connection.up")
		r.is(float64(reconnects), "pubsub.connection.reconnects")
		proxy.Refuse()
		r.becomes(0, "pubsub.connection.up")
	}
	r.Must(conn.Close())
	testkit.Equal(t, "a closed connection's state", r.collect()["pubsub.connection.up"], nil)

	r.connect() // the same name
	r.is(1, "pubsub.connection.up")
	r.is(2, "pubsub.connection.reconnects")
}

// It runs alone, since the alarm blocks the whole node.
func TestBlockedTimeGrowsDuringAnAlarm(t *testing.T) {
	r := rig{testkit.Shared(t), newSDK(t, otelpubsub.Options{})}
	conn := r.connect()
	p, _ := r.Pair(conn, pubsub.ConsumerOptions{})
	alarm := func(on bool) { r.Must(r.Broker.SetAlarm(r.Ctx(), pubsubtest.MemoryAlarm, on)) }
	began := time.Now()
	alarm(true)
	defer alarm(false)
	var last *pubsub.Confirmation
	testkit.Eventually(t, "the block", func() bool {
		last = p.PublishAsync(r.Ctx(), testkit.Text("k", "a"))
		return r.total("pubsub.connection.blocked") == 1
	})
	testkit.Eventually(t, "time to add up", func() bool { return r.total("pubsub.connection.blocked_time") > 0.1 })
	r.is(1, "pubsub.connection.up")

	alarm(false)
	r.Must(last.Wait(r.Ctx()))
	r.becomes(0, "pubsub.connection.blocked")
	total := r.total("pubsub.connection.blocked_time")
	if total <= 0.1 || total > time.Since(began).Seconds() {
		t.Errorf("blocked for %v s, within %v", total, time.Since(began))
	}
	r.is(total, "pubsub.connection.blocked_time")
	r.is(0, "pubsub.connection.reconnects")
}

func TestALostConnectionIsNoLongerBlocked(t *testing.T) {
	s := newSDK(t, otelpubsub.Options{})
	for _, kind := range []pubsub.EventKind{pubsub.EventConnected, pubsub.EventBlocked, pubsub.EventDisconnected} {
		s.in.ConnectionEvent(pubsub.Event{Kind: kind, Connection: "c"})
	}
	s.is(0, "pubsub.connection.blocked")
	s.is(s.total("pubsub.connection.blocked_time"), "pubsub.connection.blocked_time")
}

func TestAConnectionThatGaveUpShowsAsDown(t *testing.T) {
	r := newRig(t)
	proxy := pubsubtest.NewProxy(t, r.URI)
	proxy.Refuse()
	_, err := pubsub.NewConnection("c", r.Options(pubsub.ConnectionOptions{URI: proxy.URI(), Instrumentation: r.in}))
	testkit.ErrorSays(t, err, proxy.Addr())
	testkit.Equal(t, "series", len(r.collect()["pubsub.connection.up"]), 1)
	r.is(0, "pubsub.connection.up")
}

func TestClosedConnectionsDoNotPileUp(t *testing.T) {
	s := newSDK(t, otelpubsub.Options{})
	s.in.ConnectionEvent(pubsub.Event{Kind: pubsub.EventConnected, Connection: "lasting"})
	for i := range 2500 {
		s.in.ConnectionEvent(pubsub.Event{Kind: pubsub.EventConnected, Connection: strconv.Itoa(i)})
		s.in.ConnectionEvent(pubsub.Event{Kind: pubsub.EventClosed, Connection: strconv.Itoa(i)})
	}
	if n := len(s.collect()["pubsub.connection.reconnects"]); n > 1000 {
		t.Errorf("%d series", n)
	}
	s.is(1, "pubsub.connection.up", "pubsub.connection.name=lasting")
}

func TestNoPasswordReachesASpanOrAMetric(t *testing.T) {
	t.Parallel()
	r := rig{testkit.Shared(t), newSDK(t, otelpubsub.Options{})}
	const secret = "hunter2"
	r.Must(r.Broker.AddUser(r.Ctx(), r.Queue, secret+"/right"))
	connect := func(password string) *pubsub.Connection {
		uri := url.URL{Scheme: "amqp", User: url.UserPassword(r.Queue, password), Host: r.Broker.Addr()}
		return r.ConnectWith(pubsub.ConnectionOptions{URI: uri.String(), LazyConnection: true, Instrumentation: r.in})
	}
	good := connect(secret + "/right")
	r.Must(good.Ready(r.Ctx()))
	p, c := r.Pair(good, pubsub.ConsumerOptions{})
	r.Send(p, "k", "a")
	r.Expect(c, "a")

	refused := r.Producer(connect(secret+"/wrong"), pubsub.ProducerOptions{})
	testkit.Eventually(t, "a refused login", func() bool {
		err := refused.PublishMessage(r.Within(50*time.Millisecond), testkit.Text("k", "a"))
		return strings.Contains(err.Error(), "password")
	})

	all := fmt.Sprint(r.collect())
	for _, stub := range tracetest.SpanStubsFromReadOnlySpans(r.spans.Ended()) {
		all += fmt.Sprint(stub.Name, attrsOf(stub.Attributes), stub.Status, stub.Events)
	}
	if strings.Contains(all, secret) || !strings.Contains(all, "password") {
		t.Errorf("want the refused login without its password in %s", all)
	}
}
