package otelpubsub

import (
	"context"
	"errors"
	"slices"
	"strings"

	"go.opentelemetry.io/otel/trace"

	"github.com/pubsub/pubsub"
)

// ProcessStart starts a process span, from the trace context in the delivery's headers.
func (in *Instrumentation) ProcessStart(ctx context.Context, start pubsub.ProcessStart) context.Context {
	queue := start.Queue
	if strings.HasPrefix(queue, generatedPrefix) {
		queue = anonymousQueue // it has a new name after each reconnect
	}
	r := in.routes.get(routeKey{process, start.Source, queue})
	ctx, sender := in.extract(ctx, start.Delivery.Headers)
	link, options := trace.Link{SpanContext: sender}, r.spanOptions
	if in.linkOnly && sender.IsValid() {
		// With no parent, the link is all that a sampler can learn of the sender.
		options = append(slices.Clip(options), trace.WithNewRoot(), trace.WithLinks(link))
	}
	ctx, span := in.tracer.Start(ctx, r.spanName, options...)
	if span.IsRecording() {
		span.SetAttributes(processAttributes(start)...)
		if !in.linkOnly && sender.IsValid() {
			span.AddLink(link)
		}
	}
	in.metrics.consumed.Add(ctx, 1, r.series.labels.add...)
	return in.begin(ctx, span, r.series)
}

// ProcessEnd ends the process span.
func (in *Instrumentation) ProcessEnd(ctx context.Context, end pubsub.ProcessEnd) {
	op, started := ctx.Value(in).(*operation)
	if !started {
		return
	}
	cause := end.Err
	switch end.Outcome {
	case pubsub.OutcomeRetry:
		op.series.retries.Add(1)
	case pubsub.OutcomeDeadLetter:
		op.series.deadLetters.Add(1)
	case pubsub.OutcomeStale:
		cause = pubsub.ErrStaleDelivery
	}
	op.end(in.metrics.processDuration, result{end.Outcome, processErrorType(end)}, cause)
}

func processErrorType(end pubsub.ProcessEnd) errorType {
	switch end.Outcome {
	case pubsub.OutcomeAck, pubsub.OutcomeRequeue, pubsub.OutcomePostpone:
		return ""
	case pubsub.OutcomeStale:
		return errorStale
	}
	if errors.Is(end.Err, context.DeadlineExceeded) {
		return errorTimeout
	}
	return errorRejected
}
