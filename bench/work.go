package main

import (
	"encoding/json"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"
)

// window is this library's default for messages in flight.
const window = 2048

// sender connects, and returns a call that publishes the run's message to its
// queue and waits for the confirm.
type sender func(*run) func(goroutine, i int) error

// listener subscribes. It calls arrived for each message, and then acknowledges it.
type listener func(r *run, arrived func())

func publishers(goroutines int, s sender) setUp {
	return func(r *run) func() { return r.calls(goroutines, s(r)) }
}

// idle times the way from a publish call to the consumer, with a pause before
// each message for the last one's acknowledgement to be dealt with.
func idle(s sender, listen listener) setUp {
	return func(r *run) func() {
		send, arrivals := s(r), make(chan time.Time, r.n+1)
		listen(r, func() { arrivals <- time.Now() })
		r.check(send(0, 0)) // some subscribe in the background
		receive(r, arrivals)
		r.latencies = make([]time.Duration, r.n)
		return func() {
			for i := range r.n {
				time.Sleep(time.Millisecond)
				start := time.Now()
				r.check(send(0, i))
				r.latencies[i] = receive(r, arrivals).Sub(start)
			}
		}
	}
}

// inFlight starts n operations, and finishes the oldest whenever limit are under way.
func inFlight[T any](n, limit int, start func() T, finish func(T)) {
	ring := make([]T, limit)
	for i := range n + limit {
		if i >= limit {
			finish(ring[i%limit])
		}
		if i < n {
			ring[i%limit] = start()
		}
	}
}

// idLength is that of this library's ids.
const idLength = 22

var (
	lastID  atomic.Uint64
	blankID = strings.Repeat("0", idLength)
)

// newID is cheaper than any id that is unique across processes, in the peers' favour.
func newID() string {
	var buf [2 * idLength]byte
	id := strconv.AppendUint(append(buf[:0], blankID...), lastID.Add(1), 36)
	return string(id[len(id)-idLength:])
}

// stamped gives a peer's message the properties that this library fills in.
func stamped(msg amqp.Publishing) amqp.Publishing {
	msg.DeliveryMode, msg.MessageId, msg.Timestamp = amqp.Persistent, newID(), time.Now()
	return msg
}

// task is an application's work on a message, the same for every contender.
type task func(body []byte) error

func nothing([]byte) error { return nil }

const handlerTime = 10 * time.Millisecond

func sleeping([]byte) error {
	time.Sleep(handlerTime)
	return nil
}

type order struct {
	ID       int       `json:"id"`
	Customer string    `json:"customer"`
	Placed   time.Time `json:"placed"`
	Items    []item    `json:"items"`
}

type item struct {
	SKU      string  `json:"sku"`
	Quantity int     `json:"quantity"`
	Price    float64 `json:"price"`
}

var (
	anOrder = order{
		ID: 1042, Customer: "customer-20931@example.com", Placed: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC),
		Items: []item{{"kettle-steel-1700", 1, 39.9}, {"mug-stoneware-blue", 4, 7.5}, {"tea-assam-250g", 2, 6.25}},
	}
	orderJSON = lo.Must(json.Marshal(anOrder))
)

func decoding(body []byte) error { return json.Unmarshal(body, new(order)) }

// reversing holds deliveries back, and settles each group of them newest first.
func reversing[T any](r *run, settle func(T) error) func(T) error {
	const group = 64
	var held []T
	left := r.n
	return func(d T) error {
		held = append(held, d)
		if left--; len(held) < group && left > 0 {
			return nil
		}
		for ; len(held) > 0; held = held[:len(held)-1] {
			if err := settle(held[len(held)-1]); err != nil {
				return err
			}
		}
		return nil
	}
}
