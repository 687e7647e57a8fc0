package message

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

// AppendCanonical appends a text that is the same for two converted tables
// exactly when they hold the same values, whatever the widths of their integers,
// and before and after a trip through the broker.
func AppendCanonical(text []byte, t amqp.Table) []byte {
	text = append(text, '{')
	for _, name := range slices.Sorted(maps.Keys(t)) {
		text = appendValue(appendValue(text, name), t[name])
	}
	return append(text, '}')
}

func appendValue(text []byte, value any) []byte {
	if n, ok := Integer(value); ok {
		return append(strconv.AppendInt(append(text, 'i'), n, 10), ';')
	}
	switch v := value.(type) {
	case string:
		return append(append(strconv.AppendInt(text, int64(len(v)), 10), ':'), v...)
	case time.Time:
		return fmt.Appendf(text, "t%d;", v.Unix())
	case amqp.Table:
		return AppendCanonical(text, v)
	case []any:
		text = append(text, '[')
		for _, item := range v {
			text = appendValue(text, item)
		}
		return append(text, ']')
	}
	return fmt.Appendf(text, "<%T %v>", value, value)
}
