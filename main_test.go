package pubsub_test

import (
	"context"
	"flag"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/samber/lo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/pubsubtest"
)

func TestMain(m *testing.M) {
	if flag.Parse(); testing.Short() { // the examples need a broker, and cannot skip themselves
		lo.Must0(flag.Set("test.skip", "^Example"))
	}
	pubsubtest.Main(m)
}

func brokerURI() string { return lo.Must(pubsubtest.StartShared()).URI() }

// exampleQueue returns the consumer of a queue that holds the given messages.
func exampleQueue(name string, bodies ...string) (*pubsub.Connection, *pubsub.Consumer) {
	conn := lo.Must(pubsub.NewConnection("example", pubsub.ConnectionOptions{URI: brokerURI()}))
	consumer := lo.Must(pubsub.NewConsumer(conn, name, pubsub.ConsumerOptions{
		Queue: pubsub.Queue{Name: name}, RetryStrategy: pubsub.NewConstantRetryStrategy(3, time.Second),
	}))
	producer := lo.Must(pubsub.NewProducer(conn, name, pubsub.ProducerOptions{}))
	for _, body := range bodies {
		lo.Must0(producer.PublishMessage(context.Background(), testkit.Text(name, body)))
	}
	return conn, consumer
}

// rig starts a parallel test on the shared broker.
func rig(t *testing.T) *testkit.Rig {
	t.Parallel()
	return testkit.New(t)
}

// inspectedRig is rig for a test that looks inside the broker.
func inspectedRig(t *testing.T) *testkit.Rig {
	t.Parallel()
	return testkit.Shared(t)
}

func logged(r *testkit.Rig, phrase string) bool { return strings.Contains(r.Logs.String(), phrase) }

const tunedMessageSize = 100_000

var tuned struct {
	sync.Once
	broker *pubsubtest.Broker
	err    error
}

// tunedBroker returns a second shared node, with limits that are quick to reach.
// It ends with the test binary.
func tunedBroker(t *testing.T) *pubsubtest.Broker {
	if testing.Short() {
		t.Skip("needs a broker")
	}
	tuned.Do(func() {
		tuned.broker, tuned.err = pubsubtest.StartBroker(context.Background(), pubsubtest.BrokerOptions{
			Config:         []string{"max_message_size = " + strconv.Itoa(tunedMessageSize), "consumer_timeout = 1000"},
			AdvancedConfig: "[{rabbit, [{channel_tick_interval, 200}]}].",
		})
	})
	if tuned.err != nil {
		t.Fatal(tuned.err)
	}
	return tuned.broker
}
