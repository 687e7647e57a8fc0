package pubsub_test

import (
	"errors"
	"regexp"
	"strconv"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/pubsubtest"
)

func TestDeletedPartsOfTheLadderAreDeclaredAgain(t *testing.T) {
	testkit.EachMode(t, func(t *testing.T, opts pubsub.ConsumerOptions) {
		r := testkit.New(t)
		opts.RetryStrategy = pubsub.NewConstantRetryStrategy(pubsub.RetryForever, 1200*ms)
		p, c := r.Pair(r.Connect(), opts)
		raw := r.Raw()
		r.Send(p, "k", "body")
		d := r.Next(c)
		for _, remove := range []func() error{
			func() error { return lo.T2(raw.QueueDelete(r.Queue+".retry.1s", false, false, false)).B },
			func() error { return lo.T2(raw.QueueDelete(r.Queue+".retry.200ms", false, false, false)).B },
			func() error { return raw.ExchangeDelete(r.Queue+".retry.by1s", false, false) },
			func() error { return raw.ExchangeDelete(r.Queue+".retry.by10ms", false, false) },
			func() error { return raw.ExchangeDelete(r.Queue+".retry.due", false, false) },
		} {
			r.Must(remove())
			attempts, rejected := d.Attempts(), time.Now()
			r.Must(d.Reject(false))
			d = r.Next(c)
			testkit.Equal(t, "attempts", d.Attempts(), attempts+1)
			notEarly(t, rejected, 1200*ms)
		}
	})
}

func TestADeletedDeadLetterQueueIsDeclaredAgain(t *testing.T) {
	testkit.EachMode(t, func(t *testing.T, opts pubsub.ConsumerOptions) {
		r := testkit.Shared(t)
		p, c := r.Pair(r.Connect(), opts)
		r.Send(p, "k", "body")
		d := r.Next(c)
		r.Must(lo.T2(r.Raw().QueueDelete(r.Queue+".deadLetter", false, false, false)).B)
		r.Must(d.Reject(false))
		r.AwaitCounts(r.Queue+".deadLetter", 1, 0)
		r.AwaitCounts(r.Queue, 0, 0)
	})
}

// fill makes a queue refuse publishes, until the returned function is called.
func fill(r *testkit.Rig, queue string) (release func()) {
	r.Must(r.Broker.SetPolicy(r.Ctx(), pubsubtest.Policy{
		Name: queue, Pattern: "^" + regexp.QuoteMeta(queue) + "$",
		Definition: map[string]any{"max-length": 1, "overflow": "reject-publish"},
	}))
	raw := r.Raw()
	testkit.Eventually(r.T, queue+" to be full", func() bool {
		confirm, err := raw.PublishWithDeferredConfirm("", queue, false, false, amqp.Publishing{Body: []byte("filler")})
		r.Must(err)
		return !confirm.Wait()
	})
	return func() {
		r.Must(lo.T2(raw.QueuePurge(queue, false)).B) // first, or it could take the copy too
		r.Must(r.Broker.ClearPolicy(r.Ctx(), queue))
	}
}

func TestAMessageSurvivesATargetThatRefusesItsCopy(t *testing.T) {
	const rung, dead = ".retry.1000s", ".deadLetter"
	testkit.EachMode(t, func(t *testing.T, opts pubsub.ConsumerOptions) {
		opts.RetryStrategy = pubsub.NewConstantRetryStrategy(1, 1000*time.Second)
		for _, tc := range []struct{ fault, target string }{{"full", rung}, {"full", dead}, {"forbidden", rung}, {"forbidden", dead}} {
			t.Run(tc.fault+tc.target, func(t *testing.T) {
				r := inspectedRig(t)
				c := r.Consumer(r.ConnectWith(pubsub.ConnectionOptions{URI: login(r)}), opts)
				permit := func(write string) {
					r.Must(r.Broker.SetPermissions(r.Ctx(), r.Queue, pubsubtest.Permissions{Configure: ".*", Read: ".*", Write: write}))
				}
				release := func() { permit(".*") }
				if tc.fault == "full" {
					release = fill(r, r.Queue+tc.target)
				} else {
					permit("^$")
				}
				go func() {
					for d := range c.Consume() {
						_ = d.Settle(lo.Ternary(tc.target == dead, pubsub.Permanent(errors.New("no")), errors.New("no")))
					}
				}()
				r.RawPublish(r.Raw(), "", r.Queue, amqp.Publishing{Body: []byte("body")})

				testkit.Eventually(t, "the refusal to be reported", func() bool { return errors.Is(c.Stats().LastError, pubsub.ErrRefused) || logged(r, "cannot store") })
				r.AwaitCounts(r.Queue, 0, 1)
				release()
				r.AwaitCounts(r.Queue+tc.target, 1, 0)
				r.AwaitCounts(r.Queue, 0, 0)
				// A transaction finds out by failing, which costs one redelivery.
				if n := c.Stats().Delivered; n > 1+uint64(opts.RetryConsistency) {
					t.Fatalf("delivered %d times", n)
				}
			})
		}
	})
}

func TestRetriesFromManyGoroutinesAreAllStoredOnAQuietQueue(t *testing.T) {
	testkit.EachMode(t, func(t *testing.T, opts pubsub.ConsumerOptions) {
		r := testkit.New(t)
		opts.RetryStrategy = pubsub.NewConstantRetryStrategy(pubsub.RetryForever, 0)
		p, c := r.Pair(r.Connect(), opts)
		r.Send(p, "k", testkit.Numbers(4)...)
		for range 100 {
			for _, d := range take(r, c, 4) {
				go d.Reject(false) //nolint:errcheck // the next round shows it
			}
		}
	})
}

func TestShutdownRequeuesAMessageWhoseCopyIsRefused(t *testing.T) {
	r := inspectedRig(t)
	p, c := r.Pair(r.Connect(), pubsub.ConsumerOptions{})
	fill(r, r.Queue+".deadLetter")
	r.Send(p, "k", "body")
	r.Must(r.Next(c).Reject(false))
	r.Must(c.Shutdown(r.Ctx()))
	r.AwaitCounts(r.Queue, 1, 0)
}

func TestNothingIsLostThroughCutsWithRetries(t *testing.T) {
	const n, cuts = 20_000, 10
	testkit.EachMode(t, func(t *testing.T, opts pubsub.ConsumerOptions) {
		r := testkit.New(t)
		conn, proxy := r.Proxied()
		opts.RetryStrategy = pubsub.NewConstantRetryStrategy(3, 20*ms)
		p, c := r.Pair(conn, opts)
		published := testkit.Go(func() error {
			return p.PublishBatch(r.Within(3*testkit.Patience), lo.Map(testkit.Numbers(n), func(body string, _ int) pubsub.Message { return testkit.Text("k", body) }))
		})
		handled := map[int]bool{}
		for cut := 0; len(handled) < n; {
			d := r.Next(c)
			i, err := strconv.Atoi(string(d.Body))
			r.Must(err)
			if i%5 == 0 && d.Attempts() == 0 {
				_ = d.Reject(false)
				continue
			}
			handled[i] = true
			_ = d.Ack(false)
			if len(handled) >= (cut+1)*n/(cuts+1) && cut < cuts {
				cut++
				proxy.Drop()
				time.AfterFunc(30*ms, proxy.Cut)
				testkit.Eventually(t, "a reconnect", func() bool { return d.Context().Err() != nil })
			}
		}
		r.Must(testkit.Receive(t, published))
		t.Logf("resent %d, delivered %d", p.Stats().Resent, c.Stats().Delivered)
	})
}
