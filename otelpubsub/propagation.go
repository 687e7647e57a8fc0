package otelpubsub

import (
	"context"
	"maps"
	"slices"

	amqp "github.com/rabbitmq/amqp091-go"
	"go.opentelemetry.io/otel/trace"
)

// Inject writes ctx's trace context and baggage into headers, which must not be nil.
// Publishing does this by itself. Inject is for a message that is stored now and
// published later, and fits outbox.Options.Inject: published with a context that has
// no span, the message continues the trace in its headers.
func (in *Instrumentation) Inject(ctx context.Context, headers amqp.Table) {
	if len(headers) > 0 && trace.SpanContextFromContext(ctx).IsValid() {
		// A propagator leaves out empty fields, so a forwarded message would keep
		// another trace's state. Baggage belongs to no one trace.
		for _, field := range in.propagator.Fields() {
			if field != "baggage" {
				delete(headers, field)
			}
		}
	}
	in.propagator.Inject(ctx, carrier(headers))
}

// extract returns ctx with what headers carry, and the span that they name, if any.
func (in *Instrumentation) extract(ctx context.Context, headers amqp.Table) (context.Context, trace.SpanContext) {
	if len(headers) == 0 {
		return ctx, trace.SpanContext{}
	}
	extracted := in.propagator.Extract(ctx, carrier(headers))
	if sender := trace.SpanContextFromContext(extracted); !sender.Equal(trace.SpanContextFromContext(ctx)) {
		return extracted, sender
	}
	return extracted, trace.SpanContext{}
}

// carrier shows a message's headers to a propagator.
type carrier amqp.Table

func (c carrier) Get(key string) string {
	switch value := c[key].(type) {
	case string:
		return value
	case []byte: // as some other clients write text
		return string(value)
	}
	return ""
}

func (c carrier) Set(key, value string) { c[key] = value }

func (c carrier) Keys() []string { return slices.Collect(maps.Keys(c)) }
