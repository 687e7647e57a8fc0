package envelope

import (
	"bytes"
	"math/rand/v2"
	"reflect"
	"strconv"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"

	"github.com/pubsub/pubsub/internal/ladder"
	"github.com/pubsub/pubsub/internal/message"
	"github.com/pubsub/pubsub/internal/msgjson"
)

var retryLadder = ladder.New(nil, ladder.Retry, "orders")

func delivered(p amqp.Publishing, exchange, key string) amqp.Delivery {
	return amqp.Delivery{
		Exchange: exchange, RoutingKey: key, Headers: message.Clone(p.Headers), Body: p.Body,
		UserId: p.UserId, Expiration: p.Expiration, Priority: p.Priority, DeliveryMode: p.DeliveryMode,
	}
}

func wireSize(t *testing.T, p amqp.Publishing) int {
	_, size, err := message.Table(p.Headers)
	if err != nil {
		t.Fatal(err)
	}
	return size + message.PropertiesSize(&p)
}

func randomDelivery(random *rand.Rand) amqp.Delivery {
	maybe := func(s string) string { return lo.Ternary(random.IntN(2) == 0, s, "") }
	d := amqp.Delivery{
		Exchange: maybe("events"), RoutingKey: maybe(strings.Repeat("k", 255)), UserId: maybe("alice"), Expiration: maybe("50"),
		Priority: uint8(random.IntN(3)), DeliveryMode: amqp.Persistent, Body: []byte("body"), Headers: amqp.Table{"n": int16(1)},
	}
	switch random.IntN(8) {
	case 0:
		d.Headers = nil
	case 1:
		d.Headers["CC"] = []any{"copy"}
	case 2:
		d.Headers["x-death"] = []any{amqp.Table{"queue": "elsewhere"}}
	case 3, 4:
		d.Headers["big"] = strings.Repeat("h", message.FrameSize-100-random.IntN(3000))
	case 5:
		for i := range message.MaxItems - 1 - random.IntN(40) {
			d.Headers[strconv.Itoa(i)] = true
		}
	}
	return d
}

func TestEveryCopyFitsAFrameAndRestoresToTheOriginal(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for i := range 120 {
		original := randomDelivery(random)
		same := func(what string, d amqp.Delivery) {
			if len(d.Headers) == 0 {
				d.Headers = nil
			}
			if !reflect.DeepEqual(d, original) {
				t.Fatalf("case %d: the %s differs:\n got %.60v\nwant %.60v", i, what, d, original)
			}
		}

		path := retryLadder.Path(time.Duration(random.Int64N(int64(time.Hour))))
		retry := Retry(&original, i, path, message.FrameSize)
		if wireSize(t, retry)+path.Growth(original.RoutingKey)-len(retry.Headers)*32 > message.FrameSize ||
			retry.UserId+retry.Expiration != "" || retry.Priority != 0 || retry.Headers["CC"] != nil || retry.Headers["x-death"] != nil {
			t.Fatalf("case %d: the retry cannot wait as it is: %.60v", i, retry)
		}
		d := delivered(retry, "orders.retry.due", original.RoutingKey)
		d.Headers["x-death"], d.Headers["x-first-death-queue"] = []any{amqp.Table{"queue": path.FirstQueue()}}, path.FirstQueue()
		if attempts := Restore(&d, "orders"); attempts != i {
			t.Fatalf("case %d: %d attempts", i, attempts)
		}
		same("retry", d)

		fate := Fate{Queue: "orders", Cause: strings.Repeat("c", 1+random.IntN(2000)), Attempts: i, At: time.Unix(5, 0)}
		letter := Dead(&original, fate, message.FrameSize)
		if size := wireSize(t, letter); size > message.FrameSize-64 {
			t.Fatalf("case %d: the dead letter takes %d bytes", i, size)
		}
		d = delivered(letter, "", "orders")
		if attempts := Restore(&d, "orders"); attempts != 0 {
			t.Fatalf("case %d: a dead letter comes back with %d attempts", i, attempts)
		}
		same("shovelled dead letter", d)
	}
}

func TestACauseIsCutToValidText(t *testing.T) {
	for _, cause := range []string{strings.Repeat("€", 1000), "\xff" + strings.Repeat("a", 2000), "a\xffb"} {
		if got := cut(cause, maxCause); len(got) > maxCause || !utf8.ValidString(got) {
			t.Errorf("%.20q was cut to %d bytes: %.20q", cause, len(got), got)
		}
	}
}

// Any publisher can write any headers. Whatever they are, the message must still
// be able to go through a retry with its body.
func FuzzRestore(f *testing.F) {
	for _, headers := range []string{
		`{"x-pubsub-exchange": "e", "x-pubsub-attempts": "many", "x-pubsub-kept": {"priority": 999, "user-id": 1, "CC": 2}}`,
		`{"x-pubsub-exchange": "e", "x-pubsub-attempts": -3, "x-pubsub-packed": 7}`,
		`{"x-pubsub-packed": 99999}`, `{"x-pubsub-dead-queue": "orders", "x-pubsub-dead-packed": -1, "x-pubsub-dead-kept": []}`,
		`{"x-death": [{"queue": "orders.defer", "routing-keys": [1, {}]}]}`, `{"x-death": [1]}`, `{"x-pubsub-probe": {}}`,
	} {
		for _, exchange := range []string{"", "orders.retry.due"} {
			f.Add([]byte(headers), []byte(`{"a":1}rest`), exchange)
		}
	}
	f.Fuzz(func(t *testing.T, text, body []byte, exchange string) {
		headers, err := msgjson.UnmarshalTable(text)
		if err != nil {
			return
		}
		Open(&amqp.Delivery{Exchange: exchange, Headers: message.Clone(headers), Body: body}, "orders")
		d := amqp.Delivery{Exchange: exchange, Headers: headers, Body: body}
		IsProbe(&d)
		attempts := Restore(&d, "orders")
		if attempts < 0 || attempts > MaxAttempts || !bytes.HasSuffix(body, d.Body) {
			t.Fatalf("%d attempts, and the body %q became %q", attempts, body, d.Body)
		}
		again := delivered(Retry(&d, 7, retryLadder.Path(time.Second), message.FrameSize), "orders.retry.due", d.RoutingKey)
		if attempts := Restore(&again, "orders"); attempts != 7 || !bytes.Equal(again.Body, d.Body) {
			t.Fatalf("after a retry: %d attempts, and the body %q became %q", attempts, d.Body, again.Body)
		}
	})
}
