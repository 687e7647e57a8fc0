package pubsub

import (
	"errors"
	"fmt"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/envelope"
	"github.com/pubsub/pubsub/internal/ladder"
	"github.com/pubsub/pubsub/internal/message"
	"github.com/pubsub/pubsub/internal/pipeline"
	"github.com/pubsub/pubsub/internal/socket"
)

// A first delivery can be put off from either end. A consumer's Defer holds all
// that arrives through its bindings in one queue with a fixed TTL. A message's
// Delay holds that message in a ladder in front of its exchange or queue.

// MaxDelay is the longest Delay, Defer or retry delay: ten years, which is the
// broker's limit.
const MaxDelay = ladder.MaxDelay

func checkDelay(field string, d time.Duration) error {
	if d > MaxDelay {
		return fmt.Errorf("%s is %v, over the broker's limit of ten years", field, d)
	}
	return notNegative(field, d)
}

// maxLadders bounds a producer's memory of ladders. One that is forgotten is
// simply declared again.
const maxLadders = 1024

// delays sends a producer's delayed messages into their ladders.
type delays struct {
	socket          *socket.Socket
	allowUnroutable bool

	mu      sync.Mutex // guards ladders
	ladders map[delayTarget]*ladder.Ladder
}

type delayTarget struct {
	kind ladder.Kind
	name string
}

// target returns what a checked message is for once its delay is over.
func (d *delays) target(item *pipeline.Item) (delayTarget, error) {
	target := delayTarget{ladder.ExchangeDelay, item.Exchange}
	switch headers := item.Msg.Headers; {
	case item.Exchange != amqp.DefaultExchange && !d.allowUnroutable:
		return target, errors.New("a Delay through an exchange needs ProducerOptions.AllowUnroutable, " +
			"because the route is known only when the message falls due: set it, or delay to a queue through the default exchange")
	case item.Exchange != amqp.DefaultExchange:
	case item.Key == "":
		return target, errors.New("a Delay through the default exchange needs a queue's name as its RoutingKey")
	case headers["CC"] != nil || headers["BCC"] != nil:
		return target, errors.New("a Delay through the default exchange reaches one queue, so CC and BCC cannot be used")
	default:
		target = delayTarget{ladder.QueueDelay, item.Key}
	}
	return target, message.CheckLength("the longest name in the delay ladder", ladder.LongestName(target.kind, target.name))
}

// divert makes an item go through a ladder.
func (d *delays) divert(item *pipeline.Item, delay time.Duration) error {
	target, err := d.target(item)
	if err != nil {
		return message.Invalid(err)
	}
	path := d.ladder(target).Path(delay)
	if item.Msg, item.FrameSize, err = envelope.Delayed(item.Exchange, item.Key, item.Msg, path); err != nil {
		return err
	}
	item.Exchange, item.Route = path.Exchange(), path
	return nil
}

func (d *delays) ladder(target delayTarget) *ladder.Ladder {
	d.mu.Lock()
	defer d.mu.Unlock()
	l, known := d.ladders[target]
	if !known {
		if d.ladders == nil || len(d.ladders) >= maxLadders {
			d.ladders = map[delayTarget]*ladder.Ladder{}
		}
		l = ladder.New(d.socket, target.kind, target.name)
		d.ladders[target] = l
	}
	return l
}
