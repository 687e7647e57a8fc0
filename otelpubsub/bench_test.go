package otelpubsub_test

import (
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	metricnoop "go.opentelemetry.io/otel/metric/noop"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace/noop"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/otelpubsub"
)

// BenchmarkHooks measures one message's start and end hooks, without an exporter.
func BenchmarkHooks(b *testing.B) {
	meters := func() *sdkmetric.MeterProvider {
		return sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewManualReader()))
	}
	source := pubsub.Source{Connection: "shop", Name: "orders", Addr: "127.0.0.1:5672"}
	for _, setup := range []struct {
		name string
		opts otelpubsub.Options
	}{
		{"noop", otelpubsub.Options{TracerProvider: noop.NewTracerProvider(), MeterProvider: metricnoop.NewMeterProvider()}},
		{"metrics", otelpubsub.Options{TracerProvider: noop.NewTracerProvider(), MeterProvider: meters()}},
		{"unsampled", otelpubsub.Options{TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSampler(sdktrace.NeverSample())), MeterProvider: meters()}},
		{"sampled", otelpubsub.Options{TracerProvider: sdktrace.NewTracerProvider(), MeterProvider: meters()}},
	} {
		setup.opts.Propagator = w3c
		in, err := otelpubsub.New(setup.opts)
		if err != nil {
			b.Fatal(err)
		}
		b.Run("send/"+setup.name, func(b *testing.B) {
			start := pubsub.PublishStart{Source: source, Exchange: "events", Message: pubsub.Message{
				RoutingKey: "order.created", Publishing: amqp.Publishing{MessageId: "m1", Headers: amqp.Table{}},
			}}
			b.ReportAllocs()
			for b.Loop() {
				clear(start.Message.Headers)
				in.PublishEnd(in.PublishStart(b.Context(), start), pubsub.PublishEnd{})
			}
		})
		b.Run("process/"+setup.name, func(b *testing.B) {
			start := pubsub.ProcessStart{Source: source, Queue: "orders", Delivery: &amqp.Delivery{
				Exchange: "events", RoutingKey: "order.created", MessageId: "m1", Headers: amqp.Table{"traceparent": traceparent},
			}}
			b.ReportAllocs()
			for b.Loop() {
				in.ProcessEnd(in.ProcessStart(b.Context(), start), pubsub.ProcessEnd{Outcome: pubsub.OutcomeAck})
			}
		})
	}
}
