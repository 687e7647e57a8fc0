package ladder

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

func TestRoundingExamples(t *testing.T) {
	const ms = time.Millisecond
	for given, want := range map[time.Duration]time.Duration{
		-ms: 0, 0: 0, 1: 10 * ms, 55 * ms: 60 * ms, 991 * ms: time.Second, 1001 * ms: 1100 * ms, 9901 * ms: 10 * time.Second,
		12 * time.Second: 12 * time.Second, 123400 * ms: 124 * time.Second, math.MaxInt64: MaxDelay,
	} {
		if got := Round(given); got != want {
			t.Errorf("Round(%v) is %v, want %v", given, got, want)
		}
	}
}

func TestAPathIsNeverShorterThanItsDelayAndBarelyLonger(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	l := New(nil, Retry, "orders")
	for range 20_000 {
		d := min(time.Duration(math.Exp(random.Float64()*41)), MaxDelay)
		path := l.Path(d)
		if slack := path.delay - d; slack < 0 || slack >= min(max(Tick, d/10), time.Second) || Round(path.delay) != path.delay {
			t.Fatalf("%v became %v", d, path.delay)
		}

		// Follow the headers from the entry down, as the exchanges would.
		headers := amqp.Table{}
		path.Mark(headers)
		var waited time.Duration
		var visited []string
		for decade := slices.Index(l.exchanges, path.Exchange()) - 1; decade >= 0; decade-- {
			if digit, marked := headers[digitHeaders[decade]].(int32); marked {
				r := rung{decade, int(digit)}
				waited, visited = waited+r.ttl(), append(visited, l.rungName(r))
			}
		}
		if waited != path.delay || len(visited) != len(headers) || visited[0] != path.FirstQueue() || !IsExchange(path.Exchange()) {
			t.Fatalf("%v waits %v, in %v, from %s", path.delay, waited, visited, path.Exchange())
		}
	}
}

func TestTheStoredNamesStayTheSame(t *testing.T) {
	path, headers := New(nil, Retry, "orders").Path(12*time.Second), amqp.Table{}
	path.Mark(headers)
	got := []any{path.Exchange(), path.FirstQueue(), headers["pubsub-wait-10s"], headers["pubsub-wait-1s"], New(nil, ExchangeDelay, "amq.topic").Path(0).Exchange()}
	if want := []any{"orders.retry.by10s", "orders.retry.10s", int32(1), int32(2), "pubsub.amq.topic.exchangeDelay.due"}; !slices.Equal(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
	for _, name := range []string{"", "due", ".due", "orders.due", "orders.retry", "orders.retry.10s", "orders.other.by1s"} {
		if IsExchange(name) {
			t.Errorf("%q is taken for a ladder's exchange", name)
		}
	}
}
