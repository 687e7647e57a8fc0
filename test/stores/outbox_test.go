package stores

import (
	"context"
	"database/sql"
	"errors"
	"math"
	"reflect"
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
	"github.com/pubsub/pubsub/outbox"
	"github.com/pubsub/pubsub/test/internal/testdb"
)

// mailbox is an outbox with a table of its own.
type mailbox struct {
	*outbox.Outbox
	db    *sql.DB
	table string
}

func newMailbox(tb testing.TB, target testdb.Target) mailbox {
	tb.Helper()
	return openMailbox(tb, target, target.Open(tb), outbox.Options{Table: testdb.Name()})
}

func openMailbox(tb testing.TB, target testdb.Target, db *sql.DB, opts outbox.Options) mailbox {
	tb.Helper()
	opts.Dialect = target.Dialect
	box, err := outbox.New(db, opts)
	check(tb, err)
	check(tb, box.CreateTable(tb.Context()))
	return mailbox{box, db, opts.Table}
}

func (m mailbox) commit(tb testing.TB, msgs ...pubsub.Message) {
	tb.Helper()
	tx := begin(tb, m.db)
	check(tb, m.Add(tb.Context(), tx, msgs...))
	check(tb, tx.Commit())
}

func (m mailbox) relay(tb testing.TB, publisher pubsub.Publisher, opts outbox.RelayOptions) *outbox.Relay {
	tb.Helper()
	opts.Logger = quiet
	relay, err := m.NewRelay(publisher, opts)
	check(tb, err)
	return relay
}

func (m mailbox) failures(tb testing.TB) []outbox.Failure {
	tb.Helper()
	failures, err := m.Failures(tb.Context(), 0, 100)
	check(tb, err)
	return failures
}

// run runs a relay until the test ends, or until stop, which waits for it.
func run(t *testing.T, relay *outbox.Relay) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	wg.Go(func() {
		if err := relay.Run(ctx); err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(wg.Wait)
	return func() {
		cancel()
		wg.Wait()
	}
}

// named returns a message for each id, with that as its routing key too.
func named(ids ...string) []pubsub.Message {
	return lo.Map(ids, func(id string, _ int) pubsub.Message {
		return pubsub.Message{RoutingKey: id, Publishing: amqp.Publishing{MessageId: id}}
	})
}

func numbers(n int) []string { return lo.Times(n, strconv.Itoa) }

// scripted is a publisher whose results the test decides. It keeps what it confirms.
type scripted struct {
	pubsub.Publisher
	result func(context.Context, pubsub.Message) error // nil confirms everything

	mu        sync.Mutex
	confirmed []pubsub.Message
	batches   []int
}

func (s *scripted) PublishBatch(ctx context.Context, msgs []pubsub.Message) error {
	errs := make([]error, len(msgs))
	for i, msg := range msgs {
		if s.result != nil {
			errs[i] = s.result(ctx, msg)
		}
		if errs[i] == nil {
			s.mu.Lock()
			s.confirmed = append(s.confirmed, msg)
			s.mu.Unlock()
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.batches = append(s.batches, len(msgs))
	if errors.Join(errs...) == nil {
		return nil
	}
	return &pubsub.BatchError{Errors: errs}
}

func (s *scripted) ids() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return lo.Map(s.confirmed, func(m pubsub.Message, _ int) string { return m.MessageId })
}

func (s *scripted) expect(t *testing.T, want ...string) {
	t.Helper()
	if got := s.ids(); !slices.Equal(got, want) {
		t.Fatalf("published %.200v, want %.200v", strings.Join(got, " "), strings.Join(want, " "))
	}
}

func TestMessageComesOutAsItWentIn(t *testing.T) {
	testdb.Each(t, func(t *testing.T, target testdb.Target) {
		const odd = "'; -- \\ ? $1 😀\x00\xff"
		when := time.Unix(1_700_000_000, 0)
		full := pubsub.Message{Exchange: mo.Some(odd), RoutingKey: odd, Delay: time.Minute, Publishing: amqp.Publishing{
			ContentType: "a", ContentEncoding: "b", DeliveryMode: amqp.Transient, Priority: 3, CorrelationId: "c", ReplyTo: "d",
			Expiration: "5", MessageId: odd, Timestamp: when, Type: "😀", UserId: "e", AppId: "f", Body: []byte(odd),
			Headers: amqp.Table{
				odd: odd, "int": 1, "int8": int8(2), "uint32": uint32(3), "int64": int64(math.MaxInt64), "float32": float32(0.1),
				"decimal": amqp.Decimal{Scale: 2, Value: 5}, "time": when, "bytes": []byte(odd), "nil": nil,
				"nested": amqp.Table{"list": []any{true, 1.0}},
			},
		}}
		bare := pubsub.Message{Publishing: amqp.Publishing{MessageId: "bare", Timestamp: when, DeliveryMode: amqp.Persistent, Body: []byte{}}}
		toQueue := bare
		toQueue.Exchange = mo.Some("")
		want := []pubsub.Message{full, bare, toQueue}

		box, publisher := newMailbox(t, target), new(scripted)
		box.commit(t, want...)
		check(t, box.relay(t, publisher, outbox.RelayOptions{}).Flush(t.Context()))
		if !reflect.DeepEqual(publisher.confirmed, want) {
			t.Errorf("got  %#v\nwant %#v", publisher.confirmed, want)
		}
		expectRows(t, box.db, box.table, 0)
	})
}

func TestOnlyCommittedMessagesGoAndAnOpenTransactionBlocksNone(t *testing.T) {
	testdb.Each(t, func(t *testing.T, target testdb.Target) {
		box, publisher := newMailbox(t, target), new(scripted)
		relay := box.relay(t, publisher, outbox.RelayOptions{})
		slow, failed := begin(t, box.db), begin(t, box.db)
		check(t, box.Add(t.Context(), slow, named("slow")...))
		box.commit(t, named(numbers(50)...)...)
		check(t, box.Add(t.Context(), failed, named("failed")...))
		check(t, box.CreateTable(t.Context())) // as a process that starts now would
		check(t, relay.Flush(t.Context()))
		publisher.expect(t, numbers(50)...)

		check(t, failed.Rollback())
		check(t, slow.Commit())
		check(t, relay.Flush(t.Context()))
		publisher.expect(t, append(numbers(50), "slow")...)
	})
}

// Add prepares its statement on the outbox's pool, which a caller's transaction must not depend on.
func TestAddTakesATransactionFromAFullPoolOrAnother(t *testing.T) {
	testdb.Each(t, func(t *testing.T, target testdb.Target) {
		box, publisher := newMailbox(t, target), new(scripted)
		box.db.SetMaxOpenConns(1)
		other := box
		other.db = target.Open(t)
		for i, id := range numbers(20) {
			lo.Ternary(i%2 == 0, box, other).commit(t, named(id)...)
		}
		check(t, box.relay(t, publisher, outbox.RelayOptions{}).Flush(t.Context()))
		publisher.expect(t, numbers(20)...)
	})
}

func TestInvalidMessageIsRefusedAtOnce(t *testing.T) {
	testdb.Each(t, func(t *testing.T, target testdb.Target) {
		box := newMailbox(t, target)
		tx := begin(t, box.db)
		for _, bad := range []pubsub.Message{
			{RoutingKey: strings.Repeat("k", 256)},
			{Publishing: amqp.Publishing{Headers: amqp.Table{"n": math.NaN()}}},
			{Publishing: amqp.Publishing{Headers: amqp.Table{"f": func() {}}}},
			{Publishing: amqp.Publishing{Expiration: "soon"}},
		} {
			err := box.Add(t.Context(), tx, append(named(numbers(200)...), bad)...)
			if !errors.Is(err, pubsub.ErrInvalidMessage) || !strings.Contains(err.Error(), "message 201 of 201") {
				t.Errorf("got %v", err)
			}
		}
		check(t, box.Add(t.Context(), tx))
		check(t, box.Add(t.Context(), tx, named("good")...))
		check(t, tx.Commit())
		expectRows(t, box.db, box.table, 1)
	}, testdb.Postgres, testdb.MariaDB)
}

func TestInjectedHeadersTravelAndLeaveTheCallersAlone(t *testing.T) {
	t.Parallel()
	type traceKey struct{}
	box := openMailbox(t, testdb.Postgres, testdb.Postgres.Open(t), outbox.Options{
		Table:  testdb.Name(),
		Inject: func(ctx context.Context, headers amqp.Table) { headers["traceparent"] = ctx.Value(traceKey{}) },
	})
	own := amqp.Table{"a": "b"}
	tx := begin(t, box.db)
	if err := box.Add(context.WithValue(t.Context(), traceKey{}, math.NaN()), tx, pubsub.Message{}); !errors.Is(err, pubsub.ErrInvalidMessage) {
		t.Errorf("an invalid injected header: got %v", err)
	}
	check(t, box.Add(context.WithValue(t.Context(), traceKey{}, "00-1"), tx, pubsub.Message{Publishing: amqp.Publishing{Headers: own}}))
	check(t, tx.Commit())
	publisher := new(scripted)
	check(t, box.relay(t, publisher, outbox.RelayOptions{}).Flush(t.Context()))
	if got := publisher.confirmed[0].Headers; len(own) != 1 || !reflect.DeepEqual(got, amqp.Table{"a": "b", "traceparent": "00-1"}) {
		t.Errorf("published %v; the caller has %v", got, own)
	}
}

func TestBatchesKeepToTheirLimits(t *testing.T) {
	testdb.Each(t, func(t *testing.T, target testdb.Target) {
		box, publisher := newMailbox(t, target), new(scripted)
		msgs := named(numbers(12)...)
		msgs[0].Body, msgs[1].Body, msgs[2].Body = make([]byte, 2<<20), make([]byte, 600<<10), make([]byte, 600<<10)
		box.commit(t, msgs...)
		check(t, box.relay(t, publisher, outbox.RelayOptions{BatchSize: 4, BatchBytes: 1 << 20}).Flush(t.Context()))
		publisher.expect(t, numbers(12)...)
		if want := []int{1, 1, 2, 4, 4}; !slices.Equal(publisher.batches, want) || len(publisher.confirmed[0].Body) != 2<<20 {
			t.Errorf("batches of %v, want %v", publisher.batches, want)
		}
	}, testdb.Postgres, testdb.MariaDB)
}

func TestFailedMessageStaysWithItsErrorUntilRetriedOrDiscarded(t *testing.T) {
	testdb.Each(t, func(t *testing.T, target testdb.Target) {
		box := newMailbox(t, target)
		var tried []string
		publisher := &scripted{result: func(_ context.Context, msg pubsub.Message) error {
			if msg.RoutingKey != "bad" {
				return nil
			}
			tried = append(tried, msg.MessageId)
			return errors.New("no route \"😀\x00\xff\"" + strings.Repeat("!", 1<<20))
		}}
		relay := box.relay(t, publisher, outbox.RelayOptions{BatchSize: 1, MinBackOff: time.Hour, MaxBackOff: 3 * time.Hour})
		box.commit(t, append([]pubsub.Message{{RoutingKey: "bad"}}, named("a", "b")...)...)
		var id int64
		for i, wait := range []time.Duration{time.Hour, 2 * time.Hour, 3 * time.Hour} {
			check(t, relay.Flush(t.Context()))
			check(t, relay.Flush(t.Context())) // it is not due, so this tries nothing
			f := box.failures(t)[0]
			if f.Attempts != i+1 || f.RoutingKey != "bad" || f.MessageId != tried[0] || f.RetryIn > wait || f.RetryIn < wait-patience ||
				!strings.HasPrefix(f.Error, `no route "\U0001f600\x00\xff"`) || len(f.Error) > 4000 {
				t.Fatalf("failure %d: %.300v", i+1, f)
			}
			id = f.ID
			if n, err := box.Retry(t.Context(), id, 999); n != 1 {
				t.Fatalf("Retry = %d, %v", n, err)
			}
		}
		publisher.expect(t, "a", "b")
		if stats := relay.Stats(); stats != (outbox.RelayStats{Published: 2, Failed: 3}) || len(lo.Uniq(tried)) != 1 || tried[0] == "" {
			t.Errorf("stats %+v, tried %q", stats, tried)
		}

		box.commit(t, named("waiting")...)
		if b, err := box.Backlog(t.Context()); b.Messages != 2 || b.Failed != 1 || b.Oldest <= 0 || b.Oldest > patience {
			t.Errorf("Backlog = %+v, %v", b, err)
		}
		if n, err := box.Discard(t.Context(), id, id+1, id+2, id+3); n != 1 {
			t.Errorf("Discard = %d, %v", n, err)
		}
		check(t, relay.Flush(t.Context()))
		publisher.expect(t, "a", "b", "waiting")
		if b, err := box.Backlog(t.Context()); b != (outbox.Backlog{}) || err != nil {
			t.Errorf("Backlog = %+v, %v", b, err)
		}
	})
}

func TestRowsThatCannotBeReadAreKept(t *testing.T) {
	testdb.Each(t, func(t *testing.T, target testdb.Target) {
		box, publisher := newMailbox(t, target), new(scripted)
		box.commit(t, named("newer", "damaged", "good")...)
		exec(t, box.db, "UPDATE "+box.table+" SET format = 2 WHERE id = 1")
		exec(t, box.db, "UPDATE "+box.table+" SET envelope = '{' WHERE id = 2")
		check(t, box.relay(t, publisher, outbox.RelayOptions{}).Flush(t.Context()))
		publisher.expect(t, "good")
		if f := box.failures(t); len(f) != 2 || !strings.Contains(f[0].Error, "upgrade") || !strings.Contains(f[1].Error, "damaged") {
			t.Errorf("failures %+v", f)
		}
	}, testdb.Postgres, testdb.MariaDB)
}
