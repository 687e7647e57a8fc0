package pubsubtest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/message"
)

// Producer stands in for a pubsub.Producer in unit tests, and records what is
// published. It checks messages and fills in their defaults as the real one does.
// The zero value is ready, and it is safe for concurrent use.
type Producer struct {
	// Fail, if set, gives the result of each valid message, such as
	// pubsub.ErrUnroutable. A message that fails is not recorded.
	Fail func(pubsub.Message) error

	mu       sync.Mutex // guards messages
	messages []pubsub.Message
}

var _ pubsub.Publisher = (*Producer)(nil)

// Messages returns the messages published so far, in order.
func (p *Producer) Messages() []pubsub.Message {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.messages)
}

// Publish records a message.
func (p *Producer) Publish(ctx context.Context, routingKey string, msg amqp.Publishing) error {
	return p.PublishMessage(ctx, pubsub.Message{RoutingKey: routingKey, Publishing: msg})
}

// PublishMessage records a message.
func (p *Producer) PublishMessage(ctx context.Context, msg pubsub.Message) error {
	msg, err := msg.Prepare()
	switch {
	case err != nil:
	case ctx.Err() != nil:
		err = fmt.Errorf("%w: %w", pubsub.ErrNotSent, ctx.Err())
	case p.Fail != nil:
		err = p.Fail(msg)
	}
	if err != nil {
		return err
	}
	msg.Body, msg.Headers = slices.Clone(msg.Body), message.Clone(msg.Headers) // the caller may reuse its own
	p.mu.Lock()
	defer p.mu.Unlock()
	p.messages = append(p.messages, msg)
	return nil
}

// PublishAsync records a message.
func (p *Producer) PublishAsync(ctx context.Context, msg pubsub.Message) *pubsub.Confirmation {
	return pubsub.NewConfirmation(p.PublishMessage(ctx, msg))
}

// PublishBatch records messages.
func (p *Producer) PublishBatch(ctx context.Context, msgs []pubsub.Message) error {
	results := lo.Map(msgs, func(msg pubsub.Message, _ int) error { return p.PublishMessage(ctx, msg) })
	if errors.Join(results...) != nil {
		return &pubsub.BatchError{Errors: results}
	}
	return nil
}
