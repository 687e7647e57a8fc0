package pipeline

import (
	"context"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/list"
	"github.com/pubsub/pubsub/internal/wait"
)

// Item is one message on its way. The submitter sets the exported fields, and
// leaves them alone until the result is known.
type Item struct {
	Exchange, Key string
	Msg           amqp.Publishing // already checked
	FrameSize     int             // of Msg's properties, or an upper bound
	UniqueID      bool            // no other message has Msg's MessageId
	Route         Route           // may be nil
	Ctx           context.Context // ends the attempt
	Deadline      time.Time       // so does this, unless it is zero
	Receiver      Receiver

	// The pipeline's mu guards the rest.
	node       list.Node[Item]
	stage      stage
	size       int
	admitted   chan struct{}              // closed on leaving the waiting stage
	confirm    *amqp.DeferredConfirmation // of the current write
	returned   *amqp.Error                // the broker gave the current write back
	orphanedAt time.Time
	bodyLen    int
	print      uint64 // see fingerprint; 0 until needed
	finished   bool   // has its result, though the broker may still owe an answer
	written    bool   // has been handed to a socket at least once
	uncertain  bool   // an earlier write may have been stored
	routed     bool   // Route.Ensure has just succeeded
	repaired   bool   // has had its one second chance
	overtaken  bool   // a later message was answered first
	suspect    bool   // was in flight when the broker closed the channel
}

// Receiver gets an Item's one result. Finished must not block.
type Receiver interface {
	Finished(err error)
}

// Route is topology that has to be in place before an Item is written.
type Route interface {
	// Ready reports, without blocking, that Ensure is not needed.
	Ready() bool
	// Ensure puts the topology in place.
	Ensure(context.Context) error
	// Broken says that a message did not get through.
	Broken()
}

type stage uint8

const (
	outside stage = iota
	waiting       // for room in the window
	queued        // in the window, to be written
	flying        // in the window, written on the current channel
)

// expired returns why the item's time is up, or nil.
func (it *Item) expired(now time.Time) error {
	if err := it.Ctx.Err(); err != nil {
		return err
	}
	if !it.Deadline.IsZero() && now.After(it.Deadline) {
		return context.DeadlineExceeded
	}
	return nil
}

// context ends with the item's time, or with other.
func (it *Item) context(other context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := wait.Either(it.Ctx, other)
	if it.Deadline.IsZero() {
		return ctx, cancel
	}
	ctx, stop := context.WithDeadline(ctx, it.Deadline)
	return ctx, func() { stop(); cancel() }
}

// results are handed over after the pipeline's locks are released.
type results []result

type result struct {
	receiver Receiver
	err      error
}

func (rs *results) deliver() {
	for _, r := range *rs {
		r.receiver.Finished(r.err)
	}
	clear(*rs)
	*rs = (*rs)[:0]
}
