package pubsub

import (
	"context"
	"fmt"
	"slices"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/message"
	"github.com/pubsub/pubsub/internal/pipeline"
	"github.com/pubsub/pubsub/internal/wait"
)

// Publisher is the publishing half of a Producer. Depend on it to use
// pubsubtest's recording stand-in in unit tests.
type Publisher interface {
	Publish(ctx context.Context, routingKey string, msg amqp.Publishing) error
	PublishMessage(ctx context.Context, msg Message) error
	PublishAsync(ctx context.Context, msg Message) *Confirmation
	PublishBatch(ctx context.Context, msgs []Message) error
}

var errProducerClosed = fmt.Errorf("%w: %w", ErrNotSent, ErrClosed)

// Publish sends a message to the producer's exchange, and waits for its result.
// An error matches ErrNotSent, ErrUnconfirmed, ErrUnroutable, ErrRefused or
// ErrInvalidMessage, and also its cause.
func (p *Producer) Publish(ctx context.Context, routingKey string, msg amqp.Publishing) error {
	return p.PublishMessage(ctx, Message{RoutingKey: routingKey, Publishing: msg})
}

// PublishMessage is Publish for a message with its own exchange or a delay.
func (p *Producer) PublishMessage(ctx context.Context, msg Message) error {
	if !p.calls.Enter() {
		return p.refuse()
	}
	defer p.calls.Leave()
	if p.chain != nil {
		return p.publishThroughChain(ctx, msg)
	}
	c := pendingConfirmation()
	p.submit(ctx, &msg, c)
	return c.result()
}

// PublishAsync accepts a message and returns without waiting for its result. It
// waits only for room in the in-flight window. Messages are sent in the order of
// the calls.
//
// ctx stays in force until the result: if it ends first, the message fails.
func (p *Producer) PublishAsync(ctx context.Context, msg Message) *Confirmation {
	if !p.calls.Enter() {
		return NewConfirmation(p.refuse())
	}
	c := pendingConfirmation()
	c.gate = p.calls
	p.start(ctx, &msg, c)
	return c
}

// PublishBatch sends messages in order, many at a time, and waits for all their
// results. It is not atomic. If any fail, the error is a *BatchError with the
// result of each.
func (p *Producer) PublishBatch(ctx context.Context, msgs []Message) error {
	if len(msgs) == 0 {
		return nil
	}
	if !p.calls.Enter() {
		p.failed.Add(uint64(len(msgs) - 1))
		return &BatchError{Errors: slices.Repeat([]error{p.refuse()}, len(msgs))}
	}
	defer p.calls.Leave()
	ctx, cancel := p.bounded(ctx)
	defer cancel()
	b := &batch{errors: make([]error, len(msgs)), pending: wait.NewGate()}
	for i, msg := range msgs {
		if ctx.Err() != nil {
			// The rest share one error, so that a huge batch also returns on time.
			b.failFrom(i, p.wrap(fmt.Errorf("%w: %w", ErrNotSent, ctx.Err())))
			p.failed.Add(uint64(len(msgs) - i))
			break
		}
		b.pending.Enter()
		p.start(ctx, &msg, &Confirmation{batch: b, index: i, gate: b.pending})
	}
	<-b.pending.Shut() // the pipeline fails whatever outlasts ctx
	if slices.ContainsFunc(b.errors, func(err error) bool { return err != nil }) {
		return &BatchError{Errors: b.errors}
	}
	return nil
}

// batch collects the results of one PublishBatch.
type batch struct {
	errors  []error
	pending *wait.Gate
}

func (b *batch) failFrom(first int, err error) {
	for i := first; i < len(b.errors); i++ {
		b.errors[i] = err
	}
}

func (p *Producer) refuse() error {
	p.failed.Add(1)
	return p.wrap(errProducerClosed)
}

// deadline returns when a call without a deadline of its own times out, or zero.
func (p *Producer) deadline(ctx context.Context, now time.Time) time.Time {
	if _, has := ctx.Deadline(); has || p.timeout == 0 {
		return time.Time{}
	}
	return now.Add(p.timeout)
}

// bounded applies the default timeout to a call that spans several steps.
func (p *Producer) bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	if deadline := p.deadline(ctx, time.Now()); !deadline.IsZero() {
		return context.WithDeadline(ctx, deadline)
	}
	return ctx, func() {}
}

// start sets a message on its way, and returns once it has its place in line.
func (p *Producer) start(ctx context.Context, msg *Message, c *Confirmation) {
	if p.chain != nil {
		p.startThroughChain(ctx, *msg, c)
	} else {
		p.submit(ctx, msg, c)
	}
}

// submit checks a message and passes it to the pipeline. It returns once the
// message is in the window, or has its result.
func (p *Producer) submit(ctx context.Context, msg *Message, c *Confirmation) {
	now, item := time.Now(), &c.item
	c.producer, c.exchange = p, msg.Exchange.OrElse(p.exchange)
	unique := message.Stamp(&msg.Publishing, now)
	if instrumentation := p.conn.instrumentation; instrumentation != nil {
		msg.ownHeaders()
		c.observed = instrumentation.PublishStart(ctx, PublishStart{
			Source: p.conn.source(p.name, p.socket), Exchange: c.exchange, Message: *msg,
		})
	}
	frameSize, err := msg.check(c.exchange)
	*item = pipeline.Item{
		Exchange: c.exchange, Key: msg.RoutingKey, Msg: msg.Publishing, FrameSize: frameSize, UniqueID: unique,
		Ctx: ctx, Deadline: p.deadline(ctx, now), Receiver: (*receiver)(c),
	}
	if err == nil && msg.Delay > 0 {
		err = p.delays.divert(item, msg.Delay)
	}
	if err == nil && ctx.Err() != nil {
		err = fmt.Errorf("%w: %w", ErrNotSent, ctx.Err())
	}
	if err != nil {
		item.Receiver.Finished(err)
		return
	}
	p.pipeline.Await(item, p.pipeline.Submit(item))
}
