package otelpubsub

import (
	"errors"

	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/semconv/v1.45.0/messagingconv"
)

// metrics holds the instruments.
type metrics struct {
	sent, consumed                metric.Int64Counter
	sendDuration, processDuration metric.Float64Histogram

	inFlight, unsettled, up, blocked metric.Int64ObservableUpDownCounter
	retries, deadLetters, reconnects metric.Int64ObservableCounter
	blockedTime                      metric.Float64ObservableCounter
}

// create makes the instruments, and returns those that a callback has to observe.
func (m *metrics) create(meter metric.Meter) ([]metric.Observable, error) {
	// The SDK's own buckets suit milliseconds. These are the conventions', in seconds.
	buckets := metric.WithExplicitBucketBoundaries(0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
	sent, sentErr := messagingconv.NewClientSentMessages(meter)
	consumed, consumedErr := messagingconv.NewClientConsumedMessages(meter)
	sending, sendingErr := messagingconv.NewClientOperationDuration(meter, buckets)
	processing, processingErr := messagingconv.NewProcessDuration(meter, buckets)
	m.sent, m.consumed, m.sendDuration, m.processDuration = sent.Inst(), consumed.Inst(), sending.Inst(), processing.Inst()

	errs := []error{sentErr, consumedErr, sendingErr, processingErr}
	var observed []metric.Observable
	note := func(instrument metric.Observable, err error) {
		observed, errs = append(observed, instrument), append(errs, err)
	}
	level := func(name, unit, description string) metric.Int64ObservableUpDownCounter {
		instrument, err := meter.Int64ObservableUpDownCounter(name, metric.WithUnit(unit), metric.WithDescription(description))
		note(instrument, err)
		return instrument
	}
	total := func(name, unit, description string) metric.Int64ObservableCounter {
		instrument, err := meter.Int64ObservableCounter(name, metric.WithUnit(unit), metric.WithDescription(description))
		note(instrument, err)
		return instrument
	}
	m.inFlight = level("pubsub.producer.in_flight", "{message}", "Publishes that have no result yet.")
	m.unsettled = level("pubsub.consumer.unsettled", "{message}", "Deliveries that the application has and has not settled.")
	m.retries = total("pubsub.consumer.retries", "{message}", "Deliveries that were settled with a retry.")
	m.deadLetters = total("pubsub.consumer.dead_letters", "{message}", "Deliveries that were settled as dead letters.")
	m.up = level("pubsub.connection.up", "{connection}", "1 while every socket is connected, otherwise 0.")
	m.blocked = level("pubsub.connection.blocked", "{connection}", "1 while a broker alarm blocks publishing, otherwise 0.")
	m.reconnects = total("pubsub.connection.reconnects", "{reconnect}", "Times that the connection came back after a loss.")
	var err error
	m.blockedTime, err = meter.Float64ObservableCounter("pubsub.connection.blocked_time",
		metric.WithUnit("s"), metric.WithDescription("Time for which broker alarms have blocked publishing."))
	note(m.blockedTime, err)
	return observed, errors.Join(errs...)
}
