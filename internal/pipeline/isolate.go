package pipeline

import (
	"fmt"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/errs"
)

// The broker refuses some messages by closing the channel, without saying which
// one it was, and leaves the others in flight unconfirmed. So a message that
// might be refused that way goes alone: the first to each exchange, the first
// with each UserId, and the largest so far. If a channel is closed all the same,
// its messages are resent one at a time until the culprit shows itself.

const (
	// trustedSize is below the message size limit of any usual broker.
	trustedSize = 1 << 20
	// patience bounds the wait to be alone, and to stay alone. A queue that has
	// lost its majority never answers, and must not hold up all the others.
	patience = time.Second
	// maxProven bounds the memory of what has gone through.
	maxProven = 4096
)

// trust knows what has gone through on one channel.
type trust struct {
	proven  map[sender]struct{}
	last    *sender // the latest hit in proven
	largest int

	alone *Item     // is flying, and nothing else may
	since time.Time // when alone was written, or when the next began to wait
}

type sender struct{ exchange, userID string }

func (t *trust) knows(it *Item) bool {
	if it.suspect || it.bodyLen > max(t.largest, trustedSize) {
		return false
	}
	s := sender{it.Exchange, it.Msg.UserId}
	if t.last != nil && *t.last == s {
		return true
	}
	_, ok := t.proven[s]
	return ok
}

// admits reports whether an item may be written now. idle says that nothing is
// flying.
func (t *trust) admits(it *Item, idle bool, now time.Time) bool {
	if t.alone != nil {
		if now.Sub(t.since) < patience {
			return false
		}
		t.answered(t.alone) // a refusal would have come by now
	}
	if t.knows(it) {
		t.since = time.Time{}
		return true
	}
	if t.since.IsZero() {
		t.since = now
	}
	if !idle && now.Sub(t.since) < patience {
		return false
	}
	t.alone, t.since = it, now
	return true
}

// answered records that the channel survived an item.
func (t *trust) answered(it *Item) {
	if it != t.alone {
		return
	}
	if t.proven == nil || len(t.proven) >= maxProven {
		t.proven = map[sender]struct{}{}
	}
	t.last = &sender{it.Exchange, it.Msg.UserId}
	t.proven[*t.last] = struct{}{}
	t.largest = max(t.largest, it.bodyLen)
	t.alone, t.since = nil, time.Time{}
}

// blamesMessage reports whether the broker closed the channel, or the whole
// connection, over something that it was sent.
func blamesMessage(reason *amqp.Error) bool {
	return reason.Server && reason.Code != amqp.ConnectionForced
}

// culprit returns the item that made the broker close the channel, if only one
// can have. A connection is shared, so for its closing an item must have been
// there twice. It needs mu.
func (p *Pipeline) culprit(reason *amqp.Error) *Item {
	var only *Item
	for it := range p.flying.All() {
		if it.confirm != nil {
			if only != nil {
				return nil
			}
			only = it
		}
	}
	if only == nil || !blamesMessage(reason) || errs.ChannelException(reason) == nil && !only.suspect {
		return nil
	}
	return only
}

// exchangeMissing reports whether reason says that the pipeline's own exchange is gone.
func (p *Pipeline) exchangeMissing(reason *amqp.Error) bool {
	return reason.Code == amqp.NotFound && strings.Contains(reason.Reason, "exchange '"+p.config.Exchange+"'")
}

// blame fails the culprit, unless declaring what was missing may yet help. It needs mu.
func (p *Pipeline) blame(it *Item, reason *amqp.Error, done *results) {
	if reason.Code == amqp.NotFound && it.Route != nil {
		it.Route.Broken()
	}
	if reason.Code == amqp.NotFound && !it.repaired && (p.exchangeMissing(reason) || it.Route != nil) {
		it.repaired = true
	} else {
		if reason.Code == amqp.PreconditionFailed {
			it.uncertain = false // the fault is in the message, so no write of it was stored
		}
		refusal := &errs.Refusal{What: "it closed the channel", Cure: cure(reason), Err: reason}
		p.fail(it, fmt.Errorf("%w: %w", errs.ErrRefused, refusal), done)
	}
	for other := range p.queued.All() {
		other.suspect = false
	}
}

func cure(reason *amqp.Error) string {
	switch {
	case reason.Code == amqp.NotFound:
		return "declare the exchange first"
	case reason.Code == amqp.AccessRefused:
		return "grant write permission on the exchange, which must not be internal"
	case strings.Contains(reason.Reason, "user_id"):
		return "set UserId to the connection's own user, or leave it empty"
	case strings.Contains(reason.Reason, "message size"):
		return "send a smaller body, or raise the broker's max_message_size"
	}
	return ""
}
