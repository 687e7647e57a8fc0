package msgjson

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	amqp "github.com/rabbitmq/amqp091-go"
)

// UnmarshalTable reads what MarshalTable wrote, or a plain JSON object. "null" is a nil table.
func UnmarshalTable(data []byte) (amqp.Table, error) {
	tree, err := parse(data)
	if err != nil {
		return nil, err
	}
	fields, ok := tree.(object)
	if !ok && tree != nil {
		return nil, errors.New("headers must be a JSON object")
	}
	return decodeTable(fields, 0)
}

// parse reads exactly one JSON value, keeping numbers as they were written.
func parse(data []byte) (any, error) {
	if !utf8.Valid(data) { // encoding/json would replace the bytes without a word
		return nil, errors.New("JSON is not valid UTF-8")
	}
	if text, ok := plainString(data); ok {
		return text, nil
	}
	dec := json.NewDecoder(bytes.NewReader(data))
	dec.UseNumber()
	var tree any
	if err := dec.Decode(&tree); err != nil {
		return nil, fmt.Errorf("invalid JSON: %w", err)
	}
	if _, err := dec.Token(); !errors.Is(err, io.EOF) {
		return nil, errors.New("invalid JSON: text follows the value")
	}
	return tree, nil
}

// plainString reads a JSON string with nothing to unescape. Most properties are that, and a
// decoder for each would be most of the cost of reading a message.
func plainString(data []byte) (string, bool) {
	if len(data) < 2 || data[0] != '"' || data[len(data)-1] != '"' {
		return "", false
	}
	text := data[1 : len(data)-1]
	return string(text), !bytes.ContainsFunc(text, func(r rune) bool { return r < ' ' || r == '"' || r == '\\' })
}

func decodeTable(fields object, depth int) (amqp.Table, error) {
	var out amqp.Table
	if fields != nil {
		out = make(amqp.Table, len(fields))
	}
	for written, value := range fields {
		key, err := decodeKey(written)
		if err != nil {
			return nil, inHeader(written, depth, err)
		}
		if _, twice := out[key]; twice {
			return nil, inHeader(key, depth, errors.New("a key is spelled in two ways"))
		}
		if out[key], err = decodeValue(value, depth); err != nil {
			return nil, inHeader(key, depth, err)
		}
	}
	return out, nil
}

func decodeKey(key string) (string, error) {
	if encoded, ok := strings.CutPrefix(key, base64Key); ok {
		return decodeString(encoded)
	}
	if strings.HasPrefix(key, "$$") {
		return key[1:], nil
	}
	return key, nil
}

func decodeValue(value any, depth int) (any, error) {
	if depth > maxDepth {
		return nil, errTooDeep
	}
	switch v := value.(type) {
	case json.Number:
		if strings.ContainsAny(v.String(), ".eE") {
			return v.Float64()
		}
		return v.Int64()
	case []any:
		for i, item := range v {
			var err error
			if v[i], err = decodeValue(item, depth+1); err != nil {
				return nil, err
			}
		}
	case object:
		for tag, inner := range v {
			if decode, ok := decoders[tag]; ok && len(v) == 1 {
				return decodeTagged(tag, inner, decode)
			}
		}
		return decodeTable(v, depth+1)
	}
	return value, nil
}

func decodeTagged(tag string, inner any, decode decoder) (any, error) {
	text, ok := scalarText(inner)
	if !ok {
		return nil, fmt.Errorf("%s needs a string or a number", tag)
	}
	value, err := decode(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", tag, err)
	}
	return value, nil
}

func scalarText(value any) (string, bool) {
	if number, ok := value.(json.Number); ok {
		return number.String(), true
	}
	text, ok := value.(string)
	return text, ok
}

// A decoder turns the text under a type's tag into a value of that type.
type decoder func(text string) (any, error)

var decoders = map[string]decoder{
	"$int":     decodeInt[int],
	"$int8":    decodeInt[int8],
	"$int16":   decodeInt[int16],
	"$int32":   decodeInt[int32],
	"$int64":   decodeInt[int64],
	"$uint8":   decodeInt[uint8],
	"$uint16":  decodeInt[uint16],
	"$uint32":  decodeInt[uint32],
	"$float32": decodeFloat32,
	"$float64": decodeFloat64,
	"$decimal": decodeDecimal,
	"$time":    func(s string) (any, error) { return decodeTime(s) },
	"$string":  func(s string) (any, error) { return decodeString(s) },
	"$bytes":   func(s string) (any, error) { return base64.StdEncoding.DecodeString(s) },
}

func decodeInt[T int | int8 | int16 | int32 | int64 | uint8 | uint16 | uint32](text string) (any, error) {
	n, err := strconv.ParseInt(text, 10, 64)
	if err == nil && int64(T(n)) != n {
		err = fmt.Errorf("%d is out of range", n)
	}
	return T(n), err
}

func decodeFloat32(text string) (any, error) {
	if hex, ok := strings.CutPrefix(text, nanPrefix); ok {
		bits, err := strconv.ParseUint(hex, 16, 32)
		return math.Float32frombits(uint32(bits)), err
	}
	f, err := strconv.ParseFloat(text, 32)
	if math.IsNaN(f) {
		return math.Float32frombits(nan32), err
	}
	return float32(f), err
}

func decodeFloat64(text string) (any, error) {
	if hex, ok := strings.CutPrefix(text, nanPrefix); ok {
		bits, err := strconv.ParseUint(hex, 16, 64)
		return math.Float64frombits(bits), err
	}
	f, err := strconv.ParseFloat(text, 64)
	if math.IsNaN(f) {
		return math.Float64frombits(nan64), err
	}
	return f, err
}

// decodeDecimal reads "1999e-2" and "19.99" alike.
func decodeDecimal(text string) (any, error) {
	digits, scale, found := strings.Cut(text, "e-")
	if !found {
		whole, fraction, _ := strings.Cut(text, ".")
		digits, scale = whole+fraction, strconv.Itoa(len(fraction))
	}
	value, valueErr := strconv.ParseInt(digits, 10, 32)
	places, scaleErr := strconv.ParseUint(scale, 10, 8)
	return amqp.Decimal{Scale: uint8(places), Value: int32(value)}, errors.Join(valueErr, scaleErr)
}

// decodeTime returns local time, as the driver does.
func decodeTime(text string) (time.Time, error) {
	if sec, err := strconv.ParseInt(text, 10, 64); err == nil {
		return time.Unix(sec, 0), nil
	}
	t, err := time.Parse(time.RFC3339, text)
	return t.Local(), err
}

func decodeString(encoded string) (string, error) {
	raw, err := base64.StdEncoding.DecodeString(encoded)
	return string(raw), err
}
