package envelope

import (
	"maps"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/message"
)

// The headers that only dead letters have.
const (
	deadPrefix = "x-pubsub-dead-"
	deadQueue  = deadPrefix + "queue"
	deadKey    = deadPrefix + "routing-key"
	deadCause  = deadPrefix + "cause"
	deadAt     = deadPrefix + "at"
)

const (
	// maxCause is the most bytes of a cause that a dead letter keeps.
	maxCause = 1024
	// leastCause is kept even if that means moving the headers into the body.
	leastCause = 100
	// deadOverhead bounds the dead-letter headers without their texts, and the
	// counters that the broker adds on redelivery.
	deadOverhead = 280
)

// Fate is what a dead letter says about itself.
type Fate struct {
	Queue    string // where it died
	Cause    string
	Attempts int
	At       time.Time
}

func isSpentOrDead(name string) bool { return isSpent(name) || strings.HasPrefix(name, deadPrefix) }

// Dead returns the dead letter for a restored delivery.
func Dead(original *amqp.Delivery, fate Fate, frameSize int) amqp.Publishing {
	d := newDraft(message.FromDelivery(original), isSpentOrDead, isKeptOnRetry)
	d.keepUserID()
	limit := frameSize - deadOverhead - len(fate.Queue) - len(original.Exchange) - len(original.RoutingKey)
	room := limit - d.frameSize(dead)
	if room < leastCause {
		room = maxCause // the headers are moving out anyway
	}
	cause := cut(fate.Cause, min(room, maxCause))
	d.seal(dead, limit-max(len(cause), leastCause))
	d.Headers[deadCause] = cause
	d.Headers[deadAt] = fate.At
	d.Headers[dead.attempts] = int32(min(fate.Attempts, MaxAttempts))
	address(d.Headers, original.Exchange, original.RoutingKey, fate.Queue)
	return d.Publishing
}

func address(headers amqp.Table, exchange, key, queue string) {
	headers[deadQueue] = queue
	headers[dead.exchange] = exchange
	headers[deadKey] = key
}

// cut returns s as valid UTF-8 of at most limit bytes.
func cut(s string, limit int) string {
	const ellipsis = "…"
	if len(s) > limit {
		return strings.ToValidUTF8(s[:limit-len(ellipsis)], "") + ellipsis
	}
	return strings.ToValidUTF8(s, "?")
}

// restoreDead restores a dead letter that came by the default exchange. Back in
// its own queue, it is the original again. Elsewhere it keeps its fate headers.
func restoreDead(d *amqp.Delivery, queue string) {
	source, ok := d.Headers[deadQueue].(string)
	if !ok {
		return
	}
	restoreKept(d, dead)
	if source == queue {
		d.Exchange, d.RoutingKey = text(d.Headers, dead.exchange), text(d.Headers, deadKey)
		maps.DeleteFunc(d.Headers, func(name string, _ any) bool { return strings.HasPrefix(name, deadPrefix) })
	}
}

// Open makes a delivery from the dead-letter queue of queue the original again,
// and returns its fate. It also reads what the broker itself dead-lettered. The
// Fate of a message that was put there some other way has only the Queue.
func Open(d *amqp.Delivery, queue string) Fate {
	fate := Fate{Queue: queue}
	if last, ok := lastDeath(d.Headers); ok && last.queue == queue {
		fate.Cause, fate.At = "given up by the broker: "+last.reason, last.at
		undoDeath(d, last)
		fate.Attempts = Restore(d, queue)
	} else if source, ok := d.Headers[deadQueue].(string); ok {
		fate.Cause, fate.Attempts = text(d.Headers, deadCause), count(d.Headers[dead.attempts])
		fate.At, _ = d.Headers[deadAt].(time.Time)
		unpack(d, dead)
		restoreDead(d, source)
	}
	maps.DeleteFunc(d.Headers, func(name string, _ any) bool { return isSpent(name) })
	return fate
}

// Revived returns the copy of an opened dead letter that goes back to queue by
// the default exchange. Consumers see it as the original, with no attempts.
func Revived(exchange, key string, original amqp.Publishing, queue string, frameSize int) amqp.Publishing {
	d := newDraft(original, isSpentOrDead, isKeptOnRetry)
	d.keepUserID()
	// In its own queue, the message's expiry means what it was meant to.
	delete(d.kept, keptExpiration)
	if d.Expiration = original.Expiration; len(d.kept) == 0 {
		d.kept = nil
	}
	d.seal(dead, frameSize-message.Headroom-deadOverhead-len(queue)-len(exchange)-len(key))
	address(d.Headers, exchange, key, queue)
	return d.Publishing
}
