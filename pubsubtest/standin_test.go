package pubsubtest_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"
	"github.com/samber/mo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/pubsubtest"
)

func ExampleHandle() {
	var out pubsubtest.Producer
	handler := pubsub.JSON(func(ctx context.Context, order struct{ ID int }, _ pubsub.Delivery) error {
		return pubsub.PublishJSON(ctx, &out, "invoice.created", order)
	})

	good := pubsubtest.Handle(handler, amqp.Delivery{Body: []byte(`{"ID": 7}`)}, pubsubtest.DeliveryOptions{})
	bad := pubsubtest.Handle(handler, amqp.Delivery{Body: []byte(`not JSON`)}, pubsubtest.DeliveryOptions{})
	fmt.Println(good.Outcome, bad.Outcome, out.Messages()[0].RoutingKey)
	// Output: ack dead_letter invoice.created
}

func TestADeliveryRecordsItsOneSettlement(t *testing.T) {
	cause := errors.New("failed")
	postponed := pubsub.Postpone(time.Minute)
	for _, tc := range []struct {
		settle func(pubsub.Delivery) error
		want   pubsubtest.Settlement
	}{
		{func(d pubsub.Delivery) error { return d.Ack(false) }, pubsubtest.Settlement{Outcome: pubsub.OutcomeAck}},
		{func(d pubsub.Delivery) error { return d.Nack(false, true) }, pubsubtest.Settlement{Outcome: pubsub.OutcomeRequeue}},
		{func(d pubsub.Delivery) error { return d.Reject(false) }, pubsubtest.Settlement{Outcome: pubsub.OutcomeRetry}},
		{func(d pubsub.Delivery) error { return d.RejectWithRetry(time.Second) }, pubsubtest.Settlement{Outcome: pubsub.OutcomeRetry, Delay: mo.Some(time.Second)}},
		{func(d pubsub.Delivery) error { return d.DeadLetter(cause) }, pubsubtest.Settlement{Outcome: pubsub.OutcomeDeadLetter, Cause: cause}},
		{func(d pubsub.Delivery) error { return d.Settle(postponed) }, pubsubtest.Settlement{Outcome: pubsub.OutcomePostpone, Delay: mo.Some(time.Minute), Cause: postponed}},
	} {
		d, recorder := pubsubtest.NewDelivery(amqp.Delivery{}, pubsubtest.DeliveryOptions{Queue: "orders", Attempts: 2})
		testkit.Equal(t, "state", []any{d.Queue(), d.Attempts(), recorder.Settlement()}, []any{"orders", 2, pubsubtest.Settlement{}})
		testkit.Equal(t, "error", tc.settle(d), nil)
		testkit.ErrorIs(t, d.Ack(false), pubsub.ErrAlreadySettled)
		testkit.Equal(t, "settlement", recorder.Settlement(), tc.want)
	}
}

func TestADeliveryGoesStaleWithItsContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	d, _ := pubsubtest.NewDelivery(amqp.Delivery{}, pubsubtest.DeliveryOptions{Context: ctx})
	cancel()
	testkit.ErrorIs(t, d.Ack(false), pubsub.ErrStaleDelivery)
}

func TestTheProducerRecordsOnlyWhatSucceeds(t *testing.T) {
	p := pubsubtest.Producer{Fail: func(msg pubsub.Message) error {
		return lo.Ternary(msg.RoutingKey == "nowhere", pubsub.ErrUnroutable, nil)
	}}
	reused := testkit.Text("k", "first")
	testkit.Equal(t, "error", p.PublishAsync(t.Context(), reused).Wait(t.Context()), nil)
	reused.Body[0] = '!'
	err := p.PublishBatch(t.Context(), []pubsub.Message{testkit.Text("nowhere", ""), testkit.Text("k", "second"), {Publishing: amqp.Publishing{Expiration: "soon"}}})
	testkit.ErrorIs(t, err, pubsub.ErrUnroutable, pubsub.ErrInvalidMessage)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	testkit.ErrorIs(t, p.Publish(ended, "k", amqp.Publishing{}), pubsub.ErrNotSent, context.Canceled)
	testkit.Equal(t, "recorded", lo.Map(p.Messages(), func(m pubsub.Message, _ int) string { return fmt.Sprint(string(m.Body), m.MessageId != "") }), []string{"firsttrue", "secondtrue"})
}
