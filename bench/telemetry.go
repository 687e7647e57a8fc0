package main

import (
	"context"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"go.opentelemetry.io/otel/attribute"
	otelmetric "go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/pubsub/pubsub/otelpubsub"
)

func telemetryScenarios() []scenario {
	return []scenario{
		duel("telemetry/consume", "Consume with spans and metrics", consuming, load{},
			entry(ours, "range", instrumented(ourRange(nil, ourAck))),
			entry(driver, "one loop", driverConsume(1, ackingTraced))),
		duel("telemetry/publish", "Publish with spans and metrics, 64 goroutines", publishing, load{},
			entry(ours, "Publish", instrumented(publishers(64, ourSender))),
			entry(driver, "one channel", publishers(64, driverTracedSender))),
	}
}

// providers records every span and metric, and exports none.
func (r *run) providers() (trace.TracerProvider, otelmetric.MeterProvider) {
	tracers := sdktrace.NewTracerProvider(sdktrace.WithSampler(sdktrace.AlwaysSample()), sdktrace.WithBatcher(tracetest.NewNoopExporter()))
	r.cleanup(func() { _ = tracers.Shutdown(context.Background()) }) // there is nothing to lose
	return tracers, sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewManualReader()))
}

func instrumented(s setUp) setUp {
	return func(r *run) func() {
		tracers, meters := r.providers()
		in, err := otelpubsub.New(otelpubsub.Options{TracerProvider: tracers, MeterProvider: meters, Propagator: propagation.TraceContext{}})
		r.check(err)
		r.instrumentation = in
		return s(r)
	}
}

// tracer returns a function that runs f under a span, and counts and times it.
func (r *run) tracer(operation string, kind trace.SpanKind) func(ctx context.Context, id string, f func(context.Context)) {
	tracers, meters := r.providers()
	count, err := meters.Meter("bench").Int64Counter("messages")
	r.check(err)
	duration, err := meters.Meter("bench").Float64Histogram("duration")
	r.check(err)
	attributes := []attribute.KeyValue{
		attribute.String("messaging.system", "rabbitmq"),
		attribute.String("messaging.operation.name", operation), attribute.String("messaging.operation.type", operation),
		attribute.String("messaging.destination.name", r.queue), attribute.String("messaging.rabbitmq.destination.routing_key", r.queue),
		attribute.String("server.address", "127.0.0.1"), attribute.Int("server.port", 5672),
	}
	tracer, name := tracers.Tracer("bench"), operation+" "+r.queue
	forSpans, forMetrics := trace.WithAttributes(attributes...), otelmetric.WithAttributeSet(attribute.NewSet(attributes...))
	return func(ctx context.Context, id string, f func(context.Context)) {
		start := time.Now()
		ctx, span := tracer.Start(ctx, name, trace.WithSpanKind(kind), forSpans, trace.WithAttributes(attribute.String("messaging.message.id", id)))
		f(ctx)
		span.End()
		count.Add(ctx, 1, forMetrics)
		duration.Record(ctx, time.Since(start).Seconds(), forMetrics)
	}
}

// carrier is a message's headers, for a propagator.
type carrier amqp.Table

func (c carrier) Get(key string) string {
	value, _ := c[key].(string)
	return value
}

func (c carrier) Set(key, value string) { c[key] = value }

// Keys is not used by the W3C propagator.
func (carrier) Keys() []string { return nil }

func ackingTraced(r *run, _ *amqp.Channel) func(amqp.Delivery) error {
	traced := r.tracer("process", trace.SpanKindConsumer)
	return func(d amqp.Delivery) error {
		traced(propagation.TraceContext{}.Extract(r.ctx, carrier(d.Headers)), d.MessageId, func(context.Context) { r.check(d.Ack(false)) })
		return nil
	}
}

func driverTracedSender(r *run) func(int, int) error {
	ch, traced := r.confirming(r.dial()), r.tracer("send", trace.SpanKindProducer)
	return func(int, int) error {
		msg := stamped(r.msg)
		msg.Headers = amqp.Table{}
		traced(r.ctx, msg.MessageId, func(ctx context.Context) {
			propagation.TraceContext{}.Inject(ctx, carrier(msg.Headers))
			ch.send(r.queue, msg)
		})
		return nil
	}
}
