package testkit

import (
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/pubsubtest"
)

// Raw returns a plain amqp091-go channel in confirm mode, on a connection of its
// own, to act and look without the library.
func (r *Rig) Raw() *amqp.Channel {
	r.T.Helper()
	return r.RawAt(r.URI)
}

// RawAt is Raw with another URI.
func (r *Rig) RawAt(uri string) *amqp.Channel {
	r.T.Helper()
	conn, err := amqp.Dial(uri)
	r.Must(err)
	r.T.Cleanup(func() { _ = conn.Close() })
	ch, err := conn.Channel()
	r.Must(err)
	r.Must(ch.Confirm(false))
	return ch
}

// RawPublish publishes on a channel from Raw, and waits for the confirm.
func (r *Rig) RawPublish(ch *amqp.Channel, exchange, key string, msg amqp.Publishing) {
	r.T.Helper()
	confirm, err := ch.PublishWithDeferredConfirm(exchange, key, false, false, msg)
	r.Must(err)
	acked, err := confirm.WaitContext(r.Ctx())
	r.Must(err)
	Equal(r.T, "raw publish confirmed", acked, true)
}

// Take waits for a message in queue and removes it, without the library.
func (r *Rig) Take(ch *amqp.Channel, queue string) (d amqp.Delivery) {
	r.T.Helper()
	Eventually(r.T, "a message in "+queue, func() (found bool) {
		var err error
		d, found, err = ch.Get(queue, true)
		r.Must(err)
		return found
	})
	return d
}

// Drain removes and returns the ready messages of queue, without the library.
func (r *Rig) Drain(queue string) []amqp.Delivery {
	r.T.Helper()
	ch := r.Raw()
	state, err := ch.QueueDeclarePassive(queue, false, false, false, false, nil)
	r.Must(err)
	deliveries, err := ch.Consume(queue, "", true, false, false, false, nil)
	r.Must(err)
	all := make([]amqp.Delivery, state.Messages)
	for i := range all {
		all[i] = Receive(r.T, deliveries)
	}
	r.Must(ch.Close())
	return all
}

// AwaitQueue waits until the broker's view of a queue satisfies ok. It needs a Broker.
func (r *Rig) AwaitQueue(queue string, ok func(pubsubtest.QueueInfo) bool) {
	r.T.Helper()
	var info pubsubtest.QueueInfo
	var err error
	if !poll(func() bool {
		info, err = r.Broker.Queue(r.Ctx(), queue)
		return err == nil && ok(info)
	}) {
		r.T.Fatalf("queue %s never reached the expected state: %+v, error %v", queue, info, err)
	}
}

// AwaitCounts waits until a queue holds exactly these numbers of messages.
func (r *Rig) AwaitCounts(queue string, ready, unacked int) {
	r.T.Helper()
	r.AwaitQueue(queue, func(q pubsubtest.QueueInfo) bool { return q.Ready == ready && q.Unacked == unacked })
}
