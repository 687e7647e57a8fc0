package pubsub

import (
	"context"
	"fmt"
	"runtime/debug"
	"slices"

	"github.com/samber/mo"

	"github.com/pubsub/pubsub/internal/wait"
)

// Middleware wraps a Handler, as in net/http.
type Middleware func(Handler) Handler

// PublishFunc publishes one message and returns its result.
type PublishFunc func(ctx context.Context, msg Message) error

// ProducerMiddleware wraps publishing. It sees each message of every Publish
// method, and that message's result. The message's Exchange is set, and its
// Headers are a table of its own, which the middleware may change.
//
// For PublishAsync and PublishBatch, each message passes on a goroutine of its
// own. The next starts when this one has reached the producer, so order is kept.
type ProducerMiddleware func(next PublishFunc) PublishFunc

// chain wraps last so that the first middleware is the outermost.
func chain[F Handler | PublishFunc, M ~func(F) F](last F, middleware []M) F {
	for _, wrap := range slices.Backward(middleware) {
		last = wrap(last)
	}
	return last
}

// inLineKey holds, in a context, the signal that the message has its place in
// that producer's line.
type inLineKey struct{ producer *Producer }

func (p *Producer) publishThroughChain(ctx context.Context, msg Message) error {
	ctx, cancel := p.bounded(ctx)
	defer cancel()
	msg.Exchange = mo.Some(msg.Exchange.OrElse(p.exchange))
	msg.ownHeaders()
	return p.chain(ctx, msg)
}

// publishLast is the end of the chain.
func (p *Producer) publishLast(ctx context.Context, msg Message) error {
	c := pendingConfirmation()
	p.submit(ctx, &msg, c)
	if inLine, async := ctx.Value(inLineKey{p}).(wait.Signal); async {
		inLine.Notify()
	}
	return c.result()
}

func (p *Producer) startThroughChain(ctx context.Context, msg Message, c *Confirmation) {
	inLine := wait.NewSignal()
	go func() {
		var err error
		defer func() {
			// The caller could not recover a panic on this goroutine.
			if r := recover(); r != nil {
				err = p.wrap(fmt.Errorf("%w: middleware panicked: %v", ErrUnconfirmed, r))
				p.conn.log.Error("pubsub: producer middleware panicked", "producer", p.name, "panic", r, "stack", string(debug.Stack()))
			}
			c.resolve(err)
			inLine.Notify()
		}()
		err = p.publishThroughChain(context.WithValue(ctx, inLineKey{p}, inLine), msg)
	}()
	<-inLine
}
