package otelpubsub_test

import (
	"context"
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"go.opentelemetry.io/otel/baggage"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/otelpubsub"
)

const traceparent = "00-11111111111111111111111111111111-2222222222222222-01"

var remote = trace.SpanContextFromContext(w3c.Extract(context.Background(), propagation.MapCarrier{"traceparent": traceparent}))

// send passes a message through the publish hooks, which add to headers.
func send(ctx context.Context, in pubsub.Instrumentation, exchange string, headers amqp.Table) {
	start := pubsub.PublishStart{Exchange: exchange, Message: pubsub.Message{Publishing: amqp.Publishing{Headers: headers}}}
	in.PublishEnd(in.PublishStart(ctx, start), pubsub.PublishEnd{})
}

// process passes a delivery through the process hooks, and returns its context.
func process(in pubsub.Instrumentation, headers amqp.Table) context.Context {
	ctx := in.ProcessStart(context.Background(), pubsub.ProcessStart{Queue: "q", Delivery: &amqp.Delivery{Headers: headers}})
	in.ProcessEnd(ctx, pubsub.ProcessEnd{Outcome: pubsub.OutcomeAck})
	return ctx
}

func TestAStoredMessageContinuesItsTrace(t *testing.T) {
	s := newSDK(t, otelpubsub.Options{})
	ctx := w3c.Extract(t.Context(), propagation.MapCarrier{"traceparent": traceparent, "tracestate": "v=1", "baggage": "tenant=a"})
	headers := amqp.Table{}
	s.in.Inject(ctx, headers)
	send(t.Context(), s.in, "x", headers)
	delivered := process(s.in, headers)

	s.childOf(s.sends(1)[0], remote)
	s.childOf(s.processes(1)[0], s.sends(1)[0].SpanContext())
	testkit.Equal(t, "baggage", baggage.FromContext(delivered).String(), "tenant=a")
	testkit.Equal(t, "state", trace.SpanContextFromContext(delivered).TraceState().String(), "v=1")
}

func TestAForwardedMessageJoinsTheCallersTraceAndLinksToItsOwn(t *testing.T) {
	s := newSDK(t, otelpubsub.Options{})
	ctx, caller := s.tracer.Start(t.Context(), "caller")
	headers := amqp.Table{"traceparent": traceparent, "tracestate": "v=1", "baggage": "tenant=a", "own": "x"}
	send(ctx, s.in, "x", headers)
	sp := s.sends(1)[0]
	s.childOf(sp, caller.SpanContext())
	s.linksTo(sp, remote)
	testkit.Equal(t, "headers", headers, amqp.Table{
		"traceparent": "00-" + sp.SpanContext().TraceID().String() + "-" + sp.SpanContext().SpanID().String() + "-01",
		"baggage":     "tenant=a", "own": "x",
	})

	send(ctx, s.in, "x", amqp.Table{"own": "x"})
	testkit.Equal(t, "links without trace headers", len(s.sends(2)[1].Links()), 0)
}

func TestLinkOnlyStartsANewTrace(t *testing.T) {
	s := newSDK(t, otelpubsub.Options{LinkOnly: true})
	ctx := process(s.in, amqp.Table{"traceparent": traceparent, "baggage": "tenant=a"})
	sp := s.processes(1)[0]
	testkit.Equal(t, "has a parent", sp.Parent().IsValid(), false)
	s.linksTo(sp, remote)
	testkit.Equal(t, "baggage", baggage.FromContext(ctx).String(), "tenant=a")
}

func TestATraceHeaderCanBeBytes(t *testing.T) {
	s := newSDK(t, otelpubsub.Options{})
	process(s.in, amqp.Table{"traceparent": []byte(traceparent)})
	s.childOf(s.processes(1)[0], remote)
}

func TestAMissingOrBrokenTraceHeaderStartsANewTrace(t *testing.T) {
	s := newSDK(t, otelpubsub.Options{})
	cases := []amqp.Table{nil, {"traceparent": nil}, {"traceparent": 7}, {"traceparent": "00-\xff"}, {"traceparent": amqp.Table{}}}
	for _, headers := range cases {
		process(s.in, headers)
	}
	for _, sp := range s.processes(len(cases)) {
		testkit.Equal(t, "has a parent or link", sp.Parent().IsValid() || len(sp.Links()) > 0, false)
	}
}

func TestAnUnsampledTraceTravelsAndIsStillCounted(t *testing.T) {
	s := newSDK(t, otelpubsub.Options{})
	headers := amqp.Table{"traceparent": strings.TrimSuffix(traceparent, "1") + "0"}
	send(t.Context(), s.in, "x", headers)
	testkit.Equal(t, "trace", trace.SpanContextFromContext(process(s.in, headers)).TraceID(), remote.TraceID())
	testkit.Equal(t, "spans", len(s.spans.Started()), 0)
	s.is(1, "messaging.client.sent.messages")
	s.is(1, "messaging.process.duration")
}

func TestAProgramWithoutTracingPassesTheTraceOn(t *testing.T) {
	in, err := otelpubsub.New(otelpubsub.Options{TracerProvider: noop.NewTracerProvider(), Propagator: w3c})
	if err != nil {
		t.Fatal(err)
	}
	headers := amqp.Table{}
	send(process(in, amqp.Table{"traceparent": traceparent}), in, "x", headers)
	testkit.Equal(t, "headers", headers, amqp.Table{"traceparent": traceparent})
}
