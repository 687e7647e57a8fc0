package pubsub

import (
	"context"
	"fmt"

	"github.com/pubsub/pubsub/internal/pipeline"
	"github.com/pubsub/pubsub/internal/wait"
)

// Confirmation is the result to come of one PublishAsync.
type Confirmation struct {
	item     pipeline.Item
	producer *Producer       // nil if the item is not used
	exchange string          // as the caller sees it
	observed context.Context // from Instrumentation.PublishStart

	// The result goes either to done and err, or into a batch.
	done  chan struct{}
	err   error
	batch *batch
	index int
	gate  *wait.Gate // left after that; may be nil
}

func pendingConfirmation() *Confirmation { return &Confirmation{done: make(chan struct{})} }

// NewConfirmation returns a Confirmation that has its result already. It is for
// stand-ins of a Producer.
func NewConfirmation(err error) *Confirmation {
	c := pendingConfirmation()
	c.resolve(err)
	return c
}

// Done is closed once the result is known.
func (c *Confirmation) Done() <-chan struct{} { return c.done }

// Wait returns the result, the same as Publish would have. It can be called any
// number of times.
//
// If ctx ends first, the message goes on, and the error matches ErrUnconfirmed
// and the context's. Only the context given to PublishAsync ends the attempt.
func (c *Confirmation) Wait(ctx context.Context) error {
	if wait.Closed(c.done) || wait.For(ctx, c.done) == nil {
		return c.err
	}
	if c.producer != nil && c.item.Ctx.Err() != nil {
		return c.result()
	}
	return fmt.Errorf("pubsub: %w yet: %w", ErrUnconfirmed, ctx.Err())
}

// result waits for a submitted message, and gives up on it when its context ends.
func (c *Confirmation) result() error {
	if err := wait.For(c.item.Ctx, c.done); err != nil {
		c.producer.pipeline.Cancel(&c.item, err)
		<-c.done
	}
	return c.err
}

func (c *Confirmation) resolve(err error) {
	if c.batch != nil {
		c.batch.errors[c.index] = err
	} else {
		c.err = err
		close(c.done)
	}
	if c.gate != nil {
		c.gate.Leave()
	}
}

// receiver keeps the pipeline's callback out of Confirmation's method set.
type receiver Confirmation

func (r *receiver) Finished(err error) {
	p := r.producer
	if err == nil {
		p.published.Add(1)
	} else {
		p.failed.Add(1)
		err = p.wrap(fmt.Errorf("publish to exchange %.255q with key %.255q: %w", r.exchange, r.item.Key, err))
	}
	if instrumentation := p.conn.instrumentation; instrumentation != nil {
		instrumentation.PublishEnd(r.observed, PublishEnd{Err: err})
	}
	(*Confirmation)(r).resolve(err)
}
