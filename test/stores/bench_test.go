package stores

import (
	"context"
	"database/sql"
	"slices"
	"strconv"
	"sync"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/dedupe"
	"github.com/pubsub/pubsub/outbox"
	"github.com/pubsub/pubsub/test/internal/testdb"
)

func eachDatabase(b *testing.B, bench func(*testing.B, testdb.Target)) {
	for _, target := range []testdb.Target{testdb.Postgres, testdb.MariaDB} {
		b.Run(target.Name, func(b *testing.B) { bench(b, target) })
	}
}

func sample() pubsub.Message {
	return pubsub.Message{RoutingKey: "order.paid", Publishing: amqp.Publishing{
		ContentType: "application/json", Headers: amqp.Table{"tenant": "acme", "version": int32(2)}, Body: make([]byte, 256),
	}}
}

type discard struct{ pubsub.Publisher }

func (discard) PublishBatch(context.Context, []pubsub.Message) error { return nil }

// BenchmarkRelay times default relays as they empty a backlog of b.N persistent, confirmed
// messages. Without a broker it shows the database's share. Give it a count: -benchtime 100000x.
func BenchmarkRelay(b *testing.B) {
	eachDatabase(b, func(b *testing.B, target testdb.Target) {
		for _, c := range []struct {
			name   string
			queue  pubsub.QueueType
			relays int
		}{
			{"quorum", pubsub.QueueTypeQuorum, 1},
			{"quorum-2-relays", pubsub.QueueTypeQuorum, 2},
			{"classic", pubsub.QueueTypeClassic, 1},
			{"no-broker", "", 1},
		} {
			b.Run(c.name, func(b *testing.B) {
				var publisher pubsub.Publisher = discard{}
				if c.queue != "" {
					publisher = producerTo(b, c.queue)
				}
				benchmarkRelay(b, newMailbox(b, target), publisher, c.relays)
			})
		}
	})
}

func producerTo(b *testing.B, queueType pubsub.QueueType) *pubsub.Producer {
	p := newTopic(b)
	consumer, err := pubsub.NewConsumer(p.conn, "declares", pubsub.ConsumerOptions{
		Queue:    pubsub.Queue{Name: testdb.Name(), Type: queueType},
		Bindings: []pubsub.Binding{{Exchange: p.exchange.Name, RoutingKey: "#"}},
	})
	check(b, err)
	check(b, consumer.Close())
	return p.producer
}

func benchmarkRelay(b *testing.B, box mailbox, publisher pubsub.Publisher, relays int) {
	box.commit(b, slices.Repeat([]pubsub.Message{sample()}, b.N)...)
	relay := box.relay(b, publisher, outbox.RelayOptions{})
	b.ResetTimer()
	var wg sync.WaitGroup
	for range relays {
		wg.Go(func() {
			if err := relay.Flush(b.Context()); err != nil {
				b.Error(err)
			}
		})
	}
	wg.Wait()
	b.StopTimer()
	b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "msg/s")
	expectRows(b, box.db, box.table, 0)
	exec(b, box.db, "DROP TABLE "+box.table)
}

// BenchmarkAdd times a transaction that adds one message.
func BenchmarkAdd(b *testing.B) {
	eachDatabase(b, func(b *testing.B, target testdb.Target) {
		box, msg := newMailbox(b, target), sample()
		for b.Loop() {
			box.commit(b, msg)
		}
	})
}

// BenchmarkInbox times a transaction that holds only its marker.
func BenchmarkInbox(b *testing.B) {
	eachDatabase(b, func(b *testing.B, target testdb.Target) {
		l := newLedger(b, target, target.Open(b), dedupe.InboxOptions{})
		for i := 0; b.Loop(); i++ {
			check(b, l.Do(b.Context(), strconv.Itoa(i), func(context.Context, *sql.Tx) error { return nil }))
		}
	})
}

func BenchmarkGuardInSQL(b *testing.B) {
	eachDatabase(b, func(b *testing.B, target testdb.Target) {
		guard := newGuard(b, dedupe.Options{Store: newStore(b, target, target.Open(b), testdb.Name())})
		for i := 0; b.Loop(); i++ {
			check(b, guard.Do(b.Context(), strconv.Itoa(i), succeed))
		}
	})
}
