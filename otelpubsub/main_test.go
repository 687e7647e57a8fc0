package otelpubsub_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/propagation"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/otelpubsub"
	"github.com/pubsub/pubsub/pubsubtest"
)

func TestMain(m *testing.M) { pubsubtest.Main(m) }

var (
	errBoom = errors.New("boom")
	w3c     = propagation.NewCompositeTextMapPropagator(propagation.TraceContext{}, propagation.Baggage{})
)

// sdk is an Instrumentation on the real SDK, and what that has collected.
type sdk struct {
	t      *testing.T
	in     *otelpubsub.Instrumentation
	tracer trace.Tracer
	spans  *tracetest.SpanRecorder
	reader *sdkmetric.ManualReader
}

func newSDK(t *testing.T, opts otelpubsub.Options) *sdk {
	t.Helper()
	s := &sdk{t: t, spans: tracetest.NewSpanRecorder(), reader: sdkmetric.NewManualReader()}
	opts.TracerProvider = sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(s.spans))
	opts.MeterProvider = sdkmetric.NewMeterProvider(sdkmetric.WithReader(s.reader), sdkmetric.WithCardinalityLimit(0))
	opts.Propagator = w3c
	var err error
	if s.in, err = otelpubsub.New(opts); err != nil {
		t.Fatal(err)
	}
	s.tracer = opts.TracerProvider.Tracer("test")
	return s
}

// rig is an sdk and a broker.
type rig struct {
	*testkit.Rig
	*sdk
}

func newRig(t *testing.T) rig {
	t.Parallel()
	return rig{testkit.New(t), newSDK(t, otelpubsub.Options{})}
}

func (r rig) connect() *pubsub.Connection {
	return r.ConnectWith(pubsub.ConnectionOptions{Instrumentation: r.in})
}

func (r rig) proxied() (*pubsub.Connection, *pubsubtest.Proxy) {
	proxy := pubsubtest.NewProxy(r.T, r.URI)
	return r.ConnectWith(pubsub.ConnectionOptions{URI: proxy.URI(), Instrumentation: r.in}), proxy
}

// background runs a Handle or HandleBatch until the test ends.
func (r rig) background(run func(context.Context) error) {
	done := testkit.Go(func() error { return run(r.t.Context()) })
	r.t.Cleanup(func() { r.Must(<-done) })
}

type span = sdktrace.ReadOnlySpan

// ended waits for exactly n spans of a kind, and returns them in the order of their starts.
func (s *sdk) ended(kind trace.SpanKind, n int) (spans []span) {
	s.t.Helper()
	testkit.Eventually(s.t, fmt.Sprintf("%d %v spans", n, kind), func() bool {
		spans = slices.DeleteFunc(s.spans.Ended(), func(sp span) bool { return sp.SpanKind() != kind })
		return len(spans) >= n
	})
	testkit.Equal(s.t, kind.String()+" spans", len(spans), n)
	slices.SortStableFunc(spans, func(a, b span) int { return a.StartTime().Compare(b.StartTime()) })
	return spans
}

func (s *sdk) sends(n int) []span     { s.t.Helper(); return s.ended(trace.SpanKindProducer, n) }
func (s *sdk) processes(n int) []span { s.t.Helper(); return s.ended(trace.SpanKindConsumer, n) }

type attrs = map[string]string

func attrsOf(kvs []attribute.KeyValue) attrs {
	all := attrs{}
	for _, kv := range kvs {
		all[string(kv.Key)] = fmt.Sprint(kv.Value.AsInterface())
	}
	return all
}

// has checks some of a span's attributes. An empty value means that there is none.
func (s *sdk) has(sp span, want attrs) {
	s.t.Helper()
	got := attrsOf(sp.Attributes())
	for key, value := range want {
		testkit.Equal(s.t, sp.Name()+": "+key, got[key], value)
	}
}

func (s *sdk) childOf(child span, parent trace.SpanContext) {
	s.t.Helper()
	testkit.Equal(s.t, child.Name()+": trace", child.SpanContext().TraceID(), parent.TraceID())
	testkit.Equal(s.t, child.Name()+": parent", child.Parent().SpanID(), parent.SpanID())
}

func (s *sdk) linksTo(sp span, target trace.SpanContext) {
	s.t.Helper()
	testkit.Equal(s.t, sp.Name()+": links", len(sp.Links()), 1)
	testkit.Equal(s.t, sp.Name()+": link", sp.Links()[0].SpanContext.SpanID(), target.SpanID())
}

// point is a data point. A histogram's value is its count.
type point struct {
	labels     attrs
	value, sum float64
}

func (s *sdk) collect() map[string][]point {
	s.t.Helper()
	var collected metricdata.ResourceMetrics
	if err := s.reader.Collect(context.Background(), &collected); err != nil {
		s.t.Fatal(err)
	}
	points := map[string][]point{}
	for _, scope := range collected.ScopeMetrics {
		for _, m := range scope.Metrics {
			add := func(set attribute.Set, value, sum float64) {
				points[m.Name] = append(points[m.Name], point{attrsOf(set.ToSlice()), value, sum})
			}
			switch data := m.Data.(type) {
			case metricdata.Sum[int64]:
				for _, p := range data.DataPoints {
					add(p.Attributes, float64(p.Value), 0)
				}
			case metricdata.Sum[float64]:
				for _, p := range data.DataPoints {
					add(p.Attributes, p.Value, 0)
				}
			case metricdata.Histogram[float64]:
				for _, p := range data.DataPoints {
					add(p.Attributes, float64(p.Count), p.Sum)
				}
			}
		}
	}
	return points
}

// total sums a metric's points that have the labels, each written as key=value.
func (s *sdk) total(name string, labels ...string) (total float64) {
	s.t.Helper()
	for _, p := range s.collect()[name] {
		if !slices.ContainsFunc(labels, func(label string) bool {
			key, value, _ := strings.Cut(label, "=")
			return p.labels[key] != value
		}) {
			total += p.value
		}
	}
	return total
}

func (s *sdk) is(want float64, name string, labels ...string) {
	s.t.Helper()
	testkit.Equal(s.t, fmt.Sprint(name, labels), s.total(name, labels...), want)
}

func (s *sdk) becomes(want float64, name string) {
	s.t.Helper()
	testkit.Eventually(s.t, fmt.Sprint(name, " to be ", want), func() bool { return s.total(name) == want })
}
