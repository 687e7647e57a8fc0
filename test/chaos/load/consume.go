package load

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"log/slog"
	"sync"
	"time"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/wait"
	"github.com/pubsub/pubsub/test/chaos/ledger"
)

var (
	retryDelays = []pubsub.RetryStep{{Times: 1, Delay: shortDelay}, {Times: 1, Delay: longDelay}}
	errPlanned  = errors.New("planned failure")
)

// Consumers consume from every lane until Stop.
type Consumers struct {
	conn     *pubsub.Connection
	ledger   *ledger.Writer
	seed     uint64
	all      []*pubsub.Consumer
	stop     context.CancelFunc
	running  sync.WaitGroup
	requeued sync.Map // of ids
}

// Consume starts one of several competing sets of consumers. Each lane's bindings belong to one set, which keeps
// swapping them. Even sets use Handle, and odd ones range over Consume.
func Consume(config Config, set, sets int, log *slog.Logger) (*Consumers, error) {
	name := fmt.Sprint("consumers", set)
	w, err := ledger.NewWriter(config.Dir, name)
	if err != nil {
		return nil, err
	}
	conn, err := config.connect(name, log)
	if err != nil {
		return nil, errors.Join(err, w.Close())
	}
	ctx, stop := context.WithCancel(context.Background())
	c := &Consumers{conn: conn, ledger: w, seed: config.Seed, stop: stop}
	for i, lane := range config.Lanes {
		opts, owner := lane.options(), i%sets == set
		if !owner {
			opts.Bindings = nil
		}
		consumer, err := pubsub.NewConsumer(conn, lane.Name, opts)
		if err != nil {
			return nil, errors.Join(err, c.Stop())
		}
		c.all = append(c.all, consumer)
		if owner {
			c.running.Go(func() { c.rebind(ctx, consumer, lane) })
		}
		if set%2 == 1 {
			c.running.Go(func() { c.loop(consumer) })
			continue
		}
		c.running.Go(func() {
			if err := consumer.Handle(ctx, c.handle, pubsub.HandleOptions{Concurrency: 4}); err != nil {
				log.Error("Handle failed", "error", err)
			}
		})
	}
	return c, nil
}

func (l Lane) options() pubsub.ConsumerOptions {
	return pubsub.ConsumerOptions{
		Queue: pubsub.Queue{Name: l.Name, Type: l.Type}, Exchanges: []pubsub.Exchange{exchange}, Bindings: l.binding(0),
		RetryStrategy: pubsub.NewSteppedRetryStrategy(retryDelays...), RetryConsistency: l.Consistency, Defer: l.Defer,
	}
}

// Declare puts the lanes in place, so that publishing can start before consuming.
func Declare(ctx context.Context, config Config) error {
	conn, err := pubsub.NewConnection("declare", pubsub.ConnectionOptions{URI: config.URIs[0]})
	if err != nil {
		return err
	}
	var topology pubsub.Topology
	for _, lane := range config.Lanes {
		topology.Consumers = append(topology.Consumers, lane.options())
	}
	return errors.Join(conn.Declare(ctx, topology), conn.Close())
}

// Delivered returns the number of deliveries so far, for each lane.
func (c *Consumers) Delivered() (counts []uint64) {
	for _, consumer := range c.all {
		counts = append(counts, consumer.Stats().Delivered)
	}
	return counts
}

// Stop finishes the work in hand, and disconnects.
func (c *Consumers) Stop() error {
	c.stop()
	err := timed(c.ledger, "Shutdown", 30*time.Second, c.conn.Shutdown)
	c.running.Wait()
	return errors.Join(err, c.ledger.Close())
}

// rebind swaps between two bindings that both match, so any gap in the change shows as a message that went nowhere.
func (c *Consumers) rebind(ctx context.Context, consumer *pubsub.Consumer, lane Lane) {
	for turn := 1; wait.Sleep(ctx, 500*time.Millisecond) == nil; turn++ {
		// A fault may make it fail, and then nothing has changed.
		_ = timed(c.ledger, "SetBindings", 300*time.Millisecond, func(ctx context.Context) error {
			return consumer.SetBindings(ctx, lane.binding(turn))
		})
	}
}

// decide chooses by the message's id, and writes the choice down before it is carried out.
func (c *Consumers) decide(d pubsub.Delivery) (kind ledger.Kind, permanent bool) {
	r := ledger.Record{Kind: ledger.Handled, ID: d.MessageId, At: time.Now(), Attempt: d.Attempts(), Sum: ledger.Checksum(d.Body)}
	failures := 0
	switch lot := crc32.Update(uint32(c.seed), crc32.IEEETable, []byte(d.MessageId)) % 100; {
	case lot == 0:
		r.Kind, permanent = ledger.GivenUp, true
	case lot == 1:
		if _, again := c.requeued.LoadOrStore(d.MessageId, true); !again {
			r.Kind = ledger.Requeued
		}
	case lot == 2:
		failures = len(retryDelays) + 1
	case lot < 5:
		failures = 2
	case lot < 10:
		failures = 1
	}
	if r.Attempt < min(failures, len(retryDelays)) {
		r.Kind, r.Wait = ledger.Retried, retryDelays[r.Attempt].Delay
	} else if r.Attempt < failures {
		r.Kind = ledger.GivenUp
	}
	c.ledger.Add(r)
	return r.Kind, permanent
}

// Settling fails only for a stale delivery, which comes again. The checker sees if it does not.

func (c *Consumers) handle(_ context.Context, d pubsub.Delivery) error {
	switch kind, permanent := c.decide(d); {
	case kind == ledger.Handled:
		return nil
	case kind == ledger.Requeued:
		return d.Reject(true)
	case permanent:
		return pubsub.Permanent(errPlanned)
	}
	return errPlanned
}

func (c *Consumers) loop(consumer *pubsub.Consumer) {
	for d := range consumer.Consume() {
		switch kind, permanent := c.decide(d); {
		case kind == ledger.Handled:
			_ = d.Ack(false)
		case permanent:
			_ = d.DeadLetter(errPlanned)
		default:
			_ = d.Nack(false, kind == ledger.Requeued)
		}
	}
}
