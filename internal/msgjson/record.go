package msgjson

import (
	"errors"
	"time"
	"unicode/utf8"

	amqp "github.com/rabbitmq/amqp091-go"
)

// Record is a whole message, for encoding/json. It has no JSON methods of its own, so a
// struct can embed it and add fields.
type Record struct {
	Exchange        Text   `json:"exchange"`
	RoutingKey      Text   `json:"routing_key"`
	MessageID       Text   `json:"message_id,omitempty"`
	CorrelationID   Text   `json:"correlation_id,omitempty"`
	Timestamp       Time   `json:"timestamp,omitzero"`
	Type            Text   `json:"type,omitempty"`
	ContentType     Text   `json:"content_type,omitempty"`
	ContentEncoding Text   `json:"content_encoding,omitempty"`
	DeliveryMode    uint8  `json:"delivery_mode,omitempty"`
	Priority        uint8  `json:"priority,omitempty"`
	ReplyTo         Text   `json:"reply_to,omitempty"`
	Expiration      Text   `json:"expiration,omitempty"`
	UserID          Text   `json:"user_id,omitempty"`
	AppID           Text   `json:"app_id,omitempty"`
	Headers         Table  `json:"headers,omitempty"`
	Body            Text   `json:"body,omitempty"`        // a body that is valid UTF-8
	BodyBase64      []byte `json:"body_base64,omitempty"` // any other body
}

// NewRecord returns the record of a message. It shares msg's headers and body.
func NewRecord(exchange, routingKey string, msg amqp.Publishing) Record {
	r := Record{
		Exchange:        Text(exchange),
		RoutingKey:      Text(routingKey),
		MessageID:       Text(msg.MessageId),
		CorrelationID:   Text(msg.CorrelationId),
		Timestamp:       Time(msg.Timestamp),
		Type:            Text(msg.Type),
		ContentType:     Text(msg.ContentType),
		ContentEncoding: Text(msg.ContentEncoding),
		DeliveryMode:    msg.DeliveryMode,
		Priority:        msg.Priority,
		ReplyTo:         Text(msg.ReplyTo),
		Expiration:      Text(msg.Expiration),
		UserID:          Text(msg.UserId),
		AppID:           Text(msg.AppId),
		Headers:         Table(msg.Headers),
	}
	if utf8.Valid(msg.Body) {
		r.Body = Text(msg.Body)
	} else {
		r.BodyBase64 = msg.Body
	}
	return r
}

// FromDelivery returns the record of a delivered message.
func FromDelivery(d amqp.Delivery) Record {
	return NewRecord(d.Exchange, d.RoutingKey, amqp.Publishing{
		Headers:         d.Headers,
		ContentType:     d.ContentType,
		ContentEncoding: d.ContentEncoding,
		DeliveryMode:    d.DeliveryMode,
		Priority:        d.Priority,
		CorrelationId:   d.CorrelationId,
		ReplyTo:         d.ReplyTo,
		Expiration:      d.Expiration,
		MessageId:       d.MessageId,
		Timestamp:       d.Timestamp,
		Type:            d.Type,
		UserId:          d.UserId,
		AppId:           d.AppId,
		Body:            d.Body,
	})
}

// Publishing returns the record's properties, headers and body. It fails if the record has two bodies.
func (r Record) Publishing() (amqp.Publishing, error) {
	body := r.BodyBase64
	if r.Body != "" {
		if len(body) > 0 {
			return amqp.Publishing{}, errors.New("both body and body_base64 are set")
		}
		body = []byte(r.Body)
	}
	return amqp.Publishing{
		Headers:         amqp.Table(r.Headers),
		ContentType:     string(r.ContentType),
		ContentEncoding: string(r.ContentEncoding),
		DeliveryMode:    r.DeliveryMode,
		Priority:        r.Priority,
		CorrelationId:   string(r.CorrelationID),
		ReplyTo:         string(r.ReplyTo),
		Expiration:      string(r.Expiration),
		MessageId:       string(r.MessageID),
		Timestamp:       time.Time(r.Timestamp),
		Type:            string(r.Type),
		UserId:          string(r.UserID),
		AppId:           string(r.AppID),
		Body:            body,
	}, nil
}

// Table is an amqp.Table that encoding/json writes as MarshalTable does.
type Table amqp.Table

// MarshalJSON implements json.Marshaler.
func (t Table) MarshalJSON() ([]byte, error) { return MarshalTable(amqp.Table(t)) }

// UnmarshalJSON implements json.Unmarshaler.
func (t *Table) UnmarshalJSON(data []byte) error {
	table, err := UnmarshalTable(data)
	*t = Table(table)
	return err
}

// Text is a string that keeps its bytes in JSON even when they are not UTF-8.
type Text string

// MarshalJSON implements json.Marshaler.
func (t Text) MarshalJSON() ([]byte, error) { return marshal(encodeString(string(t))) }

// UnmarshalJSON implements json.Unmarshaler.
func (t *Text) UnmarshalJSON(data []byte) error {
	tree, err := parse(data)
	if err != nil || tree == nil {
		return err
	}
	value, err := decodeValue(tree, 0)
	text, ok := value.(string)
	if err != nil || !ok {
		return errors.Join(errors.New("a property or body must be a JSON string"), err)
	}
	*t = Text(text)
	return nil
}

// Time is a time that JSON can hold whatever its year: RFC 3339, or Unix seconds.
type Time time.Time

// IsZero reports whether t is unset.
func (t Time) IsZero() bool { return time.Time(t).IsZero() }

// MarshalJSON implements json.Marshaler.
func (t Time) MarshalJSON() ([]byte, error) { return marshal(encodeTime(time.Time(t))) }

// UnmarshalJSON implements json.Unmarshaler.
func (t *Time) UnmarshalJSON(data []byte) error {
	tree, err := parse(data)
	if err != nil || tree == nil {
		return err
	}
	text, ok := scalarText(tree)
	if !ok {
		return errors.New("a timestamp must be RFC 3339 text or Unix seconds")
	}
	parsed, err := decodeTime(text)
	*t = Time(parsed)
	return err
}
