// Package cluster tests the promise on three nodes with quorum queues.
package cluster

import (
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/samber/lo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/pubsubtest"
	"github.com/pubsub/pubsub/test/chaos/ledger"
	"github.com/pubsub/pubsub/test/chaos/load"
)

// traffic is the chaos run's load, on a cluster.
type traffic struct {
	cluster   *pubsubtest.Cluster
	config    load.Config
	producers *load.Producers
	consumers *load.Consumers
	// old is RabbitMQ 3. There, a waiting queue that first meets its target without a leader holds what falls due until
	// the dead node is back.
	old bool
}

// One test, because a cluster is dear and each step needs all of it.
func TestNothingIsLostAsNodesComeAndGo(t *testing.T) {
	opts := load.BrokerOptions(2 * time.Second)
	// A waiting queue's first request to its target can be lost with the target's leader. The broker then holds what
	// falls due for the tick time and 5 s, which as shipped is longer than the test waits for anything.
	opts.Config = []string{"net_ticktime = 15"}
	cluster := pubsubtest.NewCluster(t, 3, opts)
	first, last := cluster.Nodes[0], cluster.Nodes[2]
	r := testkit.On(t, last)
	tr := &traffic{cluster: cluster, config: load.Config{URIs: []string{last.URI()}, Dir: t.TempDir(), Seed: 1, Lanes: load.QuorumLanes()}}
	tr.old = strings.HasPrefix(last.Version(), "3.")
	// A queue's leader is where it was declared: away from the clients, so that the two kills differ.
	r.Must(load.Declare(r.Ctx(), tr.config))
	tr.config.URIs = cluster.URIs()
	stop := tr.start(r)
	r.Must(load.AwaitLadders(t.Context(), tr.config, last))

	step := func(name string, do func(*testkit.Rig)) {
		if !t.Run(name, func(t *testing.T) { do(testkit.On(t, last)) }) {
			queues, _ := last.Queues(r.Ctx())
			for _, queue := range queues {
				info, err := last.Queue(r.Ctx(), queue)
				t.Logf("%s: %+v %v", queue, info, err)
			}
			t.FailNow()
		}
	}
	step("the connected node is killed", func(r *testkit.Rig) {
		delaysStillArrive := prepareExchangeDelay(r, cluster)
		tr.awaitFlow(r)
		testkit.Equal(r.T, "the connected node", tr.producers.Addr(), first.Addr())
		tr.kill(r, first, delaysStillArrive)
	})
	step("the leader is killed", func(r *testkit.Rig) {
		tr.awaitFlow(r)
		info, err := last.Queue(r.Ctx(), tr.config.Lanes[0].Name)
		r.Must(err)
		tr.kill(r, cluster.Node(info.Leader), func() {})
	})
	step("all nodes restart in turn", func(r *testkit.Rig) {
		for _, node := range cluster.Nodes {
			tr.awaitFlow(r)
			r.Must(node.Restart(t.Context()))
		}
		tr.awaitFlow(r)
	})

	r.Must(stop())
	report, err := load.Audit(t.Context(), tr.config, last, 2*time.Second, testkit.Patience)
	r.Must(err)
	t.Logf("\n%s", report)
	testkit.Equal(t, "kinds of violation", len(report.Violations), 0)
	testkit.Equal(t, "there are dead letters", report.Records[ledger.DeadLetter] > 0, true)
}

// start returns the function that stops the producers.
func (tr *traffic) start(r *testkit.Rig) (stop func() error) {
	var err error
	log := slog.New(slog.NewTextHandler(r.Logs, nil))
	tr.consumers, err = load.Consume(tr.config, 0, 1, log)
	r.Must(err)
	r.T.Cleanup(func() { r.Must(tr.consumers.Stop()) })
	tr.producers, err = load.Produce(tr.config, 400, true, log)
	r.Must(err)
	stop = sync.OnceValue(tr.producers.Stop)
	r.T.Cleanup(func() { r.Must(stop()) })
	return stop
}

// kill kills a node and starts it again. Messages must flow and check must pass while it is down, or on an old broker
// once it is back.
func (tr *traffic) kill(r *testkit.Rig, node *pubsubtest.Broker, check func()) {
	r.Must(node.Kill())
	if tr.old {
		tr.awaitConfirms(r)
		r.Must(tr.cluster.Start(r.T.Context()))
	}
	tr.awaitFlow(r)
	check()
	r.Must(tr.cluster.Start(r.T.Context()))
}

func (tr *traffic) awaitConfirms(r *testkit.Rig) {
	r.T.Helper()
	before := tr.producers.Confirmed()
	testkit.Eventually(r.T, "confirms", func() bool { return tr.producers.Confirmed() > before+100 })
}

// awaitFlow waits until messages are confirmed and every queue delivers, and then until there are retries, delayed and
// deferred messages waiting for the next fault to find.
func (tr *traffic) awaitFlow(r *testkit.Rig) {
	r.T.Helper()
	delivered := tr.consumers.Delivered()
	tr.awaitConfirms(r)
	for i, lane := range tr.config.Lanes {
		testkit.Eventually(r.T, "deliveries from "+lane.Name, func() bool { return tr.consumers.Delivered()[i] > delivered[i]+20 })
	}
	up := tr.cluster.Nodes[slices.IndexFunc(tr.cluster.Nodes, func(b *pubsubtest.Broker) bool { return b.PID() != 0 })]
	for _, queue := range []string{"quorum.retry.2s", "quorumTx.retry.2s", "quorum.delay.2s", "chaos.exchangeDelay.2s", "deferred.defer"} {
		testkit.Eventually(r.T, "messages waiting in "+queue, func() bool {
			info, err := up.Queue(r.Ctx(), queue)
			return err == nil && info.Ready > 0
		})
	}
}

// prepareExchangeDelay has the first node declare a ladder, and returns the check for when that node is down. Messages
// with no route come first, more of them than it takes to stall a waiting queue.
func prepareExchangeDelay(r *testkit.Rig, cluster *pubsubtest.Cluster) func() {
	conn := r.ConnectWith(pubsub.ConnectionOptions{URI: cluster.Nodes[0].URI(), FailoverURIs: cluster.URIs()[1:]})
	consumer := r.Consumer(conn, r.Bound(pubsub.ConsumerOptions{}, "routed"))
	producer := r.Producer(conn, pubsub.ProducerOptions{Exchange: r.Topic(), AllowUnroutable: true})
	pass := func(name string) {
		var msgs []pubsub.Message
		for _, key := range []string{"nowhere", "routed"} {
			msgs = append(msgs, lo.Times(100, func(i int) pubsub.Message {
				msg := testkit.Text(key, fmt.Sprint(name, i))
				msg.Delay = 100 * time.Millisecond
				return msg
			})...)
		}
		r.Must(producer.PublishBatch(r.Ctx(), msgs))
		for seen := map[string]bool{}; len(seen) < 100; {
			d := r.Next(consumer)
			if body := string(d.Body); strings.HasPrefix(body, name) {
				seen[body] = true
			}
			_ = d.Ack(false) // a stale one comes again
		}
	}
	pass("before")
	return func() {
		pass("after")
		// The audit waits for every queue to be empty, and a duplicate may yet reach this one.
		r.Must(conn.Close())
		_, err := r.Raw().QueueDelete(r.Queue, false, false, false)
		r.Must(err)
	}
}
