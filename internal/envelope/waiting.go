package envelope

import (
	"maps"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/ladder"
	"github.com/pubsub/pubsub/internal/message"
	"github.com/pubsub/pubsub/internal/topology"
)

// probeHeader marks an empty message that only tests whether a rung accepts
// messages. Consumers discard it.
const probeHeader = "x-pubsub-probe"

// ownHeaders bounds the size of the exchange, attempts and packed headers,
// without the exchange's name.
const ownHeaders = 96

func isKeptOnRetry(name string) bool { return isDeathHeader(name) || isRoutingHeader(name) }

// Retry returns the copy of a restored delivery that waits along path. It is
// published to the path's exchange, with the delivery's routing key.
func Retry(original *amqp.Delivery, attempts int, path ladder.Path, frameSize int) amqp.Publishing {
	d := newDraft(message.FromDelivery(original), isSpent, isKeptOnRetry)
	d.keepUserID()
	d.keepPriority()
	d.seal(waiting, frameSize-path.Growth(original.RoutingKey)-ownHeaders-len(original.Exchange))
	d.Headers[waiting.exchange] = original.Exchange
	d.Headers[waiting.attempts] = int32(min(attempts, MaxAttempts))
	path.Mark(d.Headers)
	return d.Publishing
}

// Delayed returns a checked message as it waits along path for exchange. Its
// headers stay where they are, for the exchange to route on and for any client
// to read, so there may be no room for them.
func Delayed(exchange, key string, p amqp.Publishing, path ladder.Path) (amqp.Publishing, int, error) {
	d := newDraft(p, isSpent, isDeathHeader)
	d.keepPriority()
	size := d.frameSize(waiting) + path.Growth(key) + ownHeaders + len(exchange)
	if err := message.Fits(size, message.FrameSize-message.Headroom); err != nil {
		return p, 0, err
	}
	d.seal(waiting, message.FrameSize)
	d.Headers[waiting.exchange] = exchange
	path.Mark(d.Headers)
	return d.Publishing, size, nil
}

// Probe returns a message that follows path and is then discarded.
func Probe(path ladder.Path) amqp.Publishing {
	headers := amqp.Table{probeHeader: true}
	path.Mark(headers)
	return amqp.Publishing{Headers: headers}
}

// IsProbe reports whether d came from Probe.
func IsProbe(d *amqp.Delivery) bool {
	return len(d.Body) == 0 && d.Headers[probeHeader] == true && ladder.IsExchange(d.Exchange)
}

// Restore undoes what waiting or being dead did to a delivery from queue, and
// returns how often it has been retried.
//
// Headers alone are not believed, since applications forward messages with all
// their headers: the delivery must also have come the way that they describe.
func Restore(d *amqp.Delivery, queue string) int {
	if len(d.Headers) == 0 {
		return 0
	}
	last, died := lastDeath(d.Headers)
	if died && d.Exchange == amqp.DefaultExchange && last.queue == topology.DeferName(queue) {
		undoDeath(d, last)
	}
	attempts, waited := restoreWaiting(d)
	if !waited {
		unpack(d, waiting)
		unpack(d, dead)
		if d.Exchange == amqp.DefaultExchange {
			restoreDead(d, queue)
		}
	}
	if len(d.Headers) == 0 {
		d.Headers = nil
	}
	return attempts
}

func restoreWaiting(d *amqp.Delivery) (attempts int, waited bool) {
	exchange, ok := d.Headers[waiting.exchange].(string)
	if !ok || !ladder.IsExchange(d.Exchange) {
		return 0, false
	}
	d.Exchange, attempts = exchange, count(d.Headers[waiting.attempts])
	maps.DeleteFunc(d.Headers, func(name string, _ any) bool {
		return name == waiting.exchange || name == waiting.attempts || isDeathHeader(name) || ladder.IsHeader(name)
	})
	unpack(d, waiting)
	restoreKept(d, waiting)
	return attempts, true
}
