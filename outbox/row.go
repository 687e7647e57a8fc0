package outbox

import (
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/samber/mo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/message"
	"github.com/pubsub/pubsub/internal/msgjson"
)

// format versions the envelope. A relay keeps, and does not publish, a row of any other.
const format = 1

// row is a message as the table holds it.
type row struct {
	id       int64
	attempts int
	size     int // of envelope and body, known before they are read
	format   int
	envelope []byte
	body     []byte
}

// envelope is all of a message but its body.
type envelope struct {
	// Exchange hides the record's, because unset is not the same as "", the default exchange.
	Exchange *msgjson.Text `json:"exchange,omitempty"`
	msgjson.Record
	Delay time.Duration `json:"delay_ns,omitempty"`
}

func encode(msg pubsub.Message) (row, error) {
	body := msg.Body
	if body == nil {
		body = []byte{} // nil would be NULL
	}
	msg.Body = nil
	e := envelope{Record: msgjson.NewRecord("", msg.RoutingKey, msg.Publishing), Delay: msg.Delay}
	if name, ok := msg.Exchange.Get(); ok {
		e.Exchange = new(msgjson.Text(name))
	}
	data, err := json.Marshal(e)
	if err != nil {
		return row{}, message.Invalid(err)
	}
	return row{size: len(data) + len(body), format: format, envelope: data, body: body}, nil
}

func (r row) decode() (pubsub.Message, error) {
	if r.format != format {
		return pubsub.Message{}, fmt.Errorf("the row has format %d and this relay reads format %d: upgrade the relay", r.format, format)
	}
	var e envelope
	if err := json.Unmarshal(r.envelope, &e); err != nil {
		return pubsub.Message{}, fmt.Errorf("the row's envelope is damaged: %w", err)
	}
	publishing, err := e.Publishing()
	publishing.Body = r.body
	msg := pubsub.Message{RoutingKey: string(e.RoutingKey), Delay: e.Delay, Publishing: publishing}
	if e.Exchange != nil {
		msg.Exchange = mo.Some(string(*e.Exchange))
	}
	return msg, err
}

// fitting returns how many of the first rows fit in limit bytes. One always does.
func fitting(rows []row, limit int) int {
	for i, r := range rows {
		if limit -= r.size; limit < 0 {
			return max(i, 1)
		}
	}
	return len(rows)
}

const maxErrorText = 1000

// errorText returns err as short, printable ASCII. An error can quote any bytes of a message,
// and if the database refused the text, the whole batch would fail for ever.
func errorText(err error) string {
	text := err.Error()
	quoted := strconv.QuoteToASCII(text[:min(len(text), maxErrorText)])
	return strings.ReplaceAll(quoted[1:len(quoted)-1], `\"`, `"`)
}
