package pubsub_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/pubsubtest"
)

// routed publishes one message for each key, with the key as its body and as a
// header, and returns the keys that reached a queue.
func routed(r *testkit.Rig, p *pubsub.Producer, keys ...string) []string {
	r.T.Helper()
	return lo.Filter(keys, func(key string, _ int) bool {
		err := p.Publish(r.Ctx(), key, amqp.Publishing{Body: []byte(key), Headers: amqp.Table{"key": key}})
		if !errors.Is(err, pubsub.ErrUnroutable) {
			r.Must(err)
		}
		return err == nil
	})
}

func TestBindingsChangeOnEveryKindOfExchangeOnlineAndOffline(t *testing.T) {
	for _, kind := range []pubsub.ExchangeKind{pubsub.ExchangeKindDirect, pubsub.ExchangeKindTopic, pubsub.ExchangeKindFanout, pubsub.ExchangeKindHeaders} {
		for _, offline := range []bool{false, true} {
			t.Run(string(kind)+lo.Ternary(offline, "/offline", "/online"), func(t *testing.T) {
				r := rig(t)
				exchange := pubsub.Exchange{Name: r.Exchange, Kind: kind}
				binding := func(key string) pubsub.Binding {
					if kind == pubsub.ExchangeKindHeaders {
						return pubsub.Binding{Exchange: r.Exchange, Args: amqp.Table{"x-match": "all", "key": key}}
					}
					return r.Key(key)
				}
				conn, proxy := r.Proxied()
				c := r.Consumer(conn, pubsub.ConsumerOptions{Exchanges: []pubsub.Exchange{exchange}, Bindings: []pubsub.Binding{binding("a")}})
				p := r.Producer(r.Connect(), pubsub.ProducerOptions{Exchange: exchange})
				step := func(change func() error, want ...string) {
					t.Helper()
					if offline {
						goOffline(t, conn, proxy)
					}
					r.Must(change())
					proxy.Restore()
					r.Must(c.Ready(r.Ctx()))
					testkit.Equal(t, "Bindings", c.Bindings(), lo.Map(want, func(key string, _ int) pubsub.Binding { return binding(key) }))
					if kind == pubsub.ExchangeKindFanout && len(want) > 0 {
						want = []string{"a", "b", "c"}
					}
					testkit.Equal(t, "routed", routed(r, p, "a", "b", "c"), append([]string{}, want...))
				}
				step(func() error { return c.AddBinding(r.Ctx(), binding("b")) }, "a", "b")
				step(func() error { return c.AddBinding(r.Ctx(), binding("b")) }, "a", "b")
				step(func() error { return c.RemoveBinding(r.Ctx(), binding("a")) }, "b")
				step(func() error { return c.SetBindings(r.Ctx(), []pubsub.Binding{binding("c"), binding("c")}) }, "c")
				step(func() error { return c.SetBindings(r.Ctx(), nil) })
			})
		}
	}
}

func TestRemovingOneOfSeveralSimilarBindingsRemovesOnlyThatOne(t *testing.T) {
	r := inspectedRig(t)
	conn, proxy := r.Proxied()
	second := pubsub.Exchange{Name: r.Exchange + "-2"}
	with := func(n any) pubsub.Binding {
		return pubsub.Binding{Exchange: r.Exchange, RoutingKey: "k", Args: amqp.Table{"n": n}}
	}
	c := r.Consumer(conn, pubsub.ConsumerOptions{
		Exchanges: []pubsub.Exchange{r.Topic(), second},
		Bindings:  []pubsub.Binding{with(1), with(2), with(3), r.Key("other"), {Exchange: second.Name, RoutingKey: "k"}},
	})
	r.Must(c.RemoveBinding(r.Ctx(), with(int64(1))))
	goOffline(t, conn, proxy)
	r.Must(c.RemoveBinding(r.Ctx(), with(2)))
	for range 2 {
		reconnect(t, conn, proxy)
		r.Must(c.Ready(r.Ctx()))
		all, err := r.Broker.Bindings(r.Ctx(), r.Queue)
		r.Must(err)
		got := lo.FilterMap(all, func(b pubsubtest.BindingInfo, _ int) (string, bool) {
			return fmt.Sprint(b.Exchange, " ", b.RoutingKey, " ", b.Args), b.Exchange != ""
		})
		slices.Sort(got)
		testkit.Equal(t, "bindings", got, []string{r.Exchange + " k map[n:3]", r.Exchange + " other map[]", second.Name + " k map[]"})
		testkit.Equal(t, "routed", routed(r, r.Producer(conn, pubsub.ProducerOptions{Exchange: r.Topic()}), "k"), []string{"k"})
	}
}

func TestAFailedChangeIsForgottenAndTakenBack(t *testing.T) {
	r := rig(t)
	conn, proxy := r.Proxied()
	c := r.Consumer(conn, r.Bound(pubsub.ConsumerOptions{}, "old"))
	p := r.Producer(r.Connect(), pubsub.ProducerOptions{Exchange: r.Topic()})
	missing := pubsub.Binding{Exchange: r.Exchange + "-missing"}
	testkit.ErrorSays(t, c.AddBinding(r.Ctx(), missing), "add binding", missing.Exchange)
	testkit.ErrorSays(t, c.SetBindings(r.Ctx(), []pubsub.Binding{r.Key("new"), missing}), "set bindings", missing.Exchange)
	testkit.ErrorSays(t, c.RemoveBinding(r.Ctx(), pubsub.Binding{}), "Binding.Exchange is required")
	testkit.Equal(t, "routed", routed(r, p, "old", "new"), []string{"old"})

	proxy.BlackHole()
	testkit.ErrorIs(t, c.AddBinding(r.Within(50*ms), r.Key("late")), context.DeadlineExceeded)
	proxy.Restore() // the broker now gets the request
	r.Must(c.AddBinding(r.Ctx(), r.Key("old")))
	testkit.Equal(t, "routed", routed(r, p, "old", "late"), []string{"old"})
	testkit.Equal(t, "Bindings", c.Bindings(), []pubsub.Binding{r.Key("old")})
	testkit.Equal(t, "last error", c.Stats().LastError, nil)
}

func TestABindingFromAnEarlierDeploymentCanBeRemoved(t *testing.T) {
	r := rig(t)
	conn := r.Connect()
	r.Must(r.Consumer(conn, r.Bound(pubsub.ConsumerOptions{}, "old")).Close())
	c := r.Consumer(conn, pubsub.ConsumerOptions{})
	r.Must(c.RemoveBinding(r.Ctx(), r.Key("old")))
	r.Must(c.RemoveBinding(r.Ctx(), pubsub.Binding{Exchange: r.Exchange + "-missing"}))
	testkit.Equal(t, "routed", routed(r, r.Producer(conn, pubsub.ProducerOptions{Exchange: r.Topic()}), "old"), []string{})
}

func TestARemovedBindingStaysGoneThoughTheConnectionDeclaredIt(t *testing.T) {
	r := rig(t)
	conn, proxy := r.Proxied()
	opts := r.Bound(pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: r.Queue}}, "a", "b")
	r.Must(conn.Declare(r.Ctx(), pubsub.Topology{Consumers: []pubsub.ConsumerOptions{opts}}))
	r.Must(r.Consumer(conn, opts).RemoveBinding(r.Ctx(), r.Key("a")))
	reconnect(t, conn, proxy)
	testkit.Equal(t, "routed", routed(r, r.Producer(conn, pubsub.ProducerOptions{Exchange: r.Topic()}), "a", "b"), []string{"b"})
}

func TestSetBindingsLeavesNoGap(t *testing.T) {
	r := rig(t)
	conn := r.Connect()
	c := r.Consumer(conn, r.Bound(pubsub.ConsumerOptions{}, "order.*"))
	p := r.Producer(conn, pubsub.ProducerOptions{Exchange: r.Topic()})
	var stop atomic.Bool
	load := testkit.Go(func() (err error) {
		for err == nil && !stop.Load() {
			err = p.Publish(t.Context(), "order.paid", amqp.Publishing{})
		}
		return err
	})
	for i := range 40 {
		r.Must(c.SetBindings(r.Ctx(), []pubsub.Binding{r.Key([]string{"*.paid", "order.*"}[i%2])}))
	}
	stop.Store(true)
	r.Must(testkit.Receive(t, load))
}

func TestRoutingEqualsTheLastRequestsOfManyGoroutinesThroughReconnects(t *testing.T) {
	r := rig(t)
	proxy := pubsubtest.NewProxy(t, r.URI)
	conn := r.ConnectWith(pubsub.ConnectionOptions{URI: proxy.URI(), Reconnect: quickRedial})
	c := r.Consumer(conn, r.Bound(pubsub.ConsumerOptions{Queue: pubsub.Queue{Type: pubsub.QueueTypeClassic}}))
	keys, bound := testkit.Numbers(50), make([]bool, 50)
	var changes atomic.Int64
	var workers sync.WaitGroup
	for i, key := range keys {
		workers.Go(func() {
			random := rand.New(rand.NewPCG(5, uint64(i)))
			for range 10 {
				bound[i] = random.IntN(2) == 0
				if err := lo.Ternary(bound[i], c.AddBinding, c.RemoveBinding)(r.Ctx(), r.Key(key)); err != nil {
					t.Error(err)
				}
				if changes.Add(1)%60 == 0 {
					proxy.Cut()
				}
			}
		})
	}
	workers.Wait()
	reconnect(t, conn, proxy)
	r.Must(c.Ready(r.Ctx()))
	want := lo.Filter(keys, func(key string, _ int) bool { return bound[lo.Must(strconv.Atoi(key))] })
	testkit.Equal(t, "routed", routed(r, r.Producer(r.Connect(), pubsub.ProducerOptions{Exchange: r.Topic()}), keys...), want)
	testkit.Equal(t, "Bindings", len(c.Bindings()), len(want))
}
