package ladder

import (
	"slices"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"
)

// Kind says what a ladder is for. It is part of all the ladder's names.
type Kind string

const (
	// Retry ladders lead back to a consumer's queue.
	Retry Kind = "retry"
	// QueueDelay ladders hold delayed messages for one queue.
	QueueDelay Kind = "delay"
	// ExchangeDelay ladders hold delayed messages for one exchange, which may
	// share its name with a queue.
	ExchangeDelay Kind = "exchangeDelay"
)

const exitSuffix = "due"

var (
	// digitHeaders do not start with "x-", since headers bindings ignore those.
	digitHeaders   = lo.Times(decades, func(i int) string { return "pubsub-wait-" + label(unit(i)) })
	decadeSuffixes = lo.Times(decades, func(i int) string { return "by" + label(unit(i)) })
)

// Prefix returns what the names of a ladder's queues and exchanges start with.
func Prefix(kind Kind, target string) string {
	if strings.HasPrefix(target, "amq.") { // reserved for the broker
		target = "pubsub." + target
	}
	return target + "." + string(kind) + "."
}

// LongestName returns the longest name that a ladder can need.
func LongestName(kind Kind, target string) string {
	return Prefix(kind, target) + decadeSuffixes[decades-1]
}

// Decade names one power of ten of a ladder. Its exchange exists if any of its
// rungs does, and also if the exchange of a higher decade does.
type Decade struct {
	Exchange string
	Rungs    []string
}

// Decades returns every decade that a ladder can have, the shortest first.
func Decades(kind Kind, target string) []Decade {
	prefix := Prefix(kind, target)
	return lo.Times(decades, func(decade int) Decade {
		d := Decade{Exchange: prefix + decadeSuffixes[decade]}
		for digit := 1; digit <= 9 && (rung{decade, digit}).ttl() <= MaxDelay; digit++ {
			d.Rungs = append(d.Rungs, prefix+label(rung{decade, digit}.ttl()))
		}
		return d
	})
}

// IsExchange reports whether name is that of an exchange in some ladder.
func IsExchange(name string) bool {
	dot := strings.LastIndexByte(name, '.')
	if suffix := name[dot+1:]; dot < 0 || suffix != exitSuffix && !slices.Contains(decadeSuffixes, suffix) {
		return false
	}
	switch Kind(name[strings.LastIndexByte(name[:dot], '.')+1 : dot]) {
	case Retry, QueueDelay, ExchangeDelay:
		return true
	}
	return false
}

// IsHeader reports whether name is one of the headers that ladders route on.
func IsHeader(name string) bool {
	return strings.HasPrefix(name, "pubsub-wait-") && slices.Contains(digitHeaders, name)
}

// Mark adds the headers that route a message along the path.
func (p Path) Mark(headers amqp.Table) {
	for r := range rungs(p.delay) {
		headers[digitHeaders[r.decade]] = int32(r.digit)
	}
}

// Growth returns an upper bound on the bytes that Mark and the broker add to
// the headers of a message with that routing key on its way along the path.
func (p Path) Growth(key string) int {
	name := len(p.ladder.exchanges[decades])
	growth := 256 + 4*name // x-first-death-*, x-last-death-* and x-delivery-count
	for range rungs(p.delay) {
		growth += 160 + 2*name + len(key) // the digit, and an entry in x-death
	}
	return growth
}
