package otelpubsub_test

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"testing"
	"unicode/utf8"

	amqp "github.com/rabbitmq/amqp091-go"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"
	metricnoop "go.opentelemetry.io/otel/metric/noop"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/otelpubsub"
)

func TestTheGlobalsAreOnlyDefaults(t *testing.T) {
	global := &sdk{t: t, spans: tracetest.NewSpanRecorder(), reader: sdkmetric.NewManualReader()}
	tracers := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(global.spans))
	meters := sdkmetric.NewMeterProvider(sdkmetric.WithReader(global.reader))
	otel.SetTracerProvider(tracers)
	otel.SetMeterProvider(meters)
	otel.SetTextMapPropagator(w3c)

	send(t.Context(), newSDK(t, otelpubsub.Options{}).in, "own", amqp.Table{})
	testkit.Equal(t, "the globals are as they were", otel.GetTracerProvider() == tracers && otel.GetMeterProvider() == meters, true)

	in, err := otelpubsub.New(otelpubsub.Options{})
	if err != nil {
		t.Fatal(err)
	}
	headers := amqp.Table{}
	send(t.Context(), in, "default", headers)
	testkit.Equal(t, "span", global.sends(1)[0].Name(), "send default")
	testkit.Equal(t, "has a traceparent", headers["traceparent"] != nil, true)
	global.is(1, "messaging.client.sent.messages", "messaging.destination.template=default")
	global.is(0, "messaging.client.sent.messages", "messaging.destination.template=own")
}

type refusingProvider struct{ metricnoop.MeterProvider }

func (refusingProvider) Meter(string, ...metric.MeterOption) metric.Meter { return refusingMeter{} }

type refusingMeter struct{ metricnoop.Meter }

func (refusingMeter) Int64Counter(string, ...metric.Int64CounterOption) (metric.Int64Counter, error) {
	return nil, errBoom
}

func TestARefusedInstrumentIsAnError(t *testing.T) {
	_, err := otelpubsub.New(otelpubsub.Options{MeterProvider: refusingProvider{}})
	testkit.ErrorIs(t, err, errBoom)
}

func TestCloseEndsTheObservedMetrics(t *testing.T) {
	s := newSDK(t, otelpubsub.Options{})
	s.in.ConnectionEvent(pubsub.Event{Kind: pubsub.EventConnected})
	s.is(1, "pubsub.connection.up")
	testkit.Equal(t, "error", errors.Join(s.in.Close(), s.in.Close()), nil)
	testkit.Equal(t, "metrics", len(s.collect()), 0)
}

func TestMadeUpNamesCannotGrowTheMetricsWithoutBound(t *testing.T) {
	s := newSDK(t, otelpubsub.Options{})
	var senders sync.WaitGroup
	for range 4 {
		senders.Go(func() {
			for i := range 1100 {
				send(t.Context(), s.in, "x"+strconv.Itoa(i), amqp.Table{})
			}
		})
	}
	s.collect() // beside the senders, for the race detector
	senders.Wait()
	for name, points := range s.collect() {
		testkit.Equal(t, "series of "+name, len(points), 1001)
	}
	s.is(4400, "messaging.client.sent.messages")
	s.is(400, "messaging.client.sent.messages", "messaging.destination.template=_OTHER")
	s.is(0, "pubsub.producer.in_flight")
	testkit.Equal(t, "the last span", s.sends(4400)[4399].Name(), "send x1099")
}

func TestExportedTextIsShortAndValid(t *testing.T) {
	s := newSDK(t, otelpubsub.Options{})
	const bad = "a\xff"
	ctx := s.in.ProcessStart(t.Context(), pubsub.ProcessStart{
		Source: pubsub.Source{Connection: bad, Name: bad}, Queue: bad,
		Delivery: &amqp.Delivery{Exchange: bad, RoutingKey: bad, MessageId: bad, CorrelationId: bad},
	})
	s.in.ProcessEnd(ctx, pubsub.ProcessEnd{Outcome: pubsub.OutcomeRetry, Err: errors.New(bad + strings.Repeat("é", 1<<20))})
	s.in.ConnectionEvent(pubsub.Event{Kind: pubsub.EventConnected, Connection: bad})
	sp := s.processes(1)[0]
	testkit.Equal(t, "the cause's length", utf8.RuneCountInString(sp.Status().Description), 1024)
	testkit.Equal(t, "valid", utf8.ValidString(fmt.Sprint(sp.Name(), attrsOf(sp.Attributes()), sp.Status(), s.collect())), true)
	s.has(sp, attrs{"messaging.message.id": "a\uFFFD"})
}

func TestADestinationLeavesOutWhatIsEmptyOrRepeated(t *testing.T) {
	s := newSDK(t, otelpubsub.Options{})
	for i, test := range []struct{ exchange, key, sent, processed string }{
		{"x", "k", "x:k", "x:k:q"},
		{"x", "", "x", "x:q"},
		{"x", "q", "x:q", "x:q"},
		{"", "q", "q", "q"},
		{"", "", "amq.default", "q"},
	} {
		ctx := s.in.PublishStart(t.Context(), pubsub.PublishStart{
			Exchange: test.exchange, Message: pubsub.Message{RoutingKey: test.key, Publishing: amqp.Publishing{Headers: amqp.Table{}}},
		})
		s.in.PublishEnd(ctx, pubsub.PublishEnd{})
		ctx = s.in.ProcessStart(t.Context(), pubsub.ProcessStart{Queue: "q", Delivery: &amqp.Delivery{Exchange: test.exchange, RoutingKey: test.key}})
		s.in.ProcessEnd(ctx, pubsub.ProcessEnd{Outcome: pubsub.OutcomeAck})
		s.has(s.sends(i + 1)[i], attrs{"messaging.destination.name": test.sent})
		s.has(s.processes(i + 1)[i], attrs{"messaging.destination.name": test.processed})
	}
}
