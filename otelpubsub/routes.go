package otelpubsub

import (
	"maps"
	"net"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/pubsub/pubsub"
)

// maxRoutes bounds memory and the metrics' cardinality, for a program that makes up
// names as it goes.
const maxRoutes = 1000

// role is what differs between sending and processing.
type role struct {
	operation string // both its name and its type
	kind      trace.SpanKind
	nameKey   attribute.Key
}

var (
	send    = &role{"send", trace.SpanKindProducer, producerKey}
	process = &role{"process", trace.SpanKindConsumer, consumerKey}
)

// routeKey is all that a producer's or a consumer's messages have in common.
type routeKey struct {
	role   *role
	source pubsub.Source
	target string // the exchange or the queue
}

func (k routeKey) attributes() []attribute.KeyValue {
	attrs := []attribute.KeyValue{
		semconv.MessagingSystemNameRabbitMQ,
		semconv.MessagingOperationName(k.role.operation),
		semconv.MessagingOperationTypeKey.String(k.role.operation),
		semconv.MessagingDestinationTemplate(text(k.target)),
	}
	attrs = appendText(attrs, connectionKey, k.source.Connection)
	attrs = appendText(attrs, k.role.nameKey, k.source.Name)
	if host, port, err := net.SplitHostPort(k.source.Addr); err == nil {
		number, _ := strconv.Atoi(port) // the library has dialled it
		attrs = append(attrs, semconv.ServerAddress(text(host)), semconv.ServerPort(number))
	}
	return attrs
}

// route holds what is worked out once for a routeKey.
type route struct {
	spanName    string
	spanOptions []trace.SpanStartOption
	series      *series
}

func newRoute(k routeKey, s *series) *route {
	attrs := appendText(k.attributes(), semconv.MessagingClientIDKey, k.source.Connection)
	if k.role == process && k.target == anonymousQueue {
		attrs = append(attrs, semconv.MessagingDestinationAnonymous(true), semconv.MessagingDestinationTemporary(true))
	}
	return &route{
		spanName:    k.role.operation + " " + text(k.target),
		spanOptions: []trace.SpanStartOption{trace.WithSpanKind(k.role.kind), trace.WithAttributes(attrs...)},
		series:      s,
	}
}

// routes remembers the first maxRoutes routes. Later ones still have spans of their
// own, but share one series for each role.
type routes struct {
	mu    sync.RWMutex // guards known
	known map[routeKey]*route
}

func (rs *routes) get(k routeKey) *route {
	rs.mu.RLock()
	r := rs.known[k]
	rs.mu.RUnlock()
	if r != nil {
		return r
	}
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if rs.known[k] == nil && len(rs.known) >= maxRoutes {
		return newRoute(k, rs.remember(routeKey{role: k.role, target: other}).series)
	}
	return rs.remember(k)
}

// remember needs the lock.
func (rs *routes) remember(k routeKey) *route {
	if rs.known[k] == nil {
		rs.known[k] = newRoute(k, newSeries(k))
	}
	return rs.known[k]
}

func (rs *routes) observe(o metric.Observer, m *metrics) {
	rs.mu.RLock()
	known := slices.Collect(maps.Values(rs.known))
	rs.mu.RUnlock()
	for _, r := range known {
		r.series.observe(o, m)
	}
}

// labels is an attribute set in the forms that instruments take without allocating.
type labels struct {
	set    attribute.Set
	add    []metric.AddOption
	record []metric.RecordOption
}

func newLabels(attrs []attribute.KeyValue) *labels {
	set := attribute.NewSet(attrs...)
	option := metric.WithAttributeSet(set)
	return &labels{set, []metric.AddOption{option}, []metric.RecordOption{option}}
}

// series is a route's part of the metrics. Its counts are read when metrics are
// collected, which is cheaper than an instrument call for each message.
type series struct {
	role    *role
	labels  *labels
	results sync.Map // result to *labels; there are only a few

	open, retries, deadLetters atomic.Int64
}

func newSeries(k routeKey) *series { return &series{role: k.role, labels: newLabels(k.attributes())} }

func (s *series) labelsFor(r result) *labels {
	if r == (result{}) {
		return s.labels
	}
	found, ok := s.results.Load(r)
	if !ok {
		found, _ = s.results.LoadOrStore(r, newLabels(append(s.labels.set.ToSlice(), r.attributes()...)))
	}
	return found.(*labels)
}

func (s *series) observe(o metric.Observer, m *metrics) {
	with := metric.WithAttributeSet(s.labels.set)
	if s.role == send {
		o.ObserveInt64(m.inFlight, s.open.Load(), with)
		return
	}
	o.ObserveInt64(m.unsettled, s.open.Load(), with)
	o.ObserveInt64(m.retries, s.retries.Load(), with)
	o.ObserveInt64(m.deadLetters, s.deadLetters.Load(), with)
}
