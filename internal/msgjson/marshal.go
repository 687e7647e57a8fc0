// Package msgjson writes AMQP tables and messages as readable JSON, and reads
// them back with the same types and values.
//
// Strings, bools, nil, arrays, tables and an int64 within ±2^53 are plain JSON.
// Any other value is an object whose one key names its type:
//
//	{"$int32": 7}    also $int, $int8, $int16, $int64, $uint8, $uint16, $uint32
//	{"$float64": 1}  also $float32
//	{"$decimal": "1999e-2"}
//	{"$time": "2026-01-02T03:04:05Z"}    or Unix seconds
//	{"$bytes": "AAE="}
//	{"$string": "/w=="}    a string that is not UTF-8
//
// A number that tools built on float64 would damage is written as a string:
// "9007199254740993", "+Inf", "-0", "NaN", or "NaN:" and its bits in hex.
//
// A key that starts with "$" gains a second "$", and a key that is not UTF-8 is
// "$base64:" and its bytes. In hand-written JSON, a plain number is an int64 if
// it has no fraction or exponent, and otherwise a float64.
package msgjson

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	amqp "github.com/rabbitmq/amqp091-go"
)

const (
	// maxDepth is well past the 32 levels that the driver reads. It stops a table that contains itself.
	maxDepth = 100
	// maxExactInt bounds the integers that a float64 holds exactly.
	maxExactInt = 1 << 53

	base64Key = "$base64:"
	nanPrefix = "NaN:"
	nan32     = 0x7fc00000
	nan64     = 0x7ff8000000000001
)

var errTooDeep = fmt.Errorf("nested more than %d levels deep", maxDepth)

// object is a JSON object, as encoding/json reads and writes it.
type object = map[string]any

// MarshalTable returns t as one line of JSON with sorted keys. A nil table is "{}".
func MarshalTable(t amqp.Table) ([]byte, error) {
	tree, err := encodeTable(t, 0)
	if err != nil {
		return nil, err
	}
	return marshal(tree)
}

// marshal is json.Marshal that leaves <, > and & readable.
func marshal(v any) ([]byte, error) {
	var buf bytes.Buffer
	enc := json.NewEncoder(&buf)
	enc.SetEscapeHTML(false)
	if err := enc.Encode(v); err != nil {
		return nil, err
	}
	return bytes.TrimSuffix(buf.Bytes(), []byte("\n")), nil
}

func encodeTable(t amqp.Table, depth int) (object, error) {
	out := make(object, len(t))
	for key, value := range t {
		encoded, err := encodeValue(value, depth)
		if err != nil {
			return nil, inHeader(key, depth, err)
		}
		out[encodeKey(key)] = encoded
	}
	return out, nil
}

// inHeader names the top-level header in which err arose.
func inHeader(key string, depth int, err error) error {
	if depth > 0 {
		return err
	}
	return fmt.Errorf("header %.80q: %w", key, err)
}

func encodeKey(key string) string {
	switch {
	case !utf8.ValidString(key):
		return base64Key + base64.StdEncoding.EncodeToString([]byte(key))
	case strings.HasPrefix(key, "$"):
		return "$" + key
	}
	return key
}

func encodeValue(value any, depth int) (any, error) {
	if depth > maxDepth {
		return nil, errTooDeep
	}
	switch v := value.(type) {
	case nil, bool:
		return v, nil
	case string:
		return encodeString(v), nil
	case int64:
		if -maxExactInt <= v && v <= maxExactInt {
			return v, nil
		}
		return object{"$int64": encodeInt(v)}, nil
	case int:
		return object{"$int": encodeInt(int64(v))}, nil
	case int8, int16, int32, uint8, uint16, uint32:
		return object{fmt.Sprintf("$%T", v): v}, nil
	case float32:
		return object{"$float32": encodeFloat(v, uint64(math.Float32bits(v)), nan32)}, nil
	case float64:
		return object{"$float64": encodeFloat(v, math.Float64bits(v), nan64)}, nil
	case amqp.Decimal:
		return object{"$decimal": fmt.Sprintf("%de-%d", v.Value, v.Scale)}, nil
	case time.Time:
		return object{"$time": encodeTime(v)}, nil
	case []byte:
		return object{"$bytes": base64.StdEncoding.EncodeToString(v)}, nil
	case amqp.Table:
		return encodeTable(v, depth+1)
	case []any:
		out := make([]any, len(v))
		for i, item := range v {
			var err error
			if out[i], err = encodeValue(item, depth+1); err != nil {
				return nil, err
			}
		}
		return out, nil
	}
	return nil, fmt.Errorf("%T is not an AMQP type", value)
}

func encodeString(s string) any {
	if utf8.ValidString(s) {
		return s
	}
	return object{"$string": []byte(s)}
}

func encodeInt(n int64) any {
	if -maxExactInt <= n && n <= maxExactInt {
		return n
	}
	return strconv.FormatInt(n, 10)
}

func encodeFloat[F float32 | float64](f F, bits, usualNaN uint64) any {
	switch wide := float64(f); {
	case math.IsNaN(wide) && bits != usualNaN:
		return nanPrefix + strconv.FormatUint(bits, 16)
	case math.IsNaN(wide), math.IsInf(wide, 0), wide == 0 && math.Signbit(wide):
		return fmt.Sprint(wide)
	}
	return f
}

// encodeTime falls back on Unix seconds outside the years that RFC 3339 can write. A sender
// that puts milliseconds in the timestamp lands there.
func encodeTime(t time.Time) any {
	const year0, year10000 = -62167219200, 253402300800
	if sec := t.Unix(); sec < year0 || sec >= year10000 {
		return encodeInt(sec)
	}
	return t.UTC().Format(time.RFC3339Nano)
}
