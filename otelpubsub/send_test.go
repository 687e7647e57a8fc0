package otelpubsub_test

import (
	"context"
	"maps"
	"net"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/mo"
	"go.opentelemetry.io/otel/codes"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/otelpubsub"
	"github.com/pubsub/pubsub/pubsubtest"
)

func TestSpansAndMetricsFollowTheConventions(t *testing.T) {
	r := newRig(t)
	conn := r.connect()
	p, c := r.Pair(conn, pubsub.ConsumerOptions{})
	ctx, request := r.tracer.Start(r.Ctx(), "request")
	headers := amqp.Table{"tenant": "a"}
	r.Must(p.Publish(ctx, "order.new", amqp.Publishing{MessageId: "m1", CorrelationId: "c1", Headers: headers, Body: []byte("hello")}))
	r.Expect(c, "hello")
	testkit.Equal(t, "the caller's headers", headers, amqp.Table{"tenant": "a"})

	host, port, err := net.SplitHostPort(conn.Stats().Addr)
	r.Must(err)
	join := func(parts ...attrs) attrs {
		all := attrs{"messaging.system.name": "rabbitmq", "server.address": host, "server.port": port, "pubsub.connection.name": r.Queue}
		for _, part := range parts {
			maps.Copy(all, part)
		}
		return all
	}
	sending := attrs{
		"messaging.operation.name": "send", "messaging.operation.type": "send",
		"messaging.destination.template": r.Exchange, "pubsub.producer.name": "producer",
	}
	processing := attrs{
		"messaging.operation.name": "process", "messaging.operation.type": "process",
		"messaging.destination.template": r.Queue, "pubsub.consumer.name": "consumer",
	}
	message := attrs{
		"messaging.client.id": r.Queue, "rabbitmq.destination.routing_key": "order.new", "messaging.message.id": "m1",
		"messaging.message.conversation_id": "c1", "messaging.message.body.size": "5",
	}
	acked := attrs{"pubsub.outcome": "ack"}

	send, process := r.sends(1)[0], r.processes(1)[0]
	testkit.Equal(t, "names", []string{send.Name(), process.Name()}, []string{"send " + r.Exchange, "process " + r.Queue})
	testkit.Equal(t, "send", attrsOf(send.Attributes()), join(sending, message, attrs{"messaging.destination.name": r.Exchange + ":order.new"}))
	testkit.Equal(t, "process", attrsOf(process.Attributes()), join(processing, message, acked, attrs{
		"messaging.destination.name":    r.Exchange + ":order.new:" + r.Queue,
		"rabbitmq.message.delivery_tag": "1", "pubsub.message.attempts": "0", "pubsub.message.redelivered": "false",
	}))
	r.childOf(send, request.SpanContext())
	r.childOf(process, send.SpanContext())
	r.linksTo(process, send.SpanContext())
	for _, sp := range []span{send, process} {
		testkit.Equal(t, "status", sp.Status().Code, codes.Unset)
		testkit.Equal(t, "scope", sp.InstrumentationScope().Name, otelpubsub.ScopeName)
		testkit.Equal(t, "schema", sp.InstrumentationScope().SchemaURL, "https://opentelemetry.io/schemas/1.45.0")
	}

	connection := attrs{"messaging.system.name": "rabbitmq", "pubsub.connection.name": r.Queue}
	got := r.collect()
	for _, points := range got {
		points[0].sum = 0
	}
	testkit.Equal(t, "metrics", got, map[string][]point{
		"messaging.client.sent.messages":      {{labels: join(sending), value: 1}},
		"messaging.client.operation.duration": {{labels: join(sending), value: 1}},
		"messaging.client.consumed.messages":  {{labels: join(processing), value: 1}},
		"messaging.process.duration":          {{labels: join(processing, acked), value: 1}},
		"pubsub.producer.in_flight":           {{labels: join(sending)}},
		"pubsub.consumer.unsettled":           {{labels: join(processing)}},
		"pubsub.consumer.retries":             {{labels: join(processing)}},
		"pubsub.consumer.dead_letters":        {{labels: join(processing)}},
		"pubsub.connection.up":                {{labels: connection, value: 1}},
		"pubsub.connection.blocked":           {{labels: connection}},
		"pubsub.connection.reconnects":        {{labels: connection}},
		"pubsub.connection.blocked_time":      {{labels: connection}},
	})
}

func TestEveryWayOfPublishingGivesEachMessageItsOwnSpan(t *testing.T) {
	r := newRig(t)
	conn := r.connect()
	plain, c := r.Pair(conn, pubsub.ConsumerOptions{})
	wrapped := r.Producer(conn, pubsub.ProducerOptions{
		Exchange: r.Topic(), Middleware: []pubsub.ProducerMiddleware{func(next pubsub.PublishFunc) pubsub.PublishFunc { return next }},
	})
	ctx, request := r.tracer.Start(r.Ctx(), "request")
	msg := pubsub.Message{Publishing: amqp.Publishing{Headers: amqp.Table{"shared": true}}}
	for _, p := range []*pubsub.Producer{plain, wrapped} {
		r.Must(p.PublishAsync(ctx, msg).Wait(ctx))
		r.Must(p.PublishBatch(ctx, []pubsub.Message{msg, msg, msg}))
	}
	r.Expect(c, make([]string, 8)...)
	processes := r.processes(8)
	for i, send := range r.sends(8) {
		r.childOf(send, request.SpanContext())
		r.childOf(processes[i], send.SpanContext())
	}
	r.is(8, "messaging.client.sent.messages")
	r.is(0, "pubsub.producer.in_flight")
}

func TestAFailedSendSaysWhatBecameOfTheMessage(t *testing.T) {
	r := newRig(t)
	p := r.Producer(r.connect(), pubsub.ProducerOptions{Exchange: r.Topic()})
	ended, cancel := context.WithCancel(r.Ctx())
	cancel()
	for i, test := range []struct {
		errorType string
		ctx       context.Context
		msg       pubsub.Message
		sent      float64
	}{
		{"unroutable", r.Ctx(), pubsub.Message{}, 1},
		{"refused", r.Ctx(), pubsub.Message{Exchange: mo.Some("missing-" + r.Exchange)}, 1},
		{"invalid_message", r.Ctx(), pubsub.Message{Publishing: amqp.Publishing{Expiration: "soon"}}, 0},
		{"not_sent", ended, pubsub.Message{}, 0},
	} {
		err := p.PublishMessage(test.ctx, test.msg)
		send := r.sends(i + 1)[i]
		r.has(send, attrs{"error.type": test.errorType})
		testkit.Equal(t, "status", send.Status().Code, codes.Error)
		testkit.Equal(t, "description", send.Status().Description, err.Error())
		r.is(1, "messaging.client.operation.duration", "error.type="+test.errorType)
		r.is(test.sent, "messaging.client.sent.messages", "error.type="+test.errorType)
	}
	r.is(0, "pubsub.producer.in_flight")
}

func TestASendIsInFlightUntilItsResult(t *testing.T) {
	r := newRig(t)
	conn, proxy := r.proxied()
	p, c := r.Producer(conn, pubsub.ProducerOptions{}), r.Consumer(r.Connect(), pubsub.ConsumerOptions{})
	proxy.Drop(pubsubtest.ToClient)
	ctx, cancel := context.WithCancel(r.Ctx())
	confirmation := p.PublishAsync(ctx, testkit.Text(r.Queue, "a"))
	r.Expect(c, "a")
	r.is(1, "pubsub.producer.in_flight")
	r.sends(0)
	cancel()
	testkit.ErrorIs(t, confirmation.Wait(r.Ctx()), pubsub.ErrUnconfirmed)
	r.has(r.sends(1)[0], attrs{"error.type": "unconfirmed"})
	r.is(0, "pubsub.producer.in_flight")
	proxy.Cut()
}

func TestAResentMessageHasOneSpan(t *testing.T) {
	r := newRig(t)
	conn, proxy := r.proxied()
	p, c := r.Pair(conn, pubsub.ConsumerOptions{})
	cut := proxy.CutOn(pubsubtest.Trigger{Method: pubsubtest.BasicPublish})
	r.Send(p, "k", "a")
	testkit.AwaitClosed(t, cut)
	r.Expect(c, "a")
	r.childOf(r.processes(1)[0], r.sends(1)[0].SpanContext())
	r.is(1, "messaging.client.sent.messages", "error.type=")
}
