// Package deadletter inspects, replays, exports and purges the dead letters of a
// queue, over AMQP alone. Command pubsubctl is built on it.
//
// Every function takes the name of the queue that consumers read, not that of its
// dead-letter queue.
//
// AMQP cannot peek, so a call takes the dead letters and gives back those that it
// does not remove, in their order. Meanwhile nobody else sees them: run one call
// on a queue at a time. A call covers the dead letters that were there when it
// began, and so always ends.
//
// If the context ends, the connection is lost or the process is killed, the call
// fails and nothing is lost. But a quorum queue may then have changed its order,
// and a replay may have left a few dead letters whose copies have arrived. To end
// early without either, use Stop in the options.
package deadletter

import (
	"context"
	"errors"
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/message"
	"github.com/pubsub/pubsub/internal/topology"
	"github.com/pubsub/pubsub/internal/wait"
)

var (
	// ErrNoQueue means that the queue, or its dead-letter queue, does not exist.
	ErrNoQueue = errors.New("no such queue")
	// ErrStopped means that Stop ended the call early. Its result is exact.
	ErrStopped = errors.New("stopped before the end")
)

// Letter is a dead letter: the message as it was first published, and its fate.
// One that was put into the dead-letter queue by other means has no fate.
type Letter struct {
	Exchange, RoutingKey string
	amqp.Publishing
	// Cause is the handler's error, or the broker's reason for giving up.
	Cause string
	// Attempts is how often it had been retried.
	Attempts int
	// DiedAt is exact to the second.
	DiedAt time.Time
}

// Options says which dead letters a call is about. The zero value is all.
type Options struct {
	// Filter selects dead letters. Default all.
	Filter Filter
	// Limit is the most to select, from the front of the queue. Default no limit.
	Limit int
	// Progress is told the counts so far, on the caller's goroutine. Default none.
	Progress func(Result)
	// Stop, once closed, makes the call finish what is under way, put the rest
	// back in order, and return ErrStopped. Default none.
	Stop <-chan struct{}
}

// Result counts what a call has done. It is also valid beside an error.
type Result struct {
	// Total is how many dead letters there were at the start.
	Total int
	// Seen is how many of them were read. It stays below Total if Limit made the
	// rest needless.
	Seen int
	// Missed is how many of them went to someone else, or expired, first.
	Missed int
	// Selected is how many passed Filter and Limit.
	Selected int
	// Removed is how many were replayed or purged.
	Removed int
	// Failed is how many stay because their copy was not confirmed.
	Failed int
}

// List calls visit for each selected dead letter, and leaves them all where they
// are. An error from visit ends the calls, and is returned.
func List(ctx context.Context, conn *pubsub.Connection, queue string, opts Options, visit func(Letter) error) (Result, error) {
	return walk(ctx, conn, queue, opts, lister(visit))
}

type lister func(Letter) error

func (l lister) handle(_ context.Context, _ *scan, t taken) error { return l(t.Letter) }
func (lister) appetite() int                                      { return 0 }
func (lister) finish(*scan) error                                 { return nil }

// Purge deletes the selected dead letters for good.
func Purge(ctx context.Context, conn *pubsub.Connection, queue string, opts Options) (Result, error) {
	if err := opts.check(conn, queue); err != nil {
		return Result{}, wrap(queue, err)
	}
	if !opts.Filter.IsZero() || opts.Limit > 0 {
		return walk(ctx, conn, queue, opts, purger{})
	}
	if wait.Closed(opts.Stop) {
		return Result{}, wrap(queue, ErrStopped)
	}
	name := topology.DeadLetterName(queue)
	n, err := purgeAll(ctx, conn, name)
	return Result{Total: n, Selected: n, Removed: n}, wrap(queue, explain(name, err))
}

// purgeAll does not use ask, which would take the purge of a very long queue for a stall.
func purgeAll(ctx context.Context, conn *pubsub.Connection, name string) (int, error) {
	link, err := mainLink(ctx, conn)
	if err != nil {
		return 0, err
	}
	ch, err := link.Channel(ctx, func(*amqp.Channel) error { return nil })
	if err != nil {
		return 0, err
	}
	return wait.Acquire(ctx, func() (int, error) {
		defer link.CloseChannel(ch)
		return ch.QueuePurge(name, false)
	}, func(int) {})
}

type purger struct{}

func (purger) handle(_ context.Context, s *scan, t taken) error {
	s.remove(t.place)
	return nil
}
func (purger) appetite() int      { return maxWindow }
func (purger) finish(*scan) error { return nil }

func (o Options) check(conn *pubsub.Connection, queue string) error {
	if o.Filter.IDs != nil && len(o.Filter.IDs) == 0 {
		return errors.New("Filter.IDs is empty: leave it nil to select every id")
	}
	if o.Limit < 0 || o.Filter.OlderThan < 0 || o.Filter.NewerThan < 0 {
		return errors.New("options Limit, OlderThan and NewerThan cannot be negative")
	}
	return check(conn, queue)
}

var errNoConnection = errors.New("the Connection is nil")

func check(conn *pubsub.Connection, queue string) error {
	switch {
	case conn == nil:
		return errNoConnection
	case queue == "":
		return errors.New("the queue's name is empty")
	}
	return message.CheckLength("the name of the dead-letter queue", topology.DeadLetterName(queue))
}

func wrap(queue string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("deadletter: queue %q: %w", queue, err)
}
