package pubsubtest

import (
	"context"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"
	"github.com/samber/mo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/intake"
)

// DeliveryOptions is the state of a Delivery from NewDelivery.
type DeliveryOptions struct {
	// Queue is what Delivery.Queue returns. Default "test".
	Queue string
	// Attempts is what Delivery.Attempts returns. Default 0.
	Attempts int
	// Context is what Delivery.Context returns. Once it has ended, the delivery is
	// stale. Default context.Background().
	Context context.Context
}

// Settlement is how a delivery was settled.
type Settlement struct {
	// Outcome is what was asked for, or empty if nothing was yet. No strategy is
	// consulted, so a rejection is always OutcomeRetry.
	Outcome pubsub.Outcome
	// Delay is set by RejectWithRetry, RetryAfter and Postpone.
	Delay mo.Option[time.Duration]
	// Cause is the error given to DeadLetter or Settle.
	Cause error
}

// DeliveryRecorder records how one Delivery is settled. It is safe for concurrent use.
type DeliveryRecorder struct {
	opts DeliveryOptions

	mu         sync.Mutex // guards settlement
	settlement Settlement
}

// NewDelivery returns a Delivery of msg that needs no broker, for unit tests. Like
// a real one, it settles once.
func NewDelivery(msg amqp.Delivery, opts DeliveryOptions) (pubsub.Delivery, *DeliveryRecorder) {
	opts.Queue = lo.CoalesceOrEmpty(opts.Queue, "test")
	opts.Context = lo.CoalesceOrEmpty(opts.Context, context.Background())
	recorder := &DeliveryRecorder{opts: opts}
	msg.Acknowledger = settler{recorder}
	return pubsub.Delivery{Delivery: msg}, recorder
}

// Handle runs h on a new Delivery of msg, applies its result as Consumer.Handle
// would, and returns the settlement. It does not recover a panic.
func Handle(h pubsub.Handler, msg amqp.Delivery, opts DeliveryOptions) Settlement {
	d, recorder := NewDelivery(msg, opts)
	_ = d.Settle(h(d.Context(), d)) // h may have settled it
	return recorder.Settlement()
}

// Settlement returns how the delivery has been settled.
func (r *DeliveryRecorder) Settlement() Settlement {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.settlement
}

// settler keeps the library's interface out of DeliveryRecorder's method set.
type settler struct{ *DeliveryRecorder }

var _ intake.Settler = settler{}

var asked = map[intake.Kind]pubsub.Outcome{
	intake.Ack: pubsub.OutcomeAck, intake.Requeue: pubsub.OutcomeRequeue, intake.Retry: pubsub.OutcomeRetry,
	intake.Postpone: pubsub.OutcomePostpone, intake.DeadLetter: pubsub.OutcomeDeadLetter,
}

func (s settler) Settle(v intake.Verdict) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.settlement.Outcome != "":
		return pubsub.ErrAlreadySettled
	case s.opts.Context.Err() != nil:
		return pubsub.ErrStaleDelivery
	}
	s.settlement = Settlement{Outcome: asked[v.Kind], Delay: v.Delay, Cause: v.Cause}
	return nil
}

func (s settler) Ack(uint64, bool) error               { return s.Settle(intake.Verdict{Kind: intake.Ack}) }
func (s settler) Nack(_ uint64, _, requeue bool) error { return s.Settle(intake.Rejection(requeue)) }
func (s settler) Reject(_ uint64, requeue bool) error  { return s.Settle(intake.Rejection(requeue)) }
func (s settler) Attempts() int                        { return s.opts.Attempts }
func (s settler) Context() context.Context             { return s.opts.Context }
func (s settler) Queue() string                        { return s.opts.Queue }
