package dedupe

import (
	"context"
	"database/sql"
	"errors"
	"strconv"
	"time"

	"github.com/pubsub/pubsub"
)

// Middleware runs a handler once for each message. key names a message; nil means its MessageId.
// Keys are scoped to the queue, so that every subscriber gets its turn. A message with an empty
// key always runs.
//
// A duplicate is acknowledged without running. A message is postponed, spending no attempt, if
// its key is busy, the store is down, or its handler fails after losing the lease. Postponing
// needs the consumer to acknowledge, so do not combine this with AutoAck.
//
// A handler that rejects or dead-letters the message itself has failed, even if it returns nil.
// The rejection is carried out once the key is free.
func (g *Guard) Middleware(key func(pubsub.Delivery) string) pubsub.Middleware {
	return func(next pubsub.Handler) pubsub.Handler {
		return func(ctx context.Context, msg pubsub.Delivery) error {
			c := newCall(next, msg, false)
			return c.verdict(g.Do(ctx, scopedKey(key, msg), c.run), g.postpone)
		}
	}
}

// Middleware runs a handler in a transaction that commits once for each message. The handler gets
// it from [Tx]. Keys, duplicates and postponing are as for [Guard.Middleware]. If the handler
// acknowledges the message itself, that waits for the commit, and lapses without one.
func (in *Inbox) Middleware(key func(pubsub.Delivery) string) pubsub.Middleware {
	return func(next pubsub.Handler) pubsub.Handler {
		return func(ctx context.Context, msg pubsub.Delivery) error {
			c := newCall(next, msg, true)
			err := in.Do(ctx, scopedKey(key, msg), func(ctx context.Context, tx *sql.Tx) error {
				return c.run(context.WithValue(ctx, txKey{}, tx))
			})
			return c.verdict(err, in.postpone)
		}
	}
}

type txKey struct{}

// Tx returns the transaction of a handler that runs under [Inbox.Middleware], and otherwise nil.
// The middleware commits it if the handler returns nil, and rolls it back if not.
func Tx(ctx context.Context) *sql.Tx {
	tx, _ := ctx.Value(txKey{}).(*sql.Tx)
	return tx
}

// scopedKey starts with the length of the queue's name, since names and keys may both hold colons.
func scopedKey(key func(pubsub.Delivery) string, msg pubsub.Delivery) string {
	id := msg.MessageId
	if key != nil {
		id = key(msg)
	}
	if id == "" {
		return ""
	}
	return strconv.Itoa(len(msg.Queue())) + ":" + msg.Queue() + ":" + id
}

var errRejected = errors.New("the handler rejected the message")

// call is one delivery's way through a middleware.
type call struct {
	handler    pubsub.Handler
	msg        pubsub.Delivery
	settlement *settlement
	ran        bool
}

func newCall(handler pubsub.Handler, msg pubsub.Delivery, holdAck bool) *call {
	c := &call{handler: handler}
	c.msg, c.settlement = intercept(msg, holdAck)
	return c
}

func (c *call) run(ctx context.Context) error {
	c.ran = true
	err := c.handler(ctx, c.msg)
	if err == nil && c.settlement.wasRejected() {
		return errRejected
	}
	return err
}

// verdict lets only the handler's own failure count against a message.
func (c *call) verdict(err error, postpone time.Duration) error {
	switch {
	case err != nil && (!c.ran || errors.Is(err, ErrLeaseLost) || errors.Is(err, ErrUnavailable) || errors.Is(err, ErrBusy)):
		return pubsub.Postpone(postpone)
	case err != nil && !c.settlement.wasRejected():
		return err
	}
	_ = c.settlement.release() // it fails only for a stale delivery, which comes again
	if errors.Is(err, errRejected) {
		return nil // as the handler did: an outer middleware sees the rejection for itself
	}
	return err
}
