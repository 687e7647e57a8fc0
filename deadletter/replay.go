package deadletter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/wait"
)

// ReplayOptions configures Replay. The zero value replays all, at full speed.
type ReplayOptions struct {
	Options
	// Rate is the most messages a second. Default no limit.
	Rate float64
	// DryRun counts what would be replayed, and changes nothing. Default false.
	DryRun bool
}

// Replay sends the selected dead letters back to their queue, and to no other, in
// order. Consumers see each with its original exchange, routing key, properties
// and headers, and with no attempts.
//
// A dead letter is removed only after the broker has confirmed its copy. If a copy
// is refused, its dead letter stays, the others go on, and Replay returns an error
// at the end. During a broker alarm it waits.
func Replay(ctx context.Context, conn *pubsub.Connection, queue string, opts ReplayOptions) (Result, error) {
	if err := opts.check(conn, queue); err != nil {
		return Result{}, wrap(queue, err)
	}
	if opts.Rate < 0 || math.IsNaN(opts.Rate) {
		return Result{}, wrap(queue, errors.New("option Rate must be a positive number, or 0"))
	}
	if _, err := inspect(ctx, conn, queue); err != nil {
		return Result{}, wrap(queue, err)
	}
	if opts.DryRun {
		return List(ctx, conn, queue, opts.Options, func(Letter) error { return nil })
	}
	out, err := newSender[place](ctx, conn)
	if err != nil {
		return Result{}, wrap(queue, err)
	}
	defer out.close(ctx)
	return walk(ctx, conn, queue, opts.Options, &replayer{out: out, rate: opts.Rate})
}

// ackEvery is how often a replay removes dead letters in the middle of a batch.
const ackEvery = 100 * time.Millisecond

type replayer struct {
	out     *sender[place]
	rate    float64
	next    time.Time // when the rate allows the next message
	flushed time.Time
	failure error // the first
	fatal   error // one that every further copy would meet
}

func (r *replayer) appetite() int {
	if r.rate == 0 {
		return maxWindow
	}
	return int(min(math.Ceil(r.rate), maxWindow))
}

func (r *replayer) handle(ctx context.Context, s *scan, t taken) error {
	if err := cmp.Or(r.pace(ctx, s), r.fatal); err != nil {
		return err
	}
	r.out.revive(ctx, t.place, s.queue, &t.Letter)
	r.settle(s)
	return nil
}

// pace waits for the next message's turn. After a hold-up it does not catch up by
// more than timers are late.
func (r *replayer) pace(ctx context.Context, s *scan) error {
	if r.rate == 0 {
		return nil
	}
	if r.next.IsZero() {
		r.next = time.Now()
	} else if earliest := time.Now().Add(-ackEvery); r.next.Before(earliest) {
		r.next = earliest
	}
	for time.Now().Before(r.next) {
		if wait.Closed(s.opts.Stop) {
			return ErrStopped
		}
		if err := wait.Sleep(ctx, min(time.Until(r.next), ackEvery)); err != nil {
			return err
		}
		r.settle(s)
	}
	r.next = r.next.Add(time.Duration(min(float64(time.Second)/r.rate, float64(pubsub.MaxDelay))))
	return nil
}

// settle removes the dead letters whose copies are confirmed by now.
func (r *replayer) settle(s *scan) {
	r.collect(s, 2*maxWindow)
	if now := time.Now(); now.Sub(r.flushed) >= ackEvery {
		r.flushed = now
		s.flush()
	}
}

func (r *replayer) collect(s *scan, keep int) {
	r.out.collect(keep, func(p place, err error) {
		if err == nil {
			s.remove(p)
			return
		}
		s.result.Failed++
		r.failure = cmp.Or(r.failure, err)
		if errors.Is(err, pubsub.ErrUnroutable) || errors.Is(err, pubsub.ErrClosed) {
			r.fatal = cmp.Or(r.fatal, err)
		}
	})
}

func (r *replayer) finish(s *scan) error {
	if r.collect(s, 0); r.failure != nil {
		return fmt.Errorf("%d of the copies failed, and their dead letters stay: %w", s.result.Failed, r.failure)
	}
	return nil
}
