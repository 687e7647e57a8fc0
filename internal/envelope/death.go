package envelope

import (
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

// death is the broker's record of dead-lettering a message from a queue.
type death struct {
	queue, reason, exchange string
	keys                    []any // the routing key, then those of CC
	expiration              string
	at                      time.Time
}

// lastDeath reads the newest entry of x-death.
func lastDeath(headers amqp.Table) (death, bool) {
	entries, _ := headers[deathHeader].([]any)
	if len(entries) == 0 {
		return death{}, false
	}
	entry, ok := entries[0].(amqp.Table)
	keys, _ := entry["routing-keys"].([]any)
	at, _ := entry["time"].(time.Time)
	return death{
		queue: text(entry, "queue"), reason: text(entry, "reason"), exchange: text(entry, "exchange"),
		keys: keys, expiration: text(entry, "original-expiration"), at: at,
	}, ok
}

// undoDeath makes d what it was before its newest death.
func undoDeath(d *amqp.Delivery, last death) {
	d.Exchange, d.Expiration = last.exchange, last.expiration
	if len(last.keys) > 0 {
		d.RoutingKey, _ = last.keys[0].(string)
	}
	if len(last.keys) > 1 {
		d.Headers["CC"] = last.keys[1:]
	}
	if entries, _ := d.Headers[deathHeader].([]any); len(entries) > 1 {
		d.Headers[deathHeader] = entries[1:]
	} else {
		delete(d.Headers, deathHeader)
	}
	for _, prefix := range [...]string{"x-first-death-", "x-last-death-"} {
		if text(d.Headers, prefix+"queue") == last.queue {
			for _, field := range [...]string{"queue", "reason", "exchange"} {
				delete(d.Headers, prefix+field)
			}
		}
	}
}
