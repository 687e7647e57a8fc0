package pubsub

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/samber/mo"

	"github.com/pubsub/pubsub/internal/pipeline"
	"github.com/pubsub/pubsub/internal/topology"
)

// ProducerOptions configures a Producer.
type ProducerOptions struct {
	// Exchange is declared, and is where messages go. Without a Name it is the
	// default exchange, which routes to the queue that the routing key names.
	Exchange Exchange
	// AllowUnroutable lets the broker drop a message that reaches no queue. By
	// default that is ErrUnroutable.
	AllowUnroutable bool
	// Confirm waits for the broker to store each message. Default true. With
	// false, nil means only that the message was written to the socket: it can be
	// lost, and an unroutable one goes unnoticed.
	Confirm mo.Option[bool]
	// MaxInFlight is how many messages can be accepted and not yet confirmed.
	// Beyond it, callers wait. Default 2,048; at most 65,536.
	MaxInFlight int
	// MaxInFlightBytes is the same limit in bytes. A larger message goes alone.
	// Default 32 MiB.
	MaxInFlightBytes int
	// Timeout bounds a call whose context has no deadline. Default 30 s; 0 lets
	// it wait for ever.
	Timeout mo.Option[time.Duration]
	// Middleware wraps every way of publishing. The first is the outermost.
	Middleware []ProducerMiddleware
}

const maxInFlight = 1 << 16

func (o ProducerOptions) withDefaults() (ProducerOptions, mo.Option[topology.Exchange], error) {
	var exchange mo.Option[topology.Exchange]
	if o.Exchange.Name != "" {
		resolved, err := o.Exchange.resolve("Exchange")
		if err != nil {
			return o, exchange, err
		}
		exchange = mo.Some(resolved)
	}
	err := cmp.Or(
		notNegative("MaxInFlight", o.MaxInFlight),
		notNegative("MaxInFlightBytes", o.MaxInFlightBytes),
		notNegative("Timeout", o.Timeout.OrEmpty()),
	)
	switch {
	case o.Exchange.Name == "" && (o.Exchange.Kind != "" && o.Exchange.Kind != ExchangeKindDirect || len(o.Exchange.Args) > 0):
		err = errors.New("Exchange.Name is required when Exchange.Kind or Exchange.Args is set")
	case o.Exchange.Internal:
		err = errors.New("Exchange.Internal is set, but nobody can publish to an internal exchange")
	case o.MaxInFlight > maxInFlight:
		err = fmt.Errorf("MaxInFlight is %d, over the limit of %d", o.MaxInFlight, maxInFlight)
	case slices.ContainsFunc(o.Middleware, func(m ProducerMiddleware) bool { return m == nil }):
		err = errors.New("Middleware holds a nil function")
	}
	o.Confirm = mo.Some(o.Confirm.OrElse(true))
	o.MaxInFlight = cmp.Or(o.MaxInFlight, pipeline.DefaultMaxCount)
	o.MaxInFlightBytes = cmp.Or(o.MaxInFlightBytes, pipeline.DefaultMaxBytes)
	o.Timeout = mo.Some(o.Timeout.OrElse(30 * time.Second))
	return o, exchange, err
}
