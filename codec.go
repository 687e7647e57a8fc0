package pubsub

import (
	"context"
	"encoding/json"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/message"
)

// Codec turns values into message bodies and back. One for protobuf is three
// short methods around proto.Marshal and proto.Unmarshal.
type Codec[T any] interface {
	// ContentType is set on what is published, and is not checked on what arrives.
	ContentType() string
	Marshal(value T) ([]byte, error)
	Unmarshal(body []byte) (T, error)
}

// JSONCodec is the Codec of encoding/json.
type JSONCodec[T any] struct{}

// ContentType returns application/json.
func (JSONCodec[T]) ContentType() string { return amqp.MimeApplicationJSON }

// Marshal calls json.Marshal.
func (JSONCodec[T]) Marshal(value T) ([]byte, error) { return json.Marshal(value) }

// Unmarshal calls json.Unmarshal.
func (JSONCodec[T]) Unmarshal(body []byte) (value T, err error) {
	err = json.Unmarshal(body, &value)
	return value, err
}

// Decode returns a Handler that decodes each body for h. One that does not decode
// is dead-lettered with the reason, since a retry cannot help.
func Decode[T any](codec Codec[T], h func(context.Context, T, Delivery) error) Handler {
	return func(ctx context.Context, msg Delivery) error {
		value, err := codec.Unmarshal(msg.Body)
		if err != nil {
			return Permanent(fmt.Errorf("cannot decode the body as %s: %w", codec.ContentType(), err))
		}
		return h(ctx, value, msg)
	}
}

// JSON is Decode with JSONCodec.
func JSON[T any](h func(context.Context, T, Delivery) error) Handler {
	return Decode(JSONCodec[T]{}, h)
}

// Encode returns a publishing with value as its body, for any of the Publish
// methods. An error matches ErrInvalidMessage.
func Encode[T any](codec Codec[T], value T) (amqp.Publishing, error) {
	body, err := codec.Marshal(value)
	if err != nil {
		return amqp.Publishing{}, fmt.Errorf("pubsub: %w", message.Invalid(fmt.Errorf("cannot encode %T as %s: %w", value, codec.ContentType(), err)))
	}
	return amqp.Publishing{ContentType: codec.ContentType(), Body: body}, nil
}

// PublishJSON publishes value as JSON, and waits for the result.
func PublishJSON[T any](ctx context.Context, p Publisher, routingKey string, value T) error {
	msg, err := Encode(JSONCodec[T]{}, value)
	if err != nil {
		return err
	}
	return p.Publish(ctx, routingKey, msg)
}
