// Package message checks a publishing before it is written. Most of what it
// refuses would make the broker close the channel or the connection, or would
// be stored and then kill the connection of every consumer it is delivered to.
package message

import (
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"strconv"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/errs"
)

const (
	// FrameSize is RabbitMQ's default frame size. A message's properties and
	// headers must fit into one frame.
	FrameSize = 128 << 10
	// Headroom is the part of a frame left for the headers that the broker
	// adds when it redelivers or dead-letters a message.
	Headroom = 1 << 10
	// MaxName is the longest name, key or string property, in bytes.
	MaxName = 255
	// maxBody is the most that a broker can be configured to take.
	maxBody = 512 << 20
	// MaxTTL is the longest expiry that RabbitMQ accepts: ten years.
	MaxTTL = 315_360_000 * time.Second

	// frameOverhead is the frame's envelope and the fixed-size properties.
	frameOverhead = 8 + 14 + 1 + 1 + 8
)

// Invalid returns an error that matches errs.ErrInvalidMessage.
func Invalid(cause error) error { return fmt.Errorf("%w: %w", errs.ErrInvalidMessage, cause) }

// Check validates a message, and replaces p.Headers by a copy if they hold Go
// types that need converting. It returns the size of the properties frame.
func Check(exchange, key string, p *amqp.Publishing) (int, error) {
	if err := checkProperties(exchange, key, p); err != nil {
		return 0, Invalid(err)
	}
	headers, size, err := Table(p.Headers)
	if err != nil {
		return 0, Invalid(fmt.Errorf("Headers: %w", err))
	}
	for _, name := range [...]string{"CC", "BCC"} {
		if value, ok := headers[name]; ok && !isKeyList(value) {
			return 0, Invalid(fmt.Errorf("header %s must be a list of routing keys, such as []string", name))
		}
	}
	p.Headers = headers
	size += PropertiesSize(p)
	return size, Fits(size, FrameSize-Headroom)
}

// Fits returns an error if a properties frame of that size exceeds the limit.
func Fits(size, limit int) error {
	if size <= limit {
		return nil
	}
	return Invalid(fmt.Errorf("the headers and properties take %d bytes, over the limit of %d: move data into the body", size, limit))
}

type property struct{ name, value string }

func stringProperties(p *amqp.Publishing) [9]property {
	return [...]property{
		{"ContentType", p.ContentType}, {"ContentEncoding", p.ContentEncoding},
		{"CorrelationId", p.CorrelationId}, {"ReplyTo", p.ReplyTo},
		{"Expiration", p.Expiration}, {"MessageId", p.MessageId},
		{"Type", p.Type}, {"UserId", p.UserId}, {"AppId", p.AppId},
	}
}

// PropertiesSize returns an upper bound on the size of p's properties frame,
// without the headers.
func PropertiesSize(p *amqp.Publishing) int {
	size := frameOverhead
	for _, s := range stringProperties(p) {
		size += 1 + len(s.value)
	}
	return size
}

// CheckLength returns an error that names field if value is over MaxName.
func CheckLength(field, value string) error {
	if len(value) > MaxName {
		return fmt.Errorf("%s is %d bytes long, over AMQP's limit of %d", field, len(value), MaxName)
	}
	return nil
}

func checkProperties(exchange, key string, p *amqp.Publishing) error {
	if err := CheckLength("Exchange", exchange); err != nil {
		return err
	}
	if err := CheckLength("RoutingKey", key); err != nil {
		return err
	}
	for _, s := range stringProperties(p) {
		if err := CheckLength(s.name, s.value); err != nil {
			return err
		}
	}
	switch {
	case p.DeliveryMode > amqp.Persistent:
		return fmt.Errorf("DeliveryMode is %d: use amqp.Persistent or amqp.Transient", p.DeliveryMode)
	case p.Expiration != "" && !isExpiration(p.Expiration):
		return fmt.Errorf("Expiration is %q: use a whole number of milliseconds, up to %d", p.Expiration, MaxTTL.Milliseconds())
	case p.ReplyTo == "amq.rabbitmq.reply-to":
		return fmt.Errorf("ReplyTo is %q, which needs a consumer on the publishing channel: use a reply queue", p.ReplyTo)
	case len(p.Body) > maxBody:
		return fmt.Errorf("Body is %d bytes long, and no broker takes more than %d", len(p.Body), maxBody)
	}
	return nil
}

func isExpiration(text string) bool {
	ms, err := strconv.ParseInt(text, 10, 64)
	return err == nil && ms >= 0 && ms <= MaxTTL.Milliseconds()
}

func isKeyList(value any) bool {
	keys, ok := value.([]any)
	for _, key := range keys {
		if text, isText := key.(string); !isText || len(text) > MaxName {
			return false
		}
	}
	return ok
}

// Stamp fills in the unset properties that have defaults. It reports whether it
// made up the MessageId, which then no other message has.
func Stamp(p *amqp.Publishing, now time.Time) (unique bool) {
	if p.DeliveryMode == 0 {
		p.DeliveryMode = amqp.Persistent
	}
	if p.Timestamp.IsZero() {
		p.Timestamp = now
	}
	if p.MessageId != "" {
		return false
	}
	// 128 bits from the runtime's ChaCha8 generator, which takes no lock.
	var id [16]byte
	binary.LittleEndian.PutUint64(id[:8], rand.Uint64())
	binary.LittleEndian.PutUint64(id[8:], rand.Uint64())
	var text [22]byte
	base64.RawURLEncoding.Encode(text[:], id[:])
	p.MessageId = string(text[:])
	return true
}

// FromDelivery returns a delivery's properties and body, sharing its headers.
func FromDelivery(d *amqp.Delivery) amqp.Publishing {
	return amqp.Publishing{
		Headers: d.Headers, ContentType: d.ContentType, ContentEncoding: d.ContentEncoding,
		DeliveryMode: d.DeliveryMode, Priority: d.Priority, CorrelationId: d.CorrelationId,
		ReplyTo: d.ReplyTo, Expiration: d.Expiration, MessageId: d.MessageId, Timestamp: d.Timestamp,
		Type: d.Type, UserId: d.UserId, AppId: d.AppId, Body: d.Body,
	}
}
