package deadletter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/bridge"
	"github.com/pubsub/pubsub/internal/envelope"
	"github.com/pubsub/pubsub/internal/message"
	"github.com/pubsub/pubsub/internal/topology"
	"github.com/pubsub/pubsub/internal/wait"
)

// A batch has up to maxWindow messages, and aims at windowBytes. It starts small
// and grows, as the sizes are not known beforehand.
const (
	firstWindow = 32
	growth      = 8
	maxWindow   = 2048
	windowBytes = 16 << 20
)

// action is what a scan does with the dead letters that it selects.
type action interface {
	// handle deals with one. To delete it, it calls scan.remove, now or later.
	handle(context.Context, *scan, taken) error
	// appetite is how many it can remove in about a second, or 0 if it removes none.
	appetite() int
	// finish completes what handle has begun, at the latest with the context.
	finish(*scan) error
}

// taken is a dead letter in hand.
type taken struct {
	Letter
	place place
}

// scan is one pass over a dead-letter queue.
//
// A quorum queue puts what is given back behind all that was given back earlier.
// So if a scan gives back anything, it must first take everything.
type scan struct {
	queue   string
	opts    Options
	action  action
	matches func(*Letter) bool
	hold    *hold
	result  Result
	skipped int   // taken and not selected
	ended   error // why nothing more is selected
}

func walk(ctx context.Context, conn *pubsub.Connection, queue string, opts Options, act action) (Result, error) {
	if err := opts.check(conn, queue); err != nil {
		return Result{}, wrap(queue, err)
	}
	name := topology.DeadLetterName(queue)
	state, err := inspect(ctx, conn, name)
	if err != nil || state.Messages == 0 {
		return Result{}, wrap(queue, err)
	}
	sockets, _ := bridge.Inside(conn)
	s := &scan{
		queue: queue, opts: opts, action: act, matches: opts.Filter.matcher(time.Now()),
		hold: &hold{sockets: sockets, queue: name}, result: Result{Total: state.Messages},
	}
	err = s.run(ctx)
	return s.result, wrap(queue, err)
}

func (s *scan) run(ctx context.Context) (err error) {
	defer func() { err = cmp.Or(err, s.hold.release(ctx)) }() // also if the caller's function panics
	err = s.read(ctx)
	failure := s.action.finish(s)
	s.flush()
	if err == nil && s.result.Removed > 0 && (s.givesBack() || s.left() == 0) {
		err = s.hold.awaitAcks(ctx)
	}
	if errors.Is(s.ended, ErrStopped) {
		return cmp.Or(err, failure, s.ended)
	}
	if ctx.Err() != nil && errors.Is(failure, ctx.Err()) {
		return failure // it also says what held the copies up
	}
	return cmp.Or(err, s.ended, failure)
}

func (s *scan) left() int       { return s.result.Total - s.result.Seen - s.result.Missed }
func (s *scan) givesBack() bool { return s.result.Seen > s.result.Removed }
func (s *scan) selecting() bool {
	return s.ended == nil && (s.opts.Limit == 0 || s.result.Selected < s.opts.Limit)
}

func (s *scan) read(ctx context.Context) error {
	for window := firstWindow; s.left() > 0; {
		s.heedStop()
		if !s.selecting() {
			_ = s.action.finish(s) // to learn whether anything stays; run asks again
			if s.flush(); !s.givesBack() {
				return nil
			}
		}
		want := min(window, s.left())
		if appetite := s.action.appetite(); appetite > 0 && s.selecting() && s.skipped == 0 {
			// Nothing stays so far, so there may be no need to read it all.
			want = min(want, appetite, cmp.Or(max(s.opts.Limit-s.result.Selected, 0), want))
		}
		b, err := s.hold.take(ctx, want)
		if err == nil {
			err = s.visit(ctx, b)
		}
		if b.close(); err != nil {
			return err
		}
		if len(b.deliveries) < want {
			s.result.Missed = s.left()
		}
		s.flush()
		window = max(min(window*growth, maxWindow, windowBytes/(b.largest+1)), 1)
	}
	return nil
}

func (s *scan) heedStop() {
	if s.ended == nil && wait.Closed(s.opts.Stop) {
		s.ended = ErrStopped
	}
}

func (s *scan) visit(ctx context.Context, b *batch) error {
	for i := range b.deliveries {
		if err := ctx.Err(); err != nil {
			return err
		}
		s.result.Seen++
		if !s.selecting() {
			s.skipped++
			continue
		}
		d, err := b.load(i)
		if err != nil {
			return err
		}
		t := taken{open(&d, s.queue), place{b.lane, d.DeliveryTag}}
		if !s.matches(&t.Letter) {
			s.skipped++
			continue
		}
		if err := s.action.handle(ctx, s, t); err != nil {
			s.ended = cmp.Or(s.ended, err)
			continue
		}
		s.result.Selected++
	}
	return nil
}

func open(d *amqp.Delivery, queue string) Letter {
	fate := envelope.Open(d, queue)
	if len(d.Headers) == 0 {
		d.Headers = nil
	}
	return Letter{
		Exchange: d.Exchange, RoutingKey: d.RoutingKey, Publishing: message.FromDelivery(d),
		Cause: fate.Cause, Attempts: fate.Attempts, DiedAt: fate.At,
	}
}

// remove deletes a dead letter, at the next flush. Calls are in queue order.
func (s *scan) remove(p place) { s.hold.due = append(s.hold.due, p) }

// flush acknowledges what was removed, and reports progress.
func (s *scan) flush() {
	removed, err := s.hold.acknowledge()
	s.result.Removed += removed
	if err != nil && s.ended == nil {
		s.ended = fmt.Errorf("some dead letters could not be removed: %w", err)
	}
	if s.opts.Progress != nil {
		s.opts.Progress(s.result)
	}
}
