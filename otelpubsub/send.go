package otelpubsub

import (
	"cmp"
	"context"
	"errors"

	"go.opentelemetry.io/otel/trace"

	"github.com/pubsub/pubsub"
)

// PublishStart starts a send span, and writes it into the message's headers. Its
// parent is the span in ctx, or failing that the one that the headers name already.
func (in *Instrumentation) PublishStart(ctx context.Context, start pubsub.PublishStart) context.Context {
	msg := &start.Message
	r := in.routes.get(routeKey{send, start.Source, cmp.Or(start.Exchange, defaultExchange)})
	carried, origin := in.extract(ctx, msg.Headers)
	if !trace.SpanContextFromContext(ctx).IsValid() {
		ctx = carried
	}
	ctx, span := in.tracer.Start(ctx, r.spanName, r.spanOptions...)
	if span.IsRecording() {
		span.SetAttributes(sendAttributes(start.Exchange, msg)...)
		if origin.IsValid() {
			span.AddLink(trace.Link{SpanContext: origin})
		}
	}
	in.Inject(ctx, msg.Headers)
	return in.begin(ctx, span, r.series)
}

// PublishEnd ends the send span.
func (in *Instrumentation) PublishEnd(ctx context.Context, end pubsub.PublishEnd) {
	op, started := ctx.Value(in).(*operation)
	if !started {
		return
	}
	r := result{errorType: sendErrorType(end.Err)}
	// The conventions count only what has left the client.
	if r.errorType != errorNotSent && r.errorType != errorInvalid {
		in.metrics.sent.Add(op, 1, op.series.labelsFor(r).add...)
	}
	op.end(in.metrics.sendDuration, r, end.Err)
}

func sendErrorType(err error) errorType {
	switch {
	case err == nil:
		return ""
	case errors.Is(err, pubsub.ErrUnconfirmed): // first, since it can come with the next two
		return errorUnconfirmed
	case errors.Is(err, pubsub.ErrUnroutable):
		return errorUnroutable
	case errors.Is(err, pubsub.ErrRefused):
		return errorRefused
	case errors.Is(err, pubsub.ErrInvalidMessage):
		return errorInvalid
	case errors.Is(err, pubsub.ErrNotSent):
		return errorNotSent
	}
	return other
}
