package otelpubsub

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/pubsub/pubsub"
)

// The attributes that the conventions have no name for.
const (
	connectionKey  = attribute.Key("pubsub.connection.name")
	producerKey    = attribute.Key("pubsub.producer.name")
	consumerKey    = attribute.Key("pubsub.consumer.name")
	outcomeKey     = attribute.Key("pubsub.outcome")
	attemptsKey    = attribute.Key("pubsub.message.attempts")
	redeliveredKey = attribute.Key("pubsub.message.redelivered")
	delayKey       = attribute.Key("pubsub.message.delay")
)

const (
	defaultExchange = "amq.default"
	generatedPrefix = "amq.gen-" // only the broker can give a queue such a name
	anonymousQueue  = generatedPrefix + "{id}"
	other           = "_OTHER"
	maxText         = 1024 // characters
)

// errorType is a value of error.type, or empty for a success.
type errorType string

const (
	errorNotSent     errorType = "not_sent"
	errorUnconfirmed errorType = "unconfirmed"
	errorUnroutable  errorType = "unroutable"
	errorRefused     errorType = "refused"
	errorInvalid     errorType = "invalid_message"
	errorRejected    errorType = "rejected"
	errorTimeout     errorType = "timeout"
	errorStale       errorType = "stale"
)

// result is how an operation ended. A send has no outcome.
type result struct {
	outcome   pubsub.Outcome
	errorType errorType
}

func (r result) attributes() []attribute.KeyValue {
	attrs := appendText(make([]attribute.KeyValue, 0, 2), outcomeKey, string(r.outcome))
	return appendText(attrs, semconv.ErrorTypeKey, string(r.errorType))
}

func (r result) describe(span trace.Span, cause error) {
	if r != (result{}) {
		span.SetAttributes(r.attributes()...)
	}
	if r.errorType != "" {
		span.SetStatus(codes.Error, text(fmt.Sprint(cause)))
	}
}

// text makes s fit to export. AMQP allows any bytes, but one string that is not
// UTF-8 fails a whole OTLP batch or Prometheus scrape.
func text(s string) string {
	if len(s) > maxText {
		s = fmt.Sprintf("%.*s", maxText, s)
	}
	return strings.ToValidUTF8(s, "\uFFFD")
}

func appendText(attrs []attribute.KeyValue, key attribute.Key, value string) []attribute.KeyValue {
	if value == "" {
		return attrs
	}
	return append(attrs, key.String(text(value)))
}

// destination is the conventions' {exchange}:{routing key}:{queue}, without the
// parts that are empty, and without a queue that the key names already.
func destination(exchange, key, queue string) string {
	if queue == key {
		queue = ""
	}
	parts := slices.DeleteFunc([]string{exchange, key, queue}, func(part string) bool { return part == "" })
	return cmp.Or(strings.Join(parts, ":"), defaultExchange)
}

func messageAttributes(destination, key, id, correlation string, size int) []attribute.KeyValue {
	attrs := append(make([]attribute.KeyValue, 0, 8), semconv.MessagingMessageBodySize(size))
	attrs = appendText(attrs, semconv.MessagingDestinationNameKey, destination)
	attrs = appendText(attrs, semconv.RabbitMQDestinationRoutingKeyKey, key)
	attrs = appendText(attrs, semconv.MessagingMessageIDKey, id)
	return appendText(attrs, semconv.MessagingMessageConversationIDKey, correlation)
}

func sendAttributes(exchange string, m *pubsub.Message) []attribute.KeyValue {
	attrs := messageAttributes(destination(exchange, m.RoutingKey, ""), m.RoutingKey, m.MessageId, m.CorrelationId, len(m.Body))
	if m.Delay > 0 {
		attrs = append(attrs, delayKey.Float64(m.Delay.Seconds()))
	}
	return attrs
}

func processAttributes(start pubsub.ProcessStart) []attribute.KeyValue {
	d := start.Delivery
	return append(
		messageAttributes(destination(d.Exchange, d.RoutingKey, start.Queue), d.RoutingKey, d.MessageId, d.CorrelationId, len(d.Body)),
		semconv.RabbitMQMessageDeliveryTagKey.Int64(int64(d.DeliveryTag)),
		attemptsKey.Int(start.Attempts),
		redeliveredKey.Bool(d.Redelivered),
	)
}
