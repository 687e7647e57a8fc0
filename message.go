package pubsub

import (
	"maps"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/mo"

	"github.com/pubsub/pubsub/internal/message"
)

// Message is a publishing and where it goes.
//
// Unset fields become: persistent delivery, a unique MessageId, and the current
// Timestamp. Header values can be of any integer, float, bool or string type,
// []byte, time.Time, amqp.Decimal, or slices and string-keyed maps of those.
type Message struct {
	// Exchange defaults to the producer's. Another one must exist already.
	Exchange   mo.Option[string]
	RoutingKey string
	// Delay makes the broker hold the message, and route it when it falls due.
	// It is rounded up like a retry's delay. Zero or less is no delay.
	//
	// Through the default exchange, the queue must exist. Through any other, the
	// route is not known yet, so the producer needs AllowUnroutable.
	Delay time.Duration
	amqp.Publishing
}

// Prepare returns the message as a Producer would send it: with its defaults
// filled in, and its headers in AMQP's types. An error matches ErrInvalidMessage.
//
// Publishing does this by itself. Prepare is for those who store a message to
// publish it later, or who want its MessageId first.
func (m Message) Prepare() (Message, error) {
	message.Stamp(&m.Publishing, time.Now())
	_, err := m.check(m.Exchange.OrEmpty())
	return m, err
}

// check converts the headers, and returns the size of the properties frame.
func (m *Message) check(exchange string) (int, error) {
	if m.Delay > 0 {
		if err := checkDelay("Delay", m.Delay); err != nil {
			return 0, message.Invalid(err)
		}
	}
	return message.Check(exchange, m.RoutingKey, &m.Publishing)
}

// ownHeaders gives the message a table of its own that can be added to.
func (m *Message) ownHeaders() {
	headers := make(amqp.Table, len(m.Headers)+2)
	maps.Copy(headers, m.Headers)
	m.Headers = headers
}
