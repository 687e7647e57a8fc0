package pubsubtest_test

import (
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/pubsubtest"
)

func TestCutAroundACommitDecidesWhetherItHappened(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		trigger   pubsubtest.Trigger
		succeeded int
		stored    int
	}{
		"before the commit":        {pubsubtest.Trigger{Method: pubsubtest.TxCommit}, 0, 0},
		"before the second commit": {pubsubtest.Trigger{Method: pubsubtest.MethodID(90, 20), Skip: 1}, 1, 1},
		"before its answer":        {pubsubtest.Trigger{Method: pubsubtest.TxCommitOk, Direction: pubsubtest.ToClient}, 0, 1},
	} {
		t.Run(name, func(t *testing.T) {
			b := pubsubtest.SharedBroker(t)
			p := pubsubtest.NewProxy(t, b.URI())
			_, bystander := dial(t, p.URI())
			_, ch := dial(t, p.URI())
			queue := declare(t, ch, "classic")
			check(t, ch.Tx())

			p.CutOn(pubsubtest.Trigger{Method: pubsubtest.TxCommit, Direction: pubsubtest.ToClient}) // never travels that way
			fired := p.CutOn(tc.trigger)
			commit := func() error {
				check(t, ch.Publish("", queue, false, false, amqp.Publishing{}))
				return ch.TxCommit()
			}
			for range tc.succeeded {
				check(t, commit())
			}
			if commit() == nil {
				t.Fatal("the commit was answered")
			}
			receive(t, fired)
			if q, err := b.Queue(t.Context(), queue); err != nil || q.Ready != tc.stored {
				t.Errorf("got %+v, %v; want %d ready", q, err, tc.stored)
			}

			check(t, bystander.Tx())
			check(t, bystander.TxCommit()) // the trigger is spent
			eventually(t, "only the bystander is open", func() bool { return p.Open() == 1 })
		})
	}
}

func TestCutAfterAMethodDeliversItAndNoAnswer(t *testing.T) {
	t.Parallel()
	const commit = "\x01\x00\x01\x00\x00\x00\x04\x00\x5a\x00\x14\xce"
	f := newFixture(t)
	client, server := f.connect()
	fired := f.CutOn(pubsubtest.Trigger{Method: pubsubtest.TxCommit, After: true})
	send(t, client, commit+commit)
	expect(t, server, commit)
	send(t, server, "answer")
	receive(t, fired)
	expectClosed(t, server)
	expectClosed(t, client)
	eventually(t, "the proxy lets go", func() bool { return f.Open() == 0 })
}
