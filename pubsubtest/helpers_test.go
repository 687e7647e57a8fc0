package pubsubtest_test

import (
	"crypto/rand"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/pubsubtest"
)

const patience = time.Minute

func TestMain(m *testing.M) { pubsubtest.Main(m) }

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func eventually(t *testing.T, what string, ok func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !ok(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}

func receive[T any](t *testing.T, ch <-chan T) T {
	t.Helper()
	select {
	case v := <-ch:
		return v
	case <-time.After(patience):
		t.Fatal("timed out waiting on a channel")
		panic("unreachable")
	}
}

func dial(t *testing.T, uri string) (*amqp.Connection, *amqp.Channel) {
	t.Helper()
	conn, err := amqp.DialConfig(uri, amqp.Config{Properties: amqp.Table{"connection_name": t.Name()}})
	check(t, err)
	t.Cleanup(func() { _ = conn.CloseDeadline(time.Now().Add(time.Second)) })
	ch, err := conn.Channel()
	check(t, err)
	return conn, ch
}

// unique returns a name that no other test, and no repeat of this one, uses.
func unique(t *testing.T) string { return t.Name() + "." + rand.Text() }

func declare(t *testing.T, ch *amqp.Channel, kind string) string {
	t.Helper()
	q, err := ch.QueueDeclare(unique(t), true, false, false, false, amqp.Table{"x-queue-type": kind})
	check(t, err)
	return q.Name
}

// publish stores a message and reports whether the broker confirmed it.
func publish(t *testing.T, ch *amqp.Channel, queue string) bool {
	t.Helper()
	check(t, ch.Confirm(false))
	confirm, err := ch.PublishWithDeferredConfirm("", queue, false, false, amqp.Publishing{DeliveryMode: amqp.Persistent})
	check(t, err)
	receive(t, confirm.Done())
	return confirm.Acked()
}
