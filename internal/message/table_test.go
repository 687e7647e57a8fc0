package message

import (
	"bytes"
	"reflect"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/msgjson"
)

func TestATablesSizeIsThatOfItsEncoding(t *testing.T) {
	// Each entry is a length, a name, a type byte and a value, after the table's length.
	for want, value := range map[int]any{
		0: nil, 1: true, 2: int16(1), 4: 1, 5: amqp.Decimal{}, 8: 1 << 40, 7: "abc", 9: []int{1}, 15: map[string]time.Time{"t": {}},
	} {
		if _, got, err := Table(amqp.Table{"k": value}); err != nil || got != 4+3+want {
			t.Errorf("%#v takes %d bytes, want %d (%v)", value, got-7, want, err)
		}
	}
}

func TestCanonicalTextIgnoresOnlyIntegerWidths(t *testing.T) {
	text := func(value any) string { return string(AppendCanonical(nil, amqp.Table{"k": value})) }
	if text(int8(1)) != text(int64(1)) || text(time.Unix(1, 5)) != text(time.Unix(1, 0).UTC()) {
		t.Error("equal values differ")
	}
	seen := map[string]any{}
	for _, value := range []any{nil, 1, "1", []byte("1"), 1.0, true, "true", []any{1}, []any{"a", "b"}, []any{"a1:b"}, amqp.Table{}, []any{}, amqp.Table{"1": 1}} {
		if other, clash := seen[text(value)]; clash {
			t.Errorf("%#v and %#v have one text", value, other)
		}
		seen[text(value)] = value
	}
}

func FuzzWhatPassesTheDriverAccepts(f *testing.F) {
	f.Add([]byte(`{"a": {"$int": 4294967296}, "b": [{"c": {"$float64": "NaN"}}]}`), "15")
	f.Add([]byte(`{"CC": ["a"], "n": [{"$int": 4294967296}]}`), "+1")
	f.Fuzz(func(t *testing.T, text []byte, expiration string) {
		headers, err := msgjson.UnmarshalTable(text)
		if err != nil {
			return
		}
		before := AppendCanonical(nil, headers)
		p := amqp.Publishing{Headers: headers, Expiration: expiration}
		size, err := Check("", "", &p)
		if !bytes.Equal(AppendCanonical(nil, headers), before) {
			t.Fatal("the caller's headers were changed")
		}
		if err != nil {
			return
		}
		again := p
		if sizeAgain, err := Check("", "", &again); err != nil || sizeAgain != size || !reflect.DeepEqual(again, p) {
			t.Fatalf("a second check gave %d bytes and %v, after %d", sizeAgain, err, size)
		}
		if err := p.Headers.Validate(); err != nil || !bytes.Equal(AppendCanonical(nil, p.Headers), before) {
			t.Fatalf("%v became %v (%v)", headers, p.Headers, err)
		}
	})
}
