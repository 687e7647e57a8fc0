package msgjson

import (
	"bytes"
	"encoding/json"
	"maps"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

// same compares types and values, floats by their bits.
func same(a, b any) bool {
	if reflect.TypeOf(a) != reflect.TypeOf(b) {
		return false
	}
	switch x := a.(type) {
	case float32:
		return math.Float32bits(x) == math.Float32bits(b.(float32))
	case float64:
		return math.Float64bits(x) == math.Float64bits(b.(float64))
	case time.Time:
		return x.Equal(b.(time.Time))
	case []byte:
		return bytes.Equal(x, b.([]byte))
	case []any:
		return slices.EqualFunc(x, b.([]any), same)
	case amqp.Table:
		return maps.EqualFunc(x, b.(amqp.Table), same)
	}
	return a == b
}

func pick[T any](r *rand.Rand, from ...T) T { return from[r.IntN(len(from))] }

func randomText(r *rand.Rand) string {
	var s string
	for range r.IntN(3) {
		s += pick(r, "a", "é", "\x00", "\xff", "\xed\xa0\x80", "\ufffd", "\u2028", `"\`, "<", "$", "$int8", "$string", base64Key)
	}
	return s
}

func randomTime(r *rand.Rand) time.Time {
	return pick(r, time.Time{}, time.Unix(r.Int64N(4e9), r.Int64N(1e9)), time.Unix(int64(r.Uint64())>>r.IntN(40), 0))
}

func randomValue(r *rand.Rand, depth int) any {
	n := int64(r.Uint64()) >> r.IntN(64)
	switch kind := r.IntN(10); {
	case kind == 0 && depth < 4:
		return randomTable(r, depth+1)
	case kind == 1 && depth < 4:
		items := make([]any, r.IntN(4))
		for i := range items {
			items[i] = randomValue(r, depth+1)
		}
		return items
	}
	odd := pick(r, math.NaN(), math.Inf(1), math.Inf(-1), math.Copysign(0, -1), 0, 3)
	return pick[any](r, nil, n&1 == 0, int(n), int8(n), int16(n), int32(n), n, uint8(n), uint16(n), uint32(n),
		math.Float32frombits(uint32(n)), math.Float64frombits(uint64(n)), odd, float32(odd),
		amqp.Decimal{Scale: uint8(r.Uint32()), Value: int32(n)}, randomTime(r), randomText(r), []byte(randomText(r)))
}

func randomTable(r *rand.Rand, depth int) amqp.Table {
	table := amqp.Table{}
	for range r.IntN(5) {
		table[randomText(r)] = randomValue(r, depth)
	}
	return table
}

func checkRoundTrip(t *testing.T, table amqp.Table) {
	t.Helper()
	data, err := MarshalTable(table)
	if err != nil {
		t.Fatal(err)
	}
	// Tools such as jq hold every number as a float64.
	var loose any
	if err := json.Unmarshal(data, &loose); err != nil {
		t.Fatal(err)
	}
	rewritten, err := json.Marshal(loose)
	if err != nil {
		t.Fatal(err)
	}
	for _, text := range [][]byte{data, rewritten} {
		if got, err := UnmarshalTable(text); err != nil || !same(got, table) {
			t.Fatalf("%s\nread as %#v, %v\nwant    %#v", text, got, err, table)
		}
	}
}

func TestEveryTableSurvives(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	for range 5000 {
		checkRoundTrip(t, randomTable(r, 0))
	}
}

func TestEveryMessageSurvives(t *testing.T) {
	r := rand.New(rand.NewPCG(3, 4))
	for range 1000 {
		// Filled by reflection, so that a property the driver gains fails the test.
		want := amqp.Publishing{Headers: randomTable(r, 0), Timestamp: randomTime(r), Body: []byte(randomText(r))}
		delivery := amqp.Delivery{Exchange: randomText(r), RoutingKey: randomText(r)}
		for field, value := range reflect.ValueOf(&want).Elem().Fields() {
			if value.Kind() == reflect.String {
				value.SetString(randomText(r))
			} else if value.CanUint() {
				value.SetUint(r.Uint64N(256))
			}
			reflect.ValueOf(&delivery).Elem().FieldByName(field.Name).Set(value)
		}
		data, err := json.Marshal(FromDelivery(delivery))
		if err != nil {
			t.Fatal(err)
		}
		var record Record
		if err := json.Unmarshal(data, &record); err != nil {
			t.Fatal(err)
		}
		got, err := record.Publishing()
		if err != nil || string(record.Exchange) != delivery.Exchange || string(record.RoutingKey) != delivery.RoutingKey {
			t.Fatalf("%s read as %+v, %v", data, record, err)
		}
		for field, value := range reflect.ValueOf(got).Fields() {
			if !same(value.Interface(), reflect.ValueOf(want).FieldByIndex(field.Index).Interface()) {
				t.Fatalf("%s: %s read as %#v", data, field.Name, value)
			}
		}
	}
}

func TestWrittenFormIsStable(t *testing.T) {
	got, err := marshal(NewRecord("shop", "paid", amqp.Publishing{
		Timestamp: time.Unix(0, 0),
		Body:      []byte("<é>"),
		Headers: amqp.Table{
			"a": "x", "b": true, "c": int64(1), "d": int32(2), "e": math.NaN(), "f": []byte{1},
			"g": amqp.Decimal{Scale: 2, Value: 1999}, "$h": nil, "\xff": "\xff",
		},
	}))
	const want = `{"exchange":"shop","routing_key":"paid","timestamp":"1970-01-01T00:00:00Z","headers":{"$$h":null,` +
		`"$base64:/w==":{"$string":"/w=="},"a":"x","b":true,"c":1,"d":{"$int32":2},"e":{"$float64":"NaN"},` +
		`"f":{"$bytes":"AQ=="},"g":{"$decimal":"1999e-2"}},"body":"<é>"}`
	if err != nil || string(got) != want {
		t.Fatalf("got  %s, %v\nwant %s", got, err, want)
	}
}

const handWritten = `{"n": 9007199254740993, "f": 1.0, "o": {"$ref": "x"}, "a": [1, "b"], "d": {"$decimal": -0.05}, "t": {"$time": 5}}`

func TestHandWrittenJSONIsAccepted(t *testing.T) {
	want := amqp.Table{
		"n": int64(9007199254740993), "f": 1.0, "o": amqp.Table{"$ref": "x"}, "a": []any{int64(1), "b"},
		"d": amqp.Decimal{Scale: 2, Value: -5}, "t": time.Unix(5, 0),
	}
	if got, err := UnmarshalTable([]byte(handWritten)); err != nil || !same(got, want) {
		t.Fatalf("got %#v, %v", got, err)
	}
}

func TestBadJSONNamesItsCause(t *testing.T) {
	for input, want := range map[string]string{
		``:                            "invalid JSON",
		`{} {}`:                       "text follows",
		`[1]`:                         "JSON object",
		"{\"a\":\"\xff\"}":            "UTF-8",
		`{"a":{"$int8":128}}`:         `header "a": $int8: 128 is out of range`,
		`{"a":{"$uint32":-1}}`:        "out of range",
		`{"a":99999999999999999999}`:  "out of range",
		`{"a":{"$bytes":"!"}}`:        "base64",
		`{"a":{"$time":[]}}`:          "needs a string or a number",
		`{"a":{"$decimal":"1e-256"}}`: "out of range",
		`{"$a":1,"$$a":2}`:            "two ways",
		`{"a":` + strings.Repeat("[", 200) + strings.Repeat("]", 200) + `}`: "nested",
	} {
		if _, err := UnmarshalTable([]byte(input)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40s: got %v, want %q", input, err, want)
		}
	}
}

func TestBadRecordsAreRefused(t *testing.T) {
	for _, input := range []string{`{"body":{"a":1}}`, `{"type":5}`, `{"timestamp":"noon"}`, `{"timestamp":{}}`, `{"headers":5}`} {
		if err := json.Unmarshal([]byte(input), new(Record)); err == nil {
			t.Errorf("%s was accepted", input)
		}
	}
	if _, err := (Record{Body: "a", BodyBase64: []byte("b")}).Publishing(); err == nil {
		t.Error("two bodies were accepted")
	}
}

func TestTablesOutsideAMQPAreRefused(t *testing.T) {
	loop := amqp.Table{}
	loop["self"] = loop
	for _, table := range []amqp.Table{loop, {"a": []any{uint64(1)}}} {
		if _, err := MarshalTable(table); err == nil {
			t.Error("a bad table was accepted")
		}
	}
}

func FuzzWhatIsReadCanBeWrittenAgain(f *testing.F) {
	f.Add([]byte(handWritten))
	r := rand.New(rand.NewPCG(5, 6))
	for range 30 {
		data, err := MarshalTable(randomTable(r, 0))
		if err != nil {
			f.Fatal(err)
		}
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if table, err := UnmarshalTable(data); err == nil {
			checkRoundTrip(t, table)
		}
	})
}
