// Package otelpubsub reports what package pubsub does to OpenTelemetry: a span for
// each message sent or processed, the trace context in its headers, and metrics.
//
// It follows version 1.45.0 of the semantic conventions for RabbitMQ. Make one
// Instrumentation, and give it to every connection as
// pubsub.ConnectionOptions.Instrumentation.
package otelpubsub

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/pubsub/pubsub"
)

// ScopeName is the instrumentation scope of all spans and metrics.
const ScopeName = "github.com/pubsub/pubsub/otelpubsub"

// Options configures an Instrumentation.
type Options struct {
	// TracerProvider makes the spans. Default otel.GetTracerProvider().
	TracerProvider trace.TracerProvider
	// MeterProvider takes the metrics. Default otel.GetMeterProvider().
	MeterProvider metric.MeterProvider
	// Propagator writes and reads a message's trace headers. Default
	// otel.GetTextMapPropagator(), which carries nothing until the program sets it.
	Propagator propagation.TextMapPropagator
	// LinkOnly starts a new trace for each delivery, with a link to the send span.
	// Default false: the process span is the send span's child, and links to it too.
	LinkOnly bool
}

// Instrumentation implements pubsub.Instrumentation. It is safe for concurrent use,
// and any number of connections can share it if their names differ.
type Instrumentation struct {
	tracer     trace.Tracer
	propagator propagation.TextMapPropagator
	linkOnly   bool

	metrics     metrics
	callback    metric.Registration
	routes      routes
	connections connections
}

var _ pubsub.Instrumentation = (*Instrumentation)(nil)

// New returns an Instrumentation. It changes no global state, and fails only if the
// meter provider refuses an instrument.
func New(opts Options) (*Instrumentation, error) {
	tracers, meters := cmp.Or(opts.TracerProvider, otel.GetTracerProvider()), cmp.Or(opts.MeterProvider, otel.GetMeterProvider())
	in := &Instrumentation{
		tracer:      tracers.Tracer(ScopeName, trace.WithSchemaURL(semconv.SchemaURL)),
		propagator:  cmp.Or(opts.Propagator, otel.GetTextMapPropagator()),
		linkOnly:    opts.LinkOnly,
		routes:      routes{known: map[routeKey]*route{}},
		connections: connections{byName: map[string]connection{}},
	}
	meter := meters.Meter(ScopeName, metric.WithSchemaURL(semconv.SchemaURL))
	observed, err := in.metrics.create(meter)
	if err == nil {
		in.callback, err = meter.RegisterCallback(in.observe, observed...)
	}
	if err != nil {
		return nil, fmt.Errorf("otelpubsub: create the metrics: %w", err)
	}
	return in, nil
}

// Close ends the pubsub.* metrics, so that the meter provider lets go of the
// Instrumentation. One that lasts as long as its provider needs no closing.
func (in *Instrumentation) Close() error { return in.callback.Unregister() }

func (in *Instrumentation) observe(_ context.Context, o metric.Observer) error {
	in.routes.observe(o, &in.metrics)
	in.connections.observe(o, &in.metrics)
	return nil
}

// operation is the context of one send or one delivery, from its start to its end.
type operation struct {
	context.Context
	owner  *Instrumentation // its key
	span   trace.Span
	series *series
	began  time.Time
}

func (op *operation) Value(key any) any {
	if key == any(op.owner) {
		return op
	}
	return op.Context.Value(key)
}

func (in *Instrumentation) begin(ctx context.Context, span trace.Span, s *series) *operation {
	s.open.Add(1)
	return &operation{Context: ctx, owner: in, span: span, series: s, began: time.Now()}
}

// end records an operation's duration and ends its span.
func (op *operation) end(duration metric.Float64Histogram, r result, cause error) {
	duration.Record(op, time.Since(op.began).Seconds(), op.series.labelsFor(r).record...)
	op.series.open.Add(-1)
	if op.span.IsRecording() {
		r.describe(op.span, cause)
	}
	op.span.End()
}
