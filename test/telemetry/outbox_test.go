// Package telemetry_test follows a trace through the outbox, on a real database and broker.
package telemetry_test

import (
	"context"
	"testing"
	"time"

	"go.opentelemetry.io/otel/baggage"
	"go.opentelemetry.io/otel/propagation"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/otelpubsub"
	"github.com/pubsub/pubsub/outbox"
	"github.com/pubsub/pubsub/test/internal/testdb"
)

func TestMain(m *testing.M) { testdb.Main(m) }

func TestEachRowOfARelayedBatchContinuesItsOwnTrace(t *testing.T) {
	r, db := testkit.New(t), testdb.Postgres.Open(t)
	recorder := tracetest.NewSpanRecorder()
	tracers := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder))
	telemetry, err := otelpubsub.New(otelpubsub.Options{
		TracerProvider: tracers,
		Propagator:     propagation.NewCompositeTextMapPropagator(propagation.TraceContext{}, propagation.Baggage{}),
	})
	r.Must(err)
	box, err := outbox.New(db, outbox.Options{Dialect: outbox.Postgres, Table: testdb.Name(), Inject: telemetry.Inject})
	r.Must(err)
	r.Must(box.CreateTable(r.Ctx()))
	add := func(ctx context.Context, body string) {
		tx, err := db.BeginTx(ctx, nil)
		r.Must(err)
		r.Must(box.Add(ctx, tx, testkit.Text("k", body)))
		r.Must(tx.Commit())
	}

	var requests []trace.SpanContext
	bags := []string{"tenant=a", "tenant=b", ""}
	for _, text := range bags[:2] {
		bag, err := baggage.Parse(text)
		r.Must(err)
		ctx, request := tracers.Tracer("test").Start(baggage.ContextWithBaggage(r.Ctx(), bag), "request")
		add(ctx, text)
		request.End()
		requests = append(requests, request.SpanContext())
	}
	add(r.Ctx(), "")
	requests = append(requests, trace.SpanContext{}) // added outside any trace

	producer, consumer := r.Pair(r.ConnectWith(pubsub.ConnectionOptions{Instrumentation: telemetry}), pubsub.ConsumerOptions{})
	relay, err := box.NewRelay(producer, outbox.RelayOptions{PollInterval: 10 * time.Millisecond})
	r.Must(err)
	ctx, stop := context.WithCancel(r.Ctx())
	done := testkit.Go(func() error { return relay.Run(ctx) })
	var processes []trace.SpanContext
	for _, bag := range bags {
		d := r.Next(consumer)
		testkit.Equal(t, "body", string(d.Body), bag)
		testkit.Equal(t, "baggage", baggage.FromContext(d.Context()).String(), bag)
		processes = append(processes, trace.SpanContextFromContext(d.Context()))
		r.Must(d.Ack(false))
	}
	testkit.Eventually(t, "the relay's confirms", func() bool { return relay.Stats().Published == 3 })
	stop()
	r.Must(testkit.Receive(t, done))

	spans := map[trace.SpanID]sdktrace.ReadOnlySpan{}
	for _, span := range recorder.Ended() {
		spans[span.SpanContext().SpanID()] = span
	}
	testkit.Equal(t, "spans", len(spans), 2+3+3)
	for i, request := range requests {
		send := spans[spans[processes[i].SpanID()].Parent().SpanID()]
		testkit.Equal(t, "the process span's parent", send.Name(), "send "+r.Exchange)
		testkit.Equal(t, "the send span's parent", send.Parent().SpanID(), request.SpanID())
		testkit.Equal(t, "in the request's trace", processes[i].TraceID() == request.TraceID(), request.IsValid())
	}
}
