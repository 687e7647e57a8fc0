package intake

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/pubsub/pubsub/internal/envelope"
	"github.com/pubsub/pubsub/internal/errs"
	"github.com/pubsub/pubsub/internal/ladder"
	"github.com/pubsub/pubsub/internal/pipeline"
	"github.com/pubsub/pubsub/internal/socket"
)

// RabbitMQ commits an acknowledgement, and gives no sign, when a quorum queue drops the
// copy. A rung does that if it is full, or has no leader when a channel first publishes
// to it. So a first commit waits for word from the leader, and each rung is counted
// before and after. One whose growth is not just the copies is probed with a confirmed publish.

// standing is what a channel knows about its way into a rung.
type standing uint8

const (
	untried standing = iota
	proven           // the rung has taken its copies, and from then on the broker bridges elections
	// deaf is a RabbitMQ 3 rung that dropped the first copies. It goes on doing so until its old
	// leader is back, though it takes a probe.
	deaf
)

var (
	errUnavailable = fmt.Errorf("%w: a retry queue is unavailable", errs.ErrRefused)
	errDropped     = fmt.Errorf("%w: a retry queue dropped a transaction's copies", errs.ErrRefused)
	errSilent      = fmt.Errorf("%w: a retry queue did not answer after a transaction", errs.ErrUnconfirmed)
)

// count returns the length of a path's first rung. For an untried one, that comes from its leader.
func (tx *transaction) count(ctx context.Context, path ladder.Path) (int, error) {
	s := tx.s
	n, err := path.Length(ctx)
	if err != nil || n > 0 || tx.standings[path.FirstQueue()] == proven {
		return n, err
	}
	// On the consumer's own link, so that a failure costs no other consumer anything.
	if n, err = path.Peek(s.link); err != nil && !s.config.Socket.MerelyCut(s.alive, s.link, func(*socket.Link) error { return nil }) {
		err = fmt.Errorf("%w: %q: %w", errUnavailable, path.FirstQueue(), err)
	}
	return n, err
}

// expected returns the length of the rung with the group's copies in it, if nothing else comes or goes.
func (g *group) expected() int { return g.before + len(g.copies) }

// verify returns why a group's committed copies may not have been stored, or nil.
func (tx *transaction) verify(ctx context.Context, g *group) error {
	rung := g.path.FirstQueue()
	switch after, err := tx.count(ctx, g.path); {
	case err == nil && after >= g.expected():
		if tx.standings[rung] = proven; after == g.expected() {
			return nil
		}
	case errors.Is(err, errUnavailable):
		return err
	case err != nil || tx.standings[rung] == proven:
	case after < len(g.copies) && time.Since(g.since) < g.path.FirstWait()-ladder.Tick: // none can have left yet
		if tx.old {
			tx.standings[rung] = deaf
		}
		return errDropped
	}
	return tx.probe(ctx, g.path) // most likely other messages have come or gone
}

// probe returns an error if a path does not take a message now.
func (tx *transaction) probe(ctx context.Context, path ladder.Path) error {
	result := make(receiver, 1)
	// Nothing is acknowledged meanwhile. This leaves time for the publishing socket to be replaced once.
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(2*tx.s.link.Patience(), time.Minute))
	defer cancel()
	tx.s.config.Store.submit(ctx, replica{exchange: path.Exchange(), msg: envelope.Probe(path)}, new(pipeline.Item), result)
	select {
	case err := <-result:
		if errors.Is(err, errs.ErrRefused) || errors.Is(err, errs.ErrUnroutable) {
			return err
		}
	case <-ctx.Done():
	}
	if ctx.Err() != nil {
		return errSilent
	}
	return nil
}

type receiver chan error

func (r receiver) Finished(err error) { r <- err }
