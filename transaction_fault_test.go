package pubsub_test

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"
	"github.com/samber/mo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/envelope"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/internal/wait"
	"github.com/pubsub/pubsub/pubsubtest"
)

// retrying returns a transactional consumer, and the one rung in which its retries wait until the test is over.
func retrying(r *testkit.Rig, conn *pubsub.Connection, opts pubsub.ConsumerOptions) (c *pubsub.Consumer, rung string) {
	opts.RetryConsistency, opts.RetryStrategy = pubsub.ConsistentRetry, pubsub.NewConstantRetryStrategy(1, 1000*time.Second)
	c = r.Consumer(conn, opts)
	r.Must(c.Ready(r.Ctx()))
	return c, r.Queue + ".retry.1000s"
}

func rejectAll(c *pubsub.Consumer) {
	go func() {
		for d := range c.Consume() {
			_ = d.Reject(false)
		}
	}()
}

func put(r *testkit.Rig, body string) {
	r.RawPublish(r.Raw(), "", r.Queue, amqp.Publishing{MessageId: body, Body: []byte(body)})
}

func TestATransactionalRetryLeavesExactlyOneCopyWhereverTheLinkIsCut(t *testing.T) {
	cuts := map[string]pubsubtest.Trigger{
		"before the copy":   {Method: pubsubtest.BasicPublish},
		"before the ack":    {Method: pubsubtest.BasicAck, Direction: pubsubtest.ToBroker},
		"before the commit": {Method: pubsubtest.TxCommit},
		"within the commit": {Method: pubsubtest.TxCommit, After: true},
		"before its reply":  {Method: pubsubtest.TxCommitOk},
		"after its reply":   {Method: pubsubtest.TxCommitOk, After: true},
	}
	testkit.EachQueueType(t, func(t *testing.T, queueType pubsub.QueueType) {
		for name, trigger := range cuts {
			t.Run(name, func(t *testing.T) {
				r := inspectedRig(t)
				conn, proxy := r.Proxied()
				c, rung := retrying(r, conn, ofType(queueType))
				put(r, "body")
				d := r.Next(c)
				cut := proxy.CutOn(trigger)
				r.Must(d.Reject(false))
				testkit.AwaitClosed(t, cut)
				rejectAll(c)
				testkit.Eventually(t, "a reconnect", func() bool { return conn.Stats().Reconnects > 0 })
				r.AwaitCounts(r.Queue, 0, 0)
				r.AwaitQueue(rung, func(q pubsubtest.QueueInfo) bool { return q.Ready > 0 })
				r.Must(c.Shutdown(r.Ctx()))
				r.AwaitCounts(rung, 1, 0)
				r.AwaitCounts(r.Queue, 0, 0)
			})
		}
	})
}

func TestABurstOfTransactionalRetriesSurvivesACutWithinItsCommit(t *testing.T) {
	const n = 400
	r := inspectedRig(t)
	conn, proxy := r.Proxied()
	c, rung := retrying(r, conn, pubsub.ConsumerOptions{Prefetch: mo.Some(n)})
	r.Send(r.Producer(r.Connect(), pubsub.ProducerOptions{}), r.Queue, testkit.Numbers(n)...)
	held := lo.Times(n, func(int) pubsub.Delivery { return r.Next(c) })
	// The first commit takes what is there at once, and the rest gather behind it.
	cut := proxy.CutOn(pubsubtest.Trigger{Method: pubsubtest.TxCommit, After: true, Skip: 1})
	for _, d := range held[1:] {
		_ = d.Reject(false)
	}
	r.AwaitQueue(rung, func(q pubsubtest.QueueInfo) bool { return q.Ready > 0 })
	_ = held[0].Reject(false) // in case the first commit took them all
	testkit.AwaitClosed(t, cut)
	rejectAll(c)
	r.AwaitQueue(rung, func(q pubsubtest.QueueInfo) bool { return q.Ready >= n })
	r.Must(c.Shutdown(r.Ctx()))
	left := lo.Reject(append(r.Drain(rung), r.Drain(r.Queue)...), func(d amqp.Delivery, _ int) bool { return envelope.IsProbe(&d) })
	testkit.Equal(t, "distinct messages", len(lo.UniqBy(left, func(d amqp.Delivery) string { return d.MessageId })), n)
	if !strings.HasPrefix(r.Broker.Version(), "3.") { // there the broker can keep part of a commit, and all of it is put back
		testkit.Equal(t, "copies", len(left), n)
	}
}

func TestAFirstCommitWaitsForARetryQueueWithoutALeader(t *testing.T) {
	r := inspectedRig(t)
	conn, proxy := r.Proxied()
	c, rung := retrying(r, conn, pubsub.ConsumerOptions{})
	mend := giveFault(r, rung, pubsubtest.QueueDown)
	// The broker would drop the copy without a word, and this would keep the library from looking.
	cut := proxy.CutOn(pubsubtest.Trigger{Method: pubsubtest.TxCommitOk})
	put(r, "body")
	rejectAll(c)
	testkit.Eventually(t, "the refusal to be reported", func() bool { return logged(r, "retry queue is unavailable") || wait.Closed(cut) })
	mend()
	r.AwaitQueue(rung, func(q pubsubtest.QueueInfo) bool { return q.Ready > 0 })
	r.AwaitCounts(r.Queue, 0, 0)
}

// halfCommit is a commit whose acknowledgement the broker has carried out, while it keeps the
// copy in its channel until the rung is back.
type halfCommit struct {
	*testkit.Rig
	conn  *pubsub.Connection
	proxy *pubsubtest.Proxy
	c     *pubsub.Consumer
}

// leaveHalfCommitted retries the first of msgs, and holds the others.
func leaveHalfCommitted(r *testkit.Rig, stallTimeout time.Duration, msgs ...amqp.Publishing) halfCommit {
	proxy := pubsubtest.NewProxy(r.T, r.URI)
	conn := r.ConnectWith(impatient(proxy.URI(), stallTimeout))
	c, rung := retrying(r, conn, pubsub.ConsumerOptions{})
	put(r, "first")
	r.Must(r.Next(c).Reject(false))
	r.AwaitCounts(rung, 1, 0)
	put(r, "plain")
	r.Must(r.Next(c).Ack(false)) // its commit comes after the first has been checked
	r.AwaitCounts(r.Queue, 0, 0)

	for _, msg := range msgs {
		r.RawPublish(r.Raw(), "", r.Queue, msg)
	}
	held := take(r, c, len(msgs))
	r.T.Cleanup(giveFault(r, rung, pubsubtest.QueueDown))
	r.Must(held[0].Reject(false))
	r.AwaitCounts(r.Queue, 0, len(msgs)-1)
	return halfCommit{r, conn, proxy, c}
}

func TestAMessageIsPutBackWhenItsCommitIsLeftHalfDone(t *testing.T) {
	msg := amqp.Publishing{MessageId: "id", Body: []byte("body")}
	t.Run("the commit stalls", func(t *testing.T) {
		h := leaveHalfCommitted(inspectedRig(t), 5*time.Second, msg)
		h.Expect(h.c, "body")
	})
	t.Run("the link is cut", func(t *testing.T) {
		h := leaveHalfCommitted(inspectedRig(t), time.Hour, msg)
		h.proxy.Cut()
		h.Expect(h.c, "body")
	})
	t.Run("the node goes away", func(t *testing.T) {
		h := leaveHalfCommitted(inspectedRig(t), time.Hour, msg)
		goOffline(t, h.conn, h.proxy)
		h.proxy.Restore()
		h.Expect(h.c, "body")
	})
	t.Run("the consumer is closed", func(t *testing.T) {
		h := leaveHalfCommitted(testkit.Shared(t), time.Hour, msg)
		h.Must(h.c.Close()) // it has little time, so no other test is running
		h.AwaitCounts(h.Queue, 1, 0)
	})
	t.Run("another message looks the same", func(t *testing.T) {
		h := leaveHalfCommitted(inspectedRig(t), time.Hour, amqp.Publishing{Type: "a"}, amqp.Publishing{Type: "b"})
		h.proxy.Cut()
		types := lo.Map(take(h.Rig, h.c, 2), func(d pubsub.Delivery, _ int) string { return d.Type })
		testkit.Equal(t, "both are there", lo.ElementsMatch(types, []string{"a", "b"}), true)
	})
}

func TestAMessageIsPutBackWhenACutHidesThatItsRetryQueueWasFull(t *testing.T) {
	r := inspectedRig(t)
	conn, proxy := r.Proxied()
	c, rung := retrying(r, conn, pubsub.ConsumerOptions{})
	fill(r, rung)
	put(r, "body")
	d := r.Next(c)
	cut := proxy.CutOn(pubsubtest.Trigger{Method: pubsubtest.TxCommitOk})
	r.Must(d.Reject(false))
	testkit.AwaitClosed(t, cut)
	r.Expect(c, "body")
}

func TestAMessageIsPutBackWhenAFullRetryQueueCannotBeProbed(t *testing.T) {
	r := inspectedRig(t)
	var refuse atomic.Bool
	opts := impatient(r.URI, 5*time.Second)
	opts.BeforeDial = func(context.Context, *pubsub.DialTarget) error {
		return lo.Ternary(refuse.Load(), errors.New("refused"), nil)
	}
	c, rung := retrying(r, r.ConnectWith(opts), pubsub.ConsumerOptions{})
	fill(r, rung)
	put(r, "body")
	d := r.Next(c)
	refuse.Store(true) // the publishing socket is yet to be opened
	r.Must(d.Reject(false))
	testkit.Eventually(t, "the probe to be given up", func() bool { return logged(r, "did not answer after a transaction") })
	refuse.Store(false)
	r.Expect(c, "body")
}
