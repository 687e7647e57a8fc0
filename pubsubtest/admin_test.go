package pubsubtest_test

import (
	"errors"
	"reflect"
	"slices"
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/pubsubtest"
)

func TestQueueCountsAreCurrent(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"classic", "quorum"} {
		t.Run(kind, func(t *testing.T) {
			b := pubsubtest.SharedBroker(t)
			_, ch := dial(t, b.URI())
			queue := declare(t, ch, kind)
			want := pubsubtest.QueueInfo{Type: kind, Leader: b.Name()}
			expect := func() {
				t.Helper()
				if got, err := b.Queue(t.Context(), queue); err != nil || got != want {
					t.Fatalf("got %+v, %v; want %+v", got, err, want)
				}
			}
			for range 5 {
				publish(t, ch, queue)
				want.Ready++
				expect()
			}

			check(t, ch.Qos(2, 0, false))
			deliveries, err := ch.Consume(queue, "", false, false, false, false, nil)
			check(t, err)
			receive(t, deliveries)
			receive(t, deliveries)
			want.Ready, want.Unacked, want.Consumers = 3, 2, 1
			expect()
		})
	}
}

func TestMissingQueueIsNotFound(t *testing.T) {
	t.Parallel()
	if _, err := pubsubtest.SharedBroker(t).Queue(t.Context(), "absent"); !errors.Is(err, pubsubtest.ErrNotFound) {
		t.Fatalf("got %v", err)
	}
}

func TestVHostListsItsQueuesAndBindingsWhateverTheirNames(t *testing.T) {
	t.Parallel()
	b, name := pubsubtest.SharedBroker(t), unique(t)+"/é"
	check(t, b.AddVHost(t.Context(), name))
	v := b.VHost(name)
	if queues, err := v.Queues(t.Context()); err != nil || len(queues) != 0 {
		t.Fatalf("a new vhost has queues %q, %v", queues, err)
	}

	const queue = `zażółć "100%s" \ ~p.`
	_, ch := dial(t, v.URI())
	_, err := ch.QueueDeclare(queue, true, false, false, false, nil)
	check(t, err)
	check(t, ch.QueueBind(queue, "a.*", "amq.topic", false, nil))
	check(t, ch.QueueBind(queue, "", "amq.headers", false, amqp.Table{"colour": "red", "size": 3}))
	check(t, ch.ExchangeBind("amq.fanout", "b", "amq.direct", false, nil))

	if queues, err := v.Queues(t.Context()); err != nil || !slices.Equal(queues, []string{queue}) {
		t.Errorf("got queues %q, %v", queues, err)
	}
	for destination, want := range map[string][]pubsubtest.BindingInfo{
		queue: {
			{Exchange: "amq.headers", Args: map[string]any{"colour": "red", "size": 3.0}},
			{Exchange: "amq.topic", RoutingKey: "a.*"},
		},
		"amq.fanout": {{Exchange: "amq.direct", RoutingKey: "b"}},
		"amq.topic":  {},
	} {
		if got, err := v.Bindings(t.Context(), destination); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("bindings of %q: got %+v, %v; want %+v", destination, got, err, want)
		}
	}
}

func TestConnectionsGoByTheirClientsNames(t *testing.T) {
	t.Parallel()
	b := pubsubtest.SharedBroker(t)
	listed := func() bool {
		names, err := b.Connections(t.Context())
		check(t, err)
		return slices.Contains(names, t.Name())
	}
	conn, _ := dial(t, b.URI())
	eventually(t, "the connection is listed", listed)
	check(t, conn.Close())
	eventually(t, "the connection is gone", func() bool { return !listed() })
}

func TestPasswordsAndPermissionsTakeEffect(t *testing.T) {
	t.Parallel()
	b, user := pubsubtest.SharedBroker(t), unique(t)
	uri := func(password string) string { return "amqp://" + user + ":" + password + "@" + b.Addr() }
	check(t, b.AddUser(t.Context(), user, "old"))
	_, ch := dial(t, uri("old"))
	declare(t, ch, "classic")
	if err := b.AddUser(t.Context(), user, "old"); err == nil || !strings.Contains(err.Error(), "already_exists") {
		t.Errorf("adding the user again: %v", err)
	}

	check(t, b.SetPassword(t.Context(), user, "new"))
	if _, err := amqp.Dial(uri("old")); !errors.Is(err, amqp.ErrCredentials) {
		t.Errorf("the old password: %v", err)
	}

	check(t, b.SetPermissions(t.Context(), user, pubsubtest.Permissions{Write: ".*", Read: ".*"}))
	_, ch = dial(t, uri("new"))
	_, err := ch.QueueDeclare(unique(t), true, false, false, false, nil)
	if refusal, ok := errors.AsType[*amqp.Error](err); !ok || refusal.Code != amqp.AccessRefused {
		t.Errorf("declaring without permission: %v", err)
	}
}

func TestPolicyAppliesUntilCleared(t *testing.T) {
	t.Parallel()
	b := pubsubtest.SharedBroker(t)
	_, ch := dial(t, b.URI())
	queue := declare(t, ch, "classic")
	policy := pubsubtest.Policy{Name: queue, Pattern: queue, Definition: map[string]any{"max-length": 0, "overflow": "reject-publish"}}
	check(t, b.SetPolicy(t.Context(), policy))
	eventually(t, "publishes are refused", func() bool { return !publish(t, ch, queue) })
	check(t, b.ClearPolicy(t.Context(), queue))
	eventually(t, "publishes are stored", func() bool { return publish(t, ch, queue) })

	policy.Definition = map[string]any{"no-such-key": 1}
	if err := b.SetPolicy(t.Context(), policy); err == nil || !strings.Contains(err.Error(), "not recognised") {
		t.Errorf("an unknown key: %v", err)
	}
}

func TestCtlReturnsOutputAndFailures(t *testing.T) {
	t.Parallel()
	b := pubsubtest.SharedBroker(t)
	if out, err := b.Ctl(t.Context(), "eval", "rabbit_misc:version()."); err != nil || out != `"`+b.Version()+"\"\n" {
		t.Errorf("got %q, %v", out, err)
	}
	if _, err := b.Ctl(t.Context(), "delete_vhost", "absent"); err == nil || !strings.Contains(err.Error(), "absent") {
		t.Errorf("deleting a missing vhost: %v", err)
	}
}
