package stores

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/samber/lo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/outbox"
	"github.com/pubsub/pubsub/test/internal/testdb"
)

const fastPoll = 5 * time.Millisecond

func (m mailbox) awaitEmpty(t *testing.T) {
	t.Helper()
	eventually(t, "the outbox is empty", func() bool { return count(t, m.db, m.table) == 0 })
}

// stalling returns a publisher that confirms nothing until resume is called. entered closes at its first message.
func stalling() (publisher *scripted, entered <-chan struct{}, resume func()) {
	in, out := make(chan struct{}), make(chan struct{})
	enter := sync.OnceFunc(func() { close(in) })
	return &scripted{result: func(ctx context.Context, _ pubsub.Message) error {
		enter()
		select {
		case <-out:
			return nil
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", pubsub.ErrNotSent, ctx.Err())
		}
	}}, in, func() { close(out) }
}

func TestOneRelayKeepsOrder(t *testing.T) {
	testdb.Each(t, func(t *testing.T, target testdb.Target) {
		box, publisher := newMailbox(t, target), new(scripted)
		box.commit(t, named(numbers(2100)...)...)
		check(t, box.relay(t, publisher, outbox.RelayOptions{}).Flush(t.Context()))
		publisher.expect(t, numbers(2100)...)
	}, testdb.Postgres, testdb.MariaDB)
}

func TestSeveralRelaysPublishEachMessageOnce(t *testing.T) {
	testdb.Each(t, func(t *testing.T, target testdb.Target) {
		for _, keepOrder := range []bool{false, true} {
			box, publisher := newMailbox(t, target), new(scripted)
			var stops []func()
			for range 3 {
				stops = append(stops, run(t, box.relay(t, publisher, outbox.RelayOptions{BatchSize: 7, PollInterval: fastPoll, KeepOrder: keepOrder})))
			}
			want := numbers(600)
			for some := range slices.Chunk(want, 30) {
				box.commit(t, named(some...)...)
			}
			box.awaitEmpty(t)
			for _, stop := range stops {
				stop()
			}
			if keepOrder {
				publisher.expect(t, want...)
			} else if got := publisher.ids(); !lo.ElementsMatch(got, want) {
				t.Errorf("%d published, %d distinct", len(got), len(lo.Uniq(got)))
			}
		}
	}, testdb.Postgres, testdb.MariaDB)
}

func TestStalledRelayHoldsOnlyItsOwnBatch(t *testing.T) {
	testdb.Each(t, func(t *testing.T, target testdb.Target) {
		box, other := newMailbox(t, target), new(scripted)
		all := numbers(40)
		box.commit(t, named(all...)...)
		stalled, entered, resume := stalling()
		run(t, box.relay(t, stalled, outbox.RelayOptions{BatchSize: 2, Timeout: time.Hour}))
		<-entered
		box.commit(t, named("later")...)
		check(t, box.relay(t, other, outbox.RelayOptions{}).Flush(t.Context()))
		other.expect(t, append(all[2:], "later")...)
		expectRows(t, box.db, box.table, 2)
		resume()
		box.awaitEmpty(t)
		stalled.expect(t, "0", "1")
	})
}

func TestStoppingRelayFinishesItsBatch(t *testing.T) {
	t.Parallel()
	box := newMailbox(t, testdb.Postgres)
	box.commit(t, named("a", "b", "c")...)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	publisher := &scripted{result: func(ctx context.Context, _ pubsub.Message) error {
		stop()
		return ctx.Err()
	}}
	check(t, box.relay(t, publisher, outbox.RelayOptions{BatchSize: 2}).Run(ctx))
	publisher.expect(t, "a", "b")
	expectRows(t, box.db, box.table, 1)
}

func TestWakeSparesThePoll(t *testing.T) {
	t.Parallel()
	box := newMailbox(t, testdb.Postgres)
	relay := box.relay(t, new(scripted), outbox.RelayOptions{PollInterval: time.Hour})
	run(t, relay)
	for range 3 {
		box.commit(t, named("a")...)
		relay.Wake()
		box.awaitEmpty(t)
	}
}

func TestMessagesThatAreNeverConfirmedMoveOutOfTheWay(t *testing.T) {
	testdb.Each(t, func(t *testing.T, target testdb.Target) {
		box := newMailbox(t, target)
		var tries atomic.Int32
		retrying, mended := make(chan struct{}), make(chan struct{})
		publisher := &scripted{result: func(ctx context.Context, msg pubsub.Message) error {
			if msg.MessageId != "stuck" {
				return nil
			}
			if tries.Add(1) <= 4 {
				return fmt.Errorf("%w: %w", pubsub.ErrUnconfirmed, context.DeadlineExceeded)
			}
			close(retrying)
			select {
			case <-mended:
			case <-ctx.Done():
			}
			return ctx.Err()
		}}
		box.commit(t, named("stuck", "a")...)
		run(t, box.relay(t, publisher, outbox.RelayOptions{BatchSize: 1, PollInterval: fastPoll, MinBackOff: time.Millisecond, Timeout: time.Hour}))
		<-retrying
		box.commit(t, named("b")...)
		eventually(t, "the others pass", func() bool { return count(t, box.db, box.table) == 1 })
		close(mended)
		box.awaitEmpty(t)
		publisher.expect(t, "a", "b", "stuck")
	}, testdb.Postgres, testdb.MariaDB)
}

func TestRelayOutlastsADatabaseOutage(t *testing.T) {
	testdb.Each(t, func(t *testing.T, target testdb.Target) {
		db, proxy := target.OpenProxied(t)
		direct := newMailbox(t, target)
		box := openMailbox(t, target, db, outbox.Options{Table: direct.table})
		outage := sync.OnceFunc(proxy.Refuse)
		publisher := &scripted{result: func(context.Context, pubsub.Message) error {
			outage() // between the confirm and the delete
			return nil
		}}
		relay := box.relay(t, publisher, outbox.RelayOptions{KeepOrder: true})
		direct.commit(t, named("a", "b")...)
		stop := run(t, relay)
		eventually(t, "the relay reports it", func() bool { return relay.Stats().LastError != nil })
		proxy.Restore()
		eventually(t, "the relay recovers", func() bool { return relay.Stats() == outbox.RelayStats{Published: 2} })
		publisher.expect(t, "a", "b", "a", "b")

		proxy.BlackHole()
		returnsWithItsContext(t, relay.Flush)
		stop()
	})
}

func TestPostgresFreesTheBatchOfARelayThatIsCutOff(t *testing.T) {
	t.Parallel()
	db, proxy := testdb.Postgres.OpenProxied(t)
	direct, other := newMailbox(t, testdb.Postgres), new(scripted)
	box := openMailbox(t, testdb.Postgres, db, outbox.Options{Table: direct.table})
	direct.commit(t, named("a")...)
	cutOff := make(chan struct{})
	partition := sync.OnceFunc(func() {
		proxy.BlackHole()
		close(cutOff)
	})
	publisher := &scripted{result: func(context.Context, pubsub.Message) error {
		partition()
		return nil
	}}
	run(t, box.relay(t, publisher, outbox.RelayOptions{Timeout: 500 * time.Millisecond}))
	<-cutOff
	run(t, direct.relay(t, other, outbox.RelayOptions{}))
	direct.awaitEmpty(t)
	other.expect(t, "a")
}

func TestPublisherErrorWithoutResultsDeletesNothing(t *testing.T) {
	t.Parallel()
	box := newMailbox(t, testdb.Postgres)
	box.commit(t, named("a", "b")...)
	check(t, box.relay(t, vague{}, outbox.RelayOptions{}).Flush(t.Context()))
	if f := box.failures(t); len(f) != 2 {
		t.Errorf("failures %+v", f)
	}
}

type vague struct{ pubsub.Publisher }

func (vague) PublishBatch(context.Context, []pubsub.Message) error { return errors.New("no") }
