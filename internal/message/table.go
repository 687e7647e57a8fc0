package message

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"reflect"
	"slices"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

// The driver writes tables past these limits, but cannot read them.
const (
	maxDepth = 32
	// MaxItems is the most entries in one table or list.
	MaxItems = 8192
)

var (
	errTooDeep  = fmt.Errorf("nested more than %d deep", maxDepth)
	errTooMany  = fmt.Errorf("more than %d items in one table or list", MaxItems)
	errTooLarge = fmt.Errorf("larger than a frame of %d bytes: move data into the body", FrameSize)
)

// Table returns t with every value in a type that the driver sends faithfully,
// and its size on the wire. It copies only what it has to change.
func Table(t amqp.Table) (amqp.Table, int, error) {
	if len(t) == 0 {
		return t, 0, nil
	}
	var c converter
	converted, _, err := c.table(t, 0)
	return converted, c.size, err
}

// Field is Table for one entry of a table.
func Field(name string, value any) (any, int, error) {
	var c converter
	converted, _, err := c.field(name, value, 0)
	return converted, c.size, err
}

// converter walks a table. It stops at a frame's worth, so that its time is
// bounded even for a table that contains itself.
type converter struct{ size int }

func (c *converter) enter(items, depth int) error {
	c.size += 4
	switch {
	case depth > maxDepth:
		return errTooDeep
	case items > MaxItems:
		return errTooMany
	}
	return nil
}

func (c *converter) table(t amqp.Table, depth int) (result amqp.Table, changed bool, err error) {
	if err := c.enter(len(t), depth); err != nil {
		return nil, false, err
	}
	result = t
	for name, value := range t {
		converted, differs, err := c.field(name, value, depth)
		if err != nil {
			return nil, false, err
		}
		if differs {
			if !changed {
				result, changed = maps.Clone(t), true
			}
			result[name] = converted
		}
	}
	return result, changed, nil
}

func (c *converter) field(name string, value any, depth int) (result any, changed bool, err error) {
	if err := CheckLength("a name", name); err != nil {
		return nil, false, err
	}
	c.size += 1 + len(name)
	result, changed, err = c.value(value, depth)
	if err != nil && depth == 0 {
		err = fmt.Errorf("%q: %w", name, err)
	}
	return result, changed, err
}

func (c *converter) list(items []any, depth int) (result []any, changed bool, err error) {
	if err := c.enter(len(items), depth); err != nil {
		return nil, false, err
	}
	result = items
	for i, item := range items {
		converted, differs, err := c.value(item, depth)
		if err != nil {
			return nil, false, err
		}
		if differs {
			if !changed {
				result, changed = slices.Clone(items), true
			}
			result[i] = converted
		}
	}
	return result, changed, nil
}

func (c *converter) value(value any, depth int) (result any, changed bool, err error) {
	size := 0
	switch v := value.(type) {
	case nil:
	case bool, int8, uint8:
		size = 1
	case int16, uint16:
		size = 2
	case int32, uint32:
		size = 4
	case int:
		if int(int32(v)) != v { // the driver would cut it to 32 bits
			return c.convert(int64(v), depth)
		}
		size = 4
	case amqp.Decimal:
		size = 5
	case int64, time.Time:
		size = 8
	case float32:
		size, err = 4, checkFloat(float64(v))
	case float64:
		size, err = 8, checkFloat(v)
	case string:
		size = 4 + len(v)
	case []byte:
		size = 4 + len(v)
	case []any:
		if v, changed, err = c.list(v, depth+1); changed {
			value = v
		}
	case amqp.Table:
		value, changed, err = c.table(v, depth+1)
	default:
		if value, err = native(reflect.ValueOf(value)); err != nil {
			return nil, false, err
		}
		return c.convert(value, depth)
	}
	if c.size += 1 + size; err == nil && c.size > FrameSize {
		err = errTooLarge
	}
	return value, changed, err
}

func (c *converter) convert(value any, depth int) (result any, changed bool, err error) {
	result, _, err = c.value(value, depth)
	return result, true, err
}

func checkFloat(f float64) error {
	if math.IsNaN(f) || math.IsInf(f, 0) {
		return fmt.Errorf("the broker cannot store the number %v", f)
	}
	return nil
}

// native converts the outermost layer of a Go value that the driver refuses.
func native(v reflect.Value) (any, error) {
	kind := v.Kind()
	switch {
	case kind == reflect.Bool:
		return v.Bool(), nil
	case kind == reflect.String:
		return v.String(), nil
	case v.CanInt():
		return v.Int(), nil
	case v.CanFloat():
		return v.Float(), nil
	case v.CanUint():
		if v.Uint() > math.MaxInt64 {
			return nil, errors.New("AMQP has no integer above 2^63-1: send it as a string")
		}
		return int64(v.Uint()), nil
	case kind == reflect.Slice && v.Type().Elem().Kind() == reflect.Uint8:
		return v.Bytes(), nil
	case (kind == reflect.Slice || kind == reflect.Array || kind == reflect.Map) && v.Len() > MaxItems:
		return nil, errTooMany
	case kind == reflect.Slice || kind == reflect.Array:
		items := make([]any, v.Len())
		for i := range items {
			items[i] = v.Index(i).Interface()
		}
		return items, nil
	case kind == reflect.Map && v.Type().Key().Kind() == reflect.String:
		table := make(amqp.Table, v.Len())
		for key, item := range v.Seq2() {
			table[key.String()] = item.Interface()
		}
		return table, nil
	}
	return nil, fmt.Errorf("AMQP has no type for %v: encode it as a string or []byte", v.Type())
}

// Integer reads a header value that is an integer of any width.
func Integer(value any) (int64, bool) {
	switch v := reflect.ValueOf(value); {
	case v.CanInt():
		return v.Int(), true
	case v.CanUint():
		return int64(min(v.Uint(), math.MaxInt64)), true
	}
	return 0, false
}

// Clone returns a copy of a converted table that shares nothing with it.
func Clone(t amqp.Table) amqp.Table {
	clone := maps.Clone(t)
	for name, value := range clone {
		clone[name] = cloneValue(value)
	}
	return clone
}

func cloneValue(value any) any {
	switch v := value.(type) {
	case amqp.Table:
		return Clone(v)
	case []byte:
		return slices.Clone(v)
	case []any:
		items := slices.Clone(v)
		for i, item := range items {
			items[i] = cloneValue(item)
		}
		return items
	}
	return value
}
