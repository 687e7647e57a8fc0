package load

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/mo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/wait"
	"github.com/pubsub/pubsub/test/chaos/ledger"
)

// style is a way of publishing.
type style struct {
	name    string
	percent int // of all messages
	size    int // messages to a round
	send    func(context.Context, *pubsub.Producer, []pubsub.Message) []error
	delayed bool
	toQueue bool // by the default exchange
}

var styles = []style{
	{name: "single", percent: 2, size: 1, send: sendSingly},
	{name: "async", percent: 45, size: 100, send: sendAsync},
	{name: "batch", percent: 45, size: 100, send: sendBatch},
	{name: "exchangeDelay", percent: 4, size: 10, send: sendBatch, delayed: true},
	{name: "queueDelay", percent: 4, size: 10, send: sendAsync, delayed: true, toQueue: true},
}

// Each style has this many workers. The first has deadlines so short that faults make it miss them.
const workers = 4

// Producers publish until Stop.
type Producers struct {
	config    Config
	conn      *pubsub.Connection
	ledger    *ledger.Writer
	log       *slog.Logger
	stop      context.CancelFunc
	running   sync.WaitGroup
	confirmed atomic.Int64
}

// Produce starts publishing up to rate messages a second.
func Produce(config Config, rate int, confirm bool, log *slog.Logger) (*Producers, error) {
	w, err := ledger.NewWriter(config.Dir, "producers")
	if err != nil {
		return nil, err
	}
	conn, err := config.connect("producers", log)
	if err != nil {
		return nil, errors.Join(err, w.Close())
	}
	ctx, stop := context.WithCancel(context.Background())
	p := &Producers{config: config, conn: conn, ledger: w, log: log, stop: stop}
	for i, s := range styles {
		producer, err := pubsub.NewProducer(conn, s.name, pubsub.ProducerOptions{
			Exchange: exchange, AllowUnroutable: s.delayed && !s.toQueue, Confirm: mo.Some(confirm),
		})
		if err != nil {
			return nil, errors.Join(err, p.Stop())
		}
		period := time.Second * time.Duration(s.size*workers*100) / time.Duration(rate*s.percent)
		for n := range workers {
			random := rand.New(rand.NewPCG(config.Seed, uint64(i*workers+n)))
			p.running.Go(func() { p.work(ctx, producer, s, n, period, random) })
		}
	}
	return p, nil
}

// Confirmed returns how many publishes have returned nil.
func (p *Producers) Confirmed() int { return int(p.confirmed.Load()) }

// Addr returns the address of the node that the producers use.
func (p *Producers) Addr() string { return p.conn.Stats().Addr }

// Stop waits for the publishes under way, and disconnects.
func (p *Producers) Stop() error {
	p.stop()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	if wait.Call(ctx, func() error { p.running.Wait(); return nil }) != nil {
		return errors.New("a publish has not returned, long after its deadline")
	}
	return errors.Join(timed(p.ledger, "Shutdown", 30*time.Second, p.conn.Shutdown), p.ledger.Close())
}

func (p *Producers) work(ctx context.Context, producer *pubsub.Producer, s style, worker int, period time.Duration, random *rand.Rand) {
	next := time.Now()
	for sent := 0; wait.Sleep(ctx, time.Until(next)) == nil && ctx.Err() == nil; sent += s.size {
		// Uneven gaps keep the workers out of step.
		next = time.Now().Add(time.Duration(random.Int64N(2 * int64(period))))
		msgs, records := make([]pubsub.Message, s.size), make([]ledger.Record, s.size)
		for i := range msgs {
			msgs[i], records[i] = p.compose(s, fmt.Sprintf("%s%d-%d", s.name, worker, sent+i), random)
		}
		limit := 20 * time.Second
		if worker == 0 {
			limit = time.Duration(random.Int64N(int64(200 * time.Millisecond)))
		}
		var results []error
		_ = timed(p.ledger, s.name, limit, func(ctx context.Context) error {
			results = s.send(ctx, producer, msgs)
			return nil
		})
		for i, err := range results {
			switch records[i].Kind = classify(err); records[i].Kind {
			case ledger.Confirmed:
				p.confirmed.Add(1)
			case ledger.Refused, ledger.Unroutable, ledger.Unexplained:
				p.log.Warn("publish failed", "id", records[i].ID, "error", err)
			}
		}
		p.ledger.Add(records...)
	}
}

func (p *Producers) compose(s style, serial string, random *rand.Rand) (pubsub.Message, ledger.Record) {
	lane := p.config.Lanes[random.IntN(len(p.config.Lanes))]
	id, copies := lane.Name+"/"+serial, 1+random.IntN(10)
	if random.IntN(2000) == 0 {
		copies = 10_000 // several frames
	}
	msg := pubsub.Message{RoutingKey: lane.key(), Publishing: amqp.Publishing{MessageId: id, Body: []byte(strings.Repeat(id, copies))}}
	if s.delayed {
		msg.Delay = []time.Duration{shortDelay, longDelay}[random.IntN(2)]
	}
	record := ledger.Record{ID: id, At: time.Now(), Wait: msg.Delay, Sum: ledger.Checksum(msg.Body)}
	if s.toQueue {
		msg.Exchange, msg.RoutingKey = mo.Some(""), lane.Name
	} else {
		record.Wait += lane.Defer
	}
	return msg, record
}

func classify(err error) ledger.Kind {
	switch {
	case err == nil:
		return ledger.Confirmed
	case errors.Is(err, pubsub.ErrNotSent):
		return ledger.NotSent
	case errors.Is(err, pubsub.ErrUnconfirmed):
		return ledger.Unconfirmed
	case errors.Is(err, pubsub.ErrUnroutable):
		return ledger.Unroutable
	case errors.Is(err, pubsub.ErrRefused):
		return ledger.Refused
	}
	return ledger.Unexplained
}

func sendSingly(ctx context.Context, p *pubsub.Producer, msgs []pubsub.Message) (results []error) {
	for _, msg := range msgs {
		results = append(results, p.Publish(ctx, msg.RoutingKey, msg.Publishing))
	}
	return results
}

func sendAsync(ctx context.Context, p *pubsub.Producer, msgs []pubsub.Message) (results []error) {
	var pending []*pubsub.Confirmation
	for _, msg := range msgs {
		pending = append(pending, p.PublishAsync(ctx, msg))
	}
	for _, c := range pending {
		// The deadline of PublishAsync alone must bring the result.
		results = append(results, c.Wait(context.WithoutCancel(ctx)))
	}
	return results
}

func sendBatch(ctx context.Context, p *pubsub.Producer, msgs []pubsub.Message) (results []error) {
	err := p.PublishBatch(ctx, msgs)
	if batch, ok := errors.AsType[*pubsub.BatchError](err); ok {
		return batch.Errors
	}
	for range msgs {
		results = append(results, err)
	}
	return results
}
