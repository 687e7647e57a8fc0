package main

import (
	"bytes"
	"cmp"
	"fmt"
	"regexp"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"
)

// library is what a contender is written with.
type library string

const (
	ours      library = "pubsub"
	driver    library = "amqp091-go"
	grmqLib   library = "grmq"
	watermill library = "watermill"
)

// setUp gets ready for a run, untimed, and returns the work to time.
type setUp func(*run) (work func())

// contender is one way of doing a scenario's work.
type contender struct {
	library library
	variant string
	setUp   setUp
	// reference lines are shown, but no target is measured against them.
	reference bool
}

func entry(l library, variant string, s setUp) contender {
	return contender{library: l, variant: variant, setUp: s}
}

func reference(variant string, s setUp) contender {
	return contender{library: driver, variant: variant, setUp: s, reference: true}
}

func (c contender) String() string { return string(c.library) + ", " + c.variant }

// route is how the contenders reach the broker.
type route int

const (
	direct route = iota
	overTLS
	throughProxy
)

// load is what all the contenders of a scenario have in common. The zero value
// is 256-byte messages, a quorum queue and a prefetch of 512.
type load struct {
	bodySize int
	json     bool // the body is an order, in place of bodySize bytes
	headers  int
	keys     int // how many different CorrelationIds the backlog has
	classic  bool
	prefetch int
	route    route
}

func (l load) prefetchCount() int { return cmp.Or(l.prefetch, 512) }

func (l load) queueType() string {
	return lo.Ternary(l.classic, amqp.QueueTypeClassic, amqp.QueueTypeQuorum)
}

func (l load) message() amqp.Publishing {
	msg := amqp.Publishing{Body: bytes.Repeat([]byte{'x'}, cmp.Or(l.bodySize, 256))}
	if l.json {
		msg.Body = orderJSON
	}
	if l.headers > 0 {
		msg.Headers = amqp.Table{}
		for i := range l.headers {
			msg.Headers[fmt.Sprint("header-", i)] = fmt.Sprint("value-", i)
		}
	}
	return msg
}

// job says what a scenario starts from, and what proves its work done.
type job struct {
	// backlog fills the queue before the clock starts.
	backlog bool
	// drained keeps the clock running until the broker shows the queue empty,
	// since nothing answers an acknowledgement.
	drained bool
	// proof is checked once, as soon as the clock has stopped.
	proof func(*run)
}

var (
	consuming  = job{backlog: true, drained: true}
	publishing = job{proof: func(r *run) { r.expect("messages in the queue", r.held(r.queue), r.n) }}
	passing    = job{drained: true}
)

// storing ends with every message in the queues whose names go on with suffix.
func storing(suffix string) job {
	return job{proof: func(r *run) { r.expect("messages in *"+suffix+"*", r.heldUnder(r.queue+suffix), r.n) }}
}

// moving is consuming, and storing a copy of each message.
func moving(suffix string) job {
	return job{backlog: true, drained: true, proof: storing(suffix).proof}
}

// scenario is one piece of work, and the ways of doing it.
type scenario struct {
	name, title string
	job         job
	load        load
	contenders  []contender
	targets     []target
	// longer multiplies the length of a run, for percentiles and slow handlers.
	longer int
	// most bounds the size of a run. By default, memory does.
	most int
	// ideal is the rate that the handlers allow, if they are the limit.
	ideal float64
	// paced work pauses between messages, so only its latency means anything.
	paced bool
}

func (s scenario) length(base time.Duration) time.Duration {
	return base * time.Duration(max(s.longer, 1))
}

func (s scenario) mostMessages() int {
	const mostBytes = 256 << 20
	return cmp.Or(s.most, min(500_000, mostBytes/len(s.load.message().Body)))
}

func choose(all []scenario, scenarios, contenders *regexp.Regexp) []scenario {
	return lo.FilterMap(all, func(s scenario, _ int) (scenario, bool) {
		s.contenders = lo.Filter(s.contenders, func(c contender, _ int) bool { return contenders.MatchString(c.String()) })
		return s, scenarios.MatchString(s.name) && len(s.contenders) > 0
	})
}
