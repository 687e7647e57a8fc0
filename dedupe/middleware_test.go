package dedupe_test

import (
	"context"
	"slices"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/dedupe"
)

// answers is an Acknowledger that notes what it is told.
type answers []string

func (a *answers) note(answer string) error {
	*a = append(*a, answer)
	return nil
}

func (a *answers) Ack(uint64, bool) error        { return a.note("ack") }
func (a *answers) Nack(uint64, bool, bool) error { return a.note("nack") }
func (a *answers) Reject(uint64, bool) error     { return a.note("reject") }

func TestHandlersOwnRejectionDoesNotMarkItsKeyDone(t *testing.T) {
	var got answers
	middleware := newGuard(t, dedupe.Options{}).Middleware(nil)
	for _, settle := range []func(pubsub.Delivery) error{
		func(d pubsub.Delivery) error { return d.Reject(false) },
		func(d pubsub.Delivery) error { return d.Nack(false, true) },
		func(d pubsub.Delivery) error { return d.Ack(false) },
		func(pubsub.Delivery) error { return got.note("ran a duplicate") },
	} {
		handler := middleware(func(_ context.Context, d pubsub.Delivery) error { return settle(d) })
		if err := handler(t.Context(), pubsub.Delivery{Delivery: amqp.Delivery{Acknowledger: &got, MessageId: "a"}}); err != nil {
			t.Fatal(err)
		}
	}
	if !slices.Equal(got, answers{"reject", "nack", "ack"}) {
		t.Errorf("got %q", got)
	}
}
