// Package envelope turns a message into the copy that waits in a ladder or lies
// in a dead-letter queue, and turns such a copy back into the original.
//
// These headers are stored on users' brokers: a name or a meaning here can be
// added to, but never changed.
package envelope

import (
	"maps"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/ladder"
	"github.com/pubsub/pubsub/internal/message"
	"github.com/pubsub/pubsub/internal/msgjson"
)

// names are the headers that both kinds of copy have. The two sets differ so
// that a dead letter can itself be retried.
type names struct {
	exchange string // the original exchange
	attempts string
	kept     string // a table of what cannot stay in its place on a copy
	packed   string // how many bytes at the start of the body are the headers
}

var (
	waiting = names{"x-pubsub-exchange", "x-pubsub-attempts", "x-pubsub-kept", "x-pubsub-packed"}
	dead    = names{"x-pubsub-dead-exchange", "x-pubsub-dead-attempts", "x-pubsub-dead-kept", "x-pubsub-dead-packed"}
)

// Entries of the kept table that are properties. The others are headers.
const (
	keptUserID     = "user-id"    // only its owner may publish it
	keptExpiration = "expiration" // would shorten a delay, or empty a dead-letter queue
	keptPriority   = "priority"   // would let a later message hold up an earlier one in a rung
)

const deathHeader = "x-death"

// spareItems is more headers than the library and the broker add to a copy.
const spareItems = 32

// isDeathHeader reports whether the broker writes name when it dead-letters. Left
// on a copy, these can make it see a cycle and drop the message.
func isDeathHeader(name string) bool {
	return name == deathHeader || strings.HasPrefix(name, "x-first-death-") || strings.HasPrefix(name, "x-last-death-")
}

func isRoutingHeader(name string) bool { return name == "CC" || name == "BCC" }

// isSpent reports whether a header is about one delivery or one trip through a
// ladder, and so never belongs on a copy.
func isSpent(name string) bool {
	switch name {
	case "x-delivery-count", "x-acquired-count", probeHeader,
		waiting.exchange, waiting.attempts, waiting.kept, waiting.packed:
		return true
	}
	return ladder.IsHeader(name)
}

// draft is a copy in the making.
type draft struct {
	amqp.Publishing            // Headers are the user's, in a new table
	size            int        // of those headers
	kept            amqp.Table // may be nil
}

// newDraft copies p without the headers that drop selects, and with those that
// keep selects set aside.
func newDraft(p amqp.Publishing, drop, keep func(string) bool) draft {
	d := draft{Publishing: p}
	d.Headers = make(amqp.Table, len(p.Headers)+4)
	for name, value := range p.Headers {
		if drop(name) {
			continue
		}
		// Only a header that the application added to a delivery can fail here.
		// Leaving it out is better than a message that cannot be retried.
		value, size, err := message.Field(name, value)
		switch {
		case err != nil:
		case keep(name):
			d.keep(name, value)
		default:
			d.Headers[name] = value
			d.size += size
		}
	}
	if d.Expiration != "" {
		d.keep(keptExpiration, d.Expiration)
		d.Expiration = ""
	}
	return d
}

func (d *draft) keep(name string, value any) {
	if d.kept == nil {
		d.kept = amqp.Table{}
	}
	d.kept[name] = value
}

func (d *draft) keepUserID() {
	if d.UserId != "" {
		d.keep(keptUserID, d.UserId)
		d.UserId = ""
	}
}

func (d *draft) keepPriority() {
	if d.Priority != 0 {
		d.keep(keptPriority, int32(d.Priority))
		d.Priority = 0
	}
}

// frameSize returns the size of the properties frame so far.
func (d *draft) frameSize(n names) int {
	size := d.size + message.PropertiesSize(&d.Publishing)
	if d.kept != nil {
		_, keptSize, err := message.Field(n.kept, d.kept)
		if err != nil {
			return message.FrameSize + 1 // it travels only in the body
		}
		size += keptSize
	}
	return size
}

// seal adds the kept table. If the frame would then exceed limit, all the
// headers so far move to the start of the body: a frame that is too large kills
// the connection of every consumer that it is delivered to.
func (d *draft) seal(n names, limit int) {
	if d.kept != nil {
		d.Headers[n.kept] = d.kept
	}
	if d.frameSize(n) <= limit && len(d.Headers) <= message.MaxItems-spareItems {
		return
	}
	packed, err := msgjson.MarshalTable(d.Headers)
	if err != nil {
		return // the copy is then refused as too large, and the original stays
	}
	d.Headers = amqp.Table{n.packed: int64(len(packed))}
	d.Body = append(packed, d.Body...)
}

// unpack moves headers back out of the body. It is done however the message
// came, since the body is of no use otherwise.
func unpack(d *amqp.Delivery, n names) {
	length, ok := message.Integer(d.Headers[n.packed])
	if !ok || length < 0 || length > int64(len(d.Body)) {
		return
	}
	if headers, err := msgjson.UnmarshalTable(d.Body[:length]); err == nil {
		delete(d.Headers, n.packed)
		maps.Copy(d.Headers, headers)
		d.Body = d.Body[length:]
	}
}

// restoreKept puts back what was set aside.
func restoreKept(d *amqp.Delivery, n names) {
	kept, _ := d.Headers[n.kept].(amqp.Table)
	delete(d.Headers, n.kept)
	for name, value := range kept {
		switch name {
		case keptUserID:
			d.UserId, _ = value.(string)
		case keptExpiration:
			d.Expiration, _ = value.(string)
		case keptPriority:
			priority, _ := message.Integer(value)
			d.Priority = uint8(min(max(priority, 0), 255))
		default:
			d.Headers[name] = value
		}
	}
}

// count reads an attempts header, which anybody may have written.
func count(value any) int {
	n, _ := message.Integer(value)
	return int(min(max(n, 0), MaxAttempts))
}

// MaxAttempts is where the count of attempts stops growing.
const MaxAttempts = 1<<31 - 2

func text(headers amqp.Table, name string) string {
	s, _ := headers[name].(string)
	return s
}
