package stores

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"
	"github.com/samber/mo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/dedupe"
	"github.com/pubsub/pubsub/outbox"
	"github.com/pubsub/pubsub/pubsubtest"
	"github.com/pubsub/pubsub/test/internal/testdb"
)

// topic is an exchange of a test's own, on the shared broker.
type topic struct {
	conn     *pubsub.Connection
	exchange pubsub.Exchange
	producer *pubsub.Producer
}

func newTopic(tb testing.TB) topic {
	tb.Helper()
	return dialTopic(tb, pubsubtest.SharedBroker(tb).URI(), pubsub.Exchange{Name: testdb.Name()})
}

func dialTopic(tb testing.TB, uri string, exchange pubsub.Exchange) topic {
	tb.Helper()
	conn, err := pubsub.NewConnection(tb.Name(), pubsub.ConnectionOptions{URI: uri, Logger: quiet})
	check(tb, err)
	tb.Cleanup(func() { _ = conn.Close() })
	producer, err := pubsub.NewProducer(conn, "producer", pubsub.ProducerOptions{Exchange: exchange})
	check(tb, err)
	return topic{conn, exchange, producer}
}

// subscription is a queue, and the MessageIds that its handler has been called with.
type subscription struct {
	*pubsub.Consumer
	queue string

	mu  sync.Mutex
	ids []string
}

func (p topic) subscribe(t *testing.T, key string, retry pubsub.RetryStrategy, h pubsub.Handler, opts pubsub.HandleOptions) *subscription {
	t.Helper()
	s := &subscription{queue: testdb.Name()}
	var err error
	s.Consumer, err = pubsub.NewConsumer(p.conn, s.queue, pubsub.ConsumerOptions{
		Queue:         pubsub.Queue{Name: s.queue},
		Bindings:      []pubsub.Binding{{Exchange: p.exchange.Name, RoutingKey: key}},
		RetryStrategy: retry,
	})
	check(t, err)
	go func() {
		_ = s.Handle(t.Context(), func(ctx context.Context, msg pubsub.Delivery) error {
			s.mu.Lock()
			s.ids = append(s.ids, msg.MessageId)
			s.mu.Unlock()
			if h == nil {
				return nil
			}
			return h(ctx, msg)
		}, opts)
	}()
	return s
}

func (p topic) publish(t *testing.T, ids ...string) {
	t.Helper()
	check(t, p.producer.PublishBatch(t.Context(), named(ids...)))
}

func (s *subscription) handled() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.ids)
}

// expect waits until the queue is empty and the handler has had as many calls as wanted.
func (s *subscription) expect(t *testing.T, want ...string) {
	t.Helper()
	eventually(t, "the messages are handled", func() bool { return len(s.handled()) >= len(want) && depth(t, s.queue) == 0 })
	if got := s.handled(); !slices.Equal(got, want) {
		t.Fatalf("handled %q, want %q", got, want)
	}
}

func depth(t *testing.T, queue string) int {
	t.Helper()
	info, err := pubsubtest.SharedBroker(t).Queue(t.Context(), queue)
	check(t, err)
	return info.Ready + info.Unacked
}

func with(m pubsub.Middleware) pubsub.HandleOptions {
	return pubsub.HandleOptions{Middleware: []pubsub.Middleware{m}}
}

func TestEachSubscriberHandlesAMessageOnce(t *testing.T) {
	t.Parallel()
	p, guard := newTopic(t), newGuard(t, dedupe.Options{})
	byInitial := func(msg pubsub.Delivery) string { return strings.Trim(msg.MessageId[:1], "_") }
	first := p.subscribe(t, "#", nil, nil, with(guard.Middleware(nil)))
	second := p.subscribe(t, "#", nil, nil, with(guard.Middleware(nil)))
	third := p.subscribe(t, "#", nil, nil, with(guard.Middleware(byInitial)))
	p.publish(t, "a1", "a1", "a2", "_", "_", "b")
	first.expect(t, "a1", "a2", "_", "b")
	second.expect(t, "a1", "a2", "_", "b")
	third.expect(t, "a1", "_", "_", "b")
}

func TestMessagesWithoutAnIDAreNeverMerged(t *testing.T) {
	t.Parallel()
	p := newTopic(t)
	s := p.subscribe(t, "#", nil, nil, with(newGuard(t, dedupe.Options{}).Middleware(nil)))
	raw, err := amqp.Dial(pubsubtest.SharedBroker(t).URI()) // a Producer would add an id
	check(t, err)
	defer raw.Close()
	channel, err := raw.Channel()
	check(t, err)
	for range 2 {
		check(t, channel.PublishWithContext(t.Context(), p.exchange.Name, "k", false, false, amqp.Publishing{}))
	}
	s.expect(t, "", "")
}

func TestRetriesRequeuesAndReplaysRunAgain(t *testing.T) {
	t.Parallel()
	l := newLedger(t, testdb.Postgres, testdb.Postgres.Open(t), dedupe.InboxOptions{})
	guard := newGuard(t, dedupe.Options{})
	for name, m := range map[string]struct {
		middleware pubsub.Middleware
		stats      func() dedupe.Stats
	}{"guard": {guard.Middleware(nil), guard.Stats}, "inbox": {l.Middleware(nil), l.Stats}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := newTopic(t)
			var calls atomic.Int32
			s := p.subscribe(t, "#", pubsub.NewConstantRetryStrategy(5, 10*time.Millisecond), func(_ context.Context, msg pubsub.Delivery) error {
				switch calls.Add(1) {
				case 1:
					return errFailed
				case 2:
					panic(errFailed)
				case 3:
					return msg.Nack(false, true)
				case 4:
					return msg.Reject(false)
				case 5:
					return pubsub.Permanent(errFailed)
				case 6:
					return msg.DeadLetter(errFailed)
				}
				return msg.Ack(false)
			}, with(m.middleware))
			for dead := range 2 {
				p.publish(t, "a")
				eventually(t, "it is dead-lettered", func() bool { return depth(t, s.queue+".deadLetter") == dead+1 })
			}
			p.publish(t, "a", "a")
			s.expect(t, slices.Repeat([]string{"a"}, 7)...)
			if stats := m.stats(); stats.Duplicates != 1 {
				t.Errorf("stats %+v", stats)
			}
		})
	}
}

func TestEarlyAcknowledgementWaitsForTheCommit(t *testing.T) {
	t.Parallel()
	db, proxy := testdb.Postgres.OpenProxied(t)
	l, p, cut := newLedger(t, testdb.Postgres, db, dedupe.InboxOptions{Postpone: 10 * time.Millisecond}), newTopic(t), sync.OnceFunc(proxy.Cut)
	s := p.subscribe(t, "#", nil, func(ctx context.Context, msg pubsub.Delivery) error {
		defer cut()
		err := errors.Join(l.effect(ctx, dedupe.Tx(ctx)), msg.Ack(false))
		if again := msg.Reject(false); !errors.Is(again, pubsub.ErrAlreadySettled) {
			t.Errorf("settling again: got %v", again)
		}
		return err
	}, with(l.Middleware(nil)))
	p.publish(t, "a")
	s.expect(t, "a", "a")
	expectRows(t, db, l.effects, 1)
}

func TestBusyMessageIsPostponedUntilTheOtherWorkerFails(t *testing.T) {
	t.Parallel()
	p := newTopic(t)
	guard := newGuard(t, dedupe.Options{Wait: mo.Some[time.Duration](0), Postpone: 10 * time.Millisecond})
	opts := with(guard.Middleware(nil))
	opts.Concurrency = 2
	var calls atomic.Int32
	s := p.subscribe(t, "#", nil, func(_ context.Context, msg pubsub.Delivery) error {
		if calls.Add(1) > 1 {
			return lo.Validate(msg.Attempts() == 0, "it spent an attempt")
		}
		for guard.Stats().Busy < 3 && t.Context().Err() == nil {
			time.Sleep(time.Millisecond)
		}
		return errFailed
	}, opts)
	p.publish(t, "a", "a")
	s.expect(t, "a", "a")
	if n := depth(t, s.queue+".deadLetter"); n != 1 {
		t.Errorf("%d dead letters, want the one that failed", n)
	}
}

// There is no retry strategy, so any error that counted against the message would dead-letter it.
func TestMessageWaitsWhileTheDatabaseIsDown(t *testing.T) {
	testdb.Each(t, func(t *testing.T, target testdb.Target) {
		const postpone = 10 * time.Millisecond
		db, proxy := target.OpenProxied(t)
		l := newLedger(t, target, db, dedupe.InboxOptions{Postpone: postpone})
		guard := newGuard(t, dedupe.Options{Store: newStore(t, target, db, testdb.Name()), Wait: mo.Some(postpone), Postpone: postpone})
		p, cut := newTopic(t), sync.OnceFunc(proxy.Cut)
		guarded := p.subscribe(t, "guard", nil, nil, with(guard.Middleware(nil)))
		inboxed := p.subscribe(t, "inbox", nil, func(ctx context.Context, _ pubsub.Delivery) error {
			cut()
			return l.effect(ctx, dedupe.Tx(ctx))
		}, with(l.Middleware(nil)))

		proxy.Refuse()
		p.publish(t, "guard", "inbox")
		eventually(t, "both are postponed", func() bool { return guard.Stats().StoreErrors >= 3 && l.Stats().StoreErrors >= 3 })
		if ran := append(guarded.handled(), inboxed.handled()...); len(ran) > 0 {
			t.Fatalf("%q ran unguarded", ran)
		}
		proxy.Restore()
		guarded.expect(t, "guard")
		inboxed.expect(t, "inbox", "inbox")
		expectRows(t, target.Open(t), l.effects, 1)
		if n := depth(t, guarded.queue+".deadLetter") + depth(t, inboxed.queue+".deadLetter"); n != 0 {
			t.Errorf("%d dead letters", n)
		}
	}, testdb.Postgres, testdb.MariaDB)
}

func TestHandlerThatLostItsLeaseSpendsNoAttempt(t *testing.T) {
	t.Parallel()
	db, table, p := testdb.Postgres.Open(t), testdb.Name(), newTopic(t)
	guard := newGuard(t, dedupe.Options{Store: newStore(t, testdb.Postgres, db, table), Lease: 3 * time.Second, Postpone: 10 * time.Millisecond})
	s := p.subscribe(t, "#", nil, func(ctx context.Context, _ pubsub.Delivery) error {
		if guard.Stats().LeasesLost > 0 {
			return nil
		}
		_, _ = db.ExecContext(ctx, "DELETE FROM "+table)
		<-ctx.Done()
		return ctx.Err()
	}, with(guard.Middleware(nil)))
	p.publish(t, "a")
	s.expect(t, "a", "a")
}

func TestMessagesThatTheBrokerWillNotTakeBlockNoOthers(t *testing.T) {
	testdb.Each(t, func(t *testing.T, target testdb.Target) {
		box, p := newMailbox(t, target), newTopic(t)
		good := p.subscribe(t, "good.*", nil, nil, pubsub.HandleOptions{})
		msgs := named("unroutable", "good.1", "good.lost", "good.2")
		msgs[2].Exchange = mo.Some("missing")
		box.commit(t, msgs...)
		run(t, box.relay(t, p.producer, outbox.RelayOptions{PollInterval: fastPoll, MinBackOff: 50 * time.Millisecond, MaxBackOff: time.Second}))
		eventually(t, "the bad ones are tried again", func() bool {
			f := box.failures(t)
			return len(f) == 2 && f[0].Attempts > 1 && f[1].Attempts > 1
		})
		if f := box.failures(t); !strings.Contains(f[0].Error, pubsub.ErrUnroutable.Error()) || !strings.Contains(f[1].Error, "missing") {
			t.Errorf("failures %+v", f)
		}
		// A channel that the broker closes can make the producer send its neighbours twice.
		eventually(t, "the good ones arrive", func() bool { return slices.Equal(lo.Uniq(good.handled()), []string{"good.1", "good.2"}) })

		late := p.subscribe(t, "unroutable", nil, nil, pubsub.HandleOptions{})
		eventually(t, "the new route is used", func() bool { return len(late.handled()) > 0 && count(t, box.db, box.table) == 1 })
	}, testdb.Postgres, testdb.MariaDB)
}

func TestBrokerOutageKeepsTheOrder(t *testing.T) {
	t.Parallel()
	box, p := newMailbox(t, testdb.Postgres), newTopic(t)
	s := p.subscribe(t, "#", nil, nil, pubsub.HandleOptions{})
	proxy := pubsubtest.NewProxy(t, pubsubtest.SharedBroker(t).URI())
	producer := dialTopic(t, proxy.URI(), p.exchange).producer
	box.commit(t, named(numbers(20)...)...)

	proxy.Refuse()
	hasty := box.relay(t, producer, outbox.RelayOptions{BatchSize: 5, Timeout: 500 * time.Millisecond})
	for range 3 {
		if err := hasty.Flush(t.Context()); !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("got %v", err)
		}
	}
	expectRows(t, box.db, box.table+" WHERE last_error IS NOT NULL", 5)
	proxy.Restore()
	check(t, box.relay(t, producer, outbox.RelayOptions{Timeout: patience}).Flush(t.Context()))
	s.expect(t, numbers(20)...)
}

func TestUnnoticedPartitionKeepsTheOrder(t *testing.T) {
	t.Parallel()
	box, p := newMailbox(t, testdb.Postgres), newTopic(t)
	s := p.subscribe(t, "#", nil, nil, pubsub.HandleOptions{})
	proxy := pubsubtest.NewProxy(t, pubsubtest.SharedBroker(t).URI())
	producer := dialTopic(t, proxy.URI(), p.exchange).producer
	box.commit(t, named(numbers(20)...)...)

	proxy.Drop()
	hasty := box.relay(t, producer, outbox.RelayOptions{BatchSize: 5, Timeout: 500 * time.Millisecond, MinBackOff: time.Hour})
	for range 3 {
		if err := hasty.Flush(t.Context()); !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("got %v", err)
		}
	}
	proxy.Cut()
	check(t, box.relay(t, producer, outbox.RelayOptions{Timeout: patience}).Flush(t.Context()))
	s.expect(t, numbers(20)...)
}

func TestRelayEndsWithItsProducer(t *testing.T) {
	t.Parallel()
	box, p := newMailbox(t, testdb.Postgres), newTopic(t)
	box.commit(t, named("a")...)
	check(t, p.producer.Close())
	if err := box.relay(t, p.producer, outbox.RelayOptions{}).Run(t.Context()); !errors.Is(err, pubsub.ErrClosed) {
		t.Errorf("got %v", err)
	}
	expectRows(t, box.db, box.table+" WHERE attempts = 0", 1)
}
