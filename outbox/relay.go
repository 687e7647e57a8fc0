package outbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/report"
	"github.com/pubsub/pubsub/internal/wait"
)

const (
	maxBatchSize = 10_000
	// stopGrace is how long a stopping relay waits for confirms, and then for the database.
	stopGrace = time.Second
	// retryPolls is the number of polls for new rows to each poll for failed ones.
	retryPolls = 5
)

// RelayOptions configures a Relay.
type RelayOptions struct {
	// BatchSize is the most messages in one batch, up to 10,000. Default 1,000.
	BatchSize int
	// BatchBytes ends a batch early. A larger message goes alone. Default 16 MiB.
	BatchBytes int
	// PollInterval is the time between looks at an empty outbox; see also Wake. Failed messages
	// are looked for a fifth as often. Default 200 ms.
	PollInterval time.Duration
	// Timeout bounds the wait for a batch's confirms. A whole batch, with its reading and
	// deleting, gets three times this. Default 10 s.
	Timeout time.Duration
	// MinBackOff is the wait after a message's first failure. It doubles with each further one.
	// Default 1 s.
	MinBackOff time.Duration
	// MaxBackOff is the longest such wait. Default 5 min, or MinBackOff if that is longer.
	MaxBackOff time.Duration
	// KeepOrder makes relays take turns, so that several keep the order that one would. Set it
	// on all of them. Default false: they publish different batches at the same time.
	KeepOrder bool
	// Logger hears of failures. Default slog.Default().
	Logger *slog.Logger
}

func (o RelayOptions) withDefaults() (RelayOptions, error) {
	o.BatchSize = cmp.Or(o.BatchSize, 1000)
	o.BatchBytes = cmp.Or(o.BatchBytes, 16<<20)
	o.PollInterval = cmp.Or(o.PollInterval, 200*time.Millisecond)
	o.Timeout = cmp.Or(o.Timeout, 10*time.Second)
	o.MinBackOff = cmp.Or(o.MinBackOff, time.Second)
	o.MaxBackOff = cmp.Or(o.MaxBackOff, max(5*time.Minute, o.MinBackOff))
	o.Logger = cmp.Or(o.Logger, slog.Default())
	const day = 24 * time.Hour
	switch {
	case o.BatchSize < 0 || o.BatchSize > maxBatchSize:
		return o, fmt.Errorf("BatchSize is %d: it must be from 1 to %d", o.BatchSize, maxBatchSize)
	case o.BatchBytes < 0:
		return o, fmt.Errorf("BatchBytes is %d: it must be positive", o.BatchBytes)
	case o.PollInterval < time.Millisecond || o.PollInterval > day:
		return o, fmt.Errorf("PollInterval is %v: it must be from 1ms to 24h", o.PollInterval)
	case o.Timeout < time.Millisecond || o.Timeout > day:
		return o, fmt.Errorf("the Timeout is %v: it must be from 1ms to 24h", o.Timeout)
	case o.MinBackOff < time.Millisecond:
		return o, fmt.Errorf("MinBackOff is %v: it must be at least 1ms", o.MinBackOff)
	case o.MaxBackOff < o.MinBackOff:
		return o, fmt.Errorf("MaxBackOff is %v: it must be at least MinBackOff, %v", o.MaxBackOff, o.MinBackOff)
	}
	return o, nil
}

// RelayStats is a snapshot of a Relay.
type RelayStats struct {
	Published uint64 // messages confirmed and deleted
	Failed    uint64 // failed attempts, counted against their messages
	LastError error  // what holds up new messages, or nil while the database and the broker work
}

// Relay moves messages from an Outbox to the broker. It is safe for concurrent use, and any
// number of relays, in any number of processes, can serve one outbox.
type Relay struct {
	box       *Outbox
	publisher pubsub.Publisher
	opts      RelayOptions

	// Failed messages have a lane of their own, so that no number of them, however slowly they
	// fail, delays a new one.
	fresh, retries *lane

	published, failed atomic.Uint64
	failures          *report.Condition
}

// A lane is one part of the table, and the loop that empties it.
type lane struct {
	query  string // locks the next rows
	poll   time.Duration
	wake   wait.Signal
	health *report.Condition
	// limit is the number of rows to lock. It follows what BatchBytes lets through, so that a
	// run of large messages is not locked and measured many times over.
	limit atomic.Int64
}

// NewRelay returns a relay that publishes through publisher, usually a *pubsub.Producer. That must
// have confirms on, as it does by default: a row is deleted when its publish succeeds.
//
// Run and Flush publish with their own context. Give them one without a span, so that each message
// continues the trace that Options.Inject stored.
func (o *Outbox) NewRelay(publisher pubsub.Publisher, opts RelayOptions) (*Relay, error) {
	opts, err := opts.withDefaults()
	if err == nil && publisher == nil {
		err = errors.New("the publisher is nil")
	}
	if p, ok := publisher.(interface{ Confirms() bool }); ok && (publisher == (*pubsub.Producer)(nil) || !p.Confirms()) {
		err = errors.New("the producer is nil or has Confirm off, and a row may only be deleted once its message is confirmed")
	}
	if err != nil {
		return nil, o.wrap("relay", err)
	}
	log := opts.Logger.With("table", o.table.Name)
	newLane := func(name, query string, poll time.Duration) *lane {
		l := &lane{query: query, poll: poll, wake: wait.NewSignal()}
		l.health = report.New(log, "outbox: cannot relay "+name, "outbox: relaying "+name+" again")
		l.limit.Store(int64(opts.BatchSize))
		return l
	}
	return &Relay{
		box:       o,
		publisher: publisher,
		opts:      opts,
		fresh:     newLane("new messages", o.lockQuery(inLine, !opts.KeepOrder), opts.PollInterval),
		retries:   newLane("failed messages", o.lockQuery(dueAgain, true), retryPolls*opts.PollInterval),
		failures:  report.New(log, "outbox: a message cannot be published, and will be tried again", ""),
	}, nil
}

// Run relays until ctx ends, and then returns nil. It outlasts any failure of the database or the
// broker. Its one error matches pubsub.ErrClosed, when it finds that the producer has closed.
//
// Once ctx has ended, the batch in hand gets up to 2 s to finish, so that stopping a healthy relay
// causes no duplicates. Run uses up to two of the database's connections.
func (r *Relay) Run(ctx context.Context) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var retriesErr error
	var wg sync.WaitGroup
	wg.Go(func() {
		defer stop()
		retriesErr = r.serve(ctx, r.retries)
	})
	err := r.serve(ctx, r.fresh)
	stop()
	wg.Wait()
	return r.box.wrap("relay", cmp.Or(err, retriesErr))
}

func (r *Relay) serve(ctx context.Context, l *lane) error {
	pause := wait.Growing(50*time.Millisecond, 2*time.Second)
	for ctx.Err() == nil {
		more, err := r.relayBatch(ctx, l, stopGrace)
		if ctx.Err() != nil {
			break
		}
		if errors.Is(err, pubsub.ErrClosed) {
			return err
		}
		if l.health.Set(err); err != nil {
			_ = wait.Sleep(ctx, pause.NextBackOff())
			continue
		}
		if pause.Reset(); !more {
			select {
			case <-time.After(l.poll):
			case <-l.wake:
			case <-ctx.Done():
			}
		}
	}
	return nil //nolint:nilerr // the end of ctx is how a relay is stopped
}

// Flush relays what is due and returns, for a test or a scheduled job. It stops at the first
// failure of the database or the broker. A message's own failure is recorded in its row and is
// not an error here, and rows that another relay holds are left to that relay, or with KeepOrder
// waited for.
func (r *Relay) Flush(ctx context.Context) error {
	for _, l := range []*lane{r.retries, r.fresh} {
		for more := true; more; {
			var err error
			if more, err = r.relayBatch(ctx, l, 0); err != nil {
				return r.box.wrap("flush", errors.Join(err, ctx.Err()))
			}
		}
	}
	return nil
}

// Wake makes a running relay look for new messages now. Call it after a commit to save the wait
// for the next poll. It never blocks.
func (r *Relay) Wake() { r.fresh.wake.Notify() }

// Stats returns the relay's counters and state.
func (r *Relay) Stats() RelayStats {
	return RelayStats{Published: r.published.Load(), Failed: r.failed.Load(), LastError: r.fresh.health.Err()}
}
