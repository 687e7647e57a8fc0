package pubsub_test

import (
	"log/slog"
	"math"
	"net"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/mo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
)

// offlineConnection returns a connection whose every dial fails before it starts.
func offlineConnection(t *testing.T) *pubsub.Connection {
	conn, err := pubsub.NewConnection("shop", pubsub.ConnectionOptions{
		URI: "amqp://localhost", LazyConnection: true, Logger: slog.New(slog.DiscardHandler),
		Config: amqp.Config{Dial: func(string, string) (net.Conn, error) { return nil, net.ErrClosed }},
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

var long = strings.Repeat("x", 256)

func TestInvalidConnectionOptionsNameTheField(t *testing.T) {
	const uri = "amqp://localhost"
	for says, opts := range map[string]pubsub.ConnectionOptions{
		"URI is required":   {},
		"URI is not":        {URI: "localhost:5672"},
		"FailoverURIs[1]":   {URI: uri, FailoverURIs: []string{uri, "amqp://host:99999"}},
		"Config.Recovery":   {URI: uri, Config: amqp.Config{Recovery: &amqp.Recovery{}}},
		"Config.Properties": {URI: uri, Config: amqp.Config{Properties: amqp.Table{"f": func() {}}}},
		"Config.Heartbeat":  {URI: uri, Config: amqp.Config{Heartbeat: -1}},
		"DialTimeout":       {URI: uri, DialTimeout: -1},
		"StallTimeout":      {URI: uri, StallTimeout: mo.Some(-time.Second)},
		"PublishSockets":    {URI: uri, PublishSockets: -1},
		"AuditInterval":     {URI: uri, AuditInterval: mo.Some(-time.Second)},
	} {
		_, err := pubsub.NewConnection("shop", opts)
		testkit.ErrorSays(t, err, `connection "shop"`, says)
	}
}

func TestInvalidProducerOptionsNameTheField(t *testing.T) {
	conn := offlineConnection(t)
	for says, opts := range map[string]pubsub.ProducerOptions{
		"Exchange.Name is 256":      {Exchange: pubsub.Exchange{Name: long}},
		"Exchange.Name is required": {Exchange: pubsub.Exchange{Kind: pubsub.ExchangeKindFanout}},
		"Exchange.Kind":             {Exchange: pubsub.Exchange{Name: "e", Kind: "tropic"}},
		"Exchange.Args":             {Exchange: pubsub.Exchange{Name: "e", Args: amqp.Table{"a": math.NaN()}}},
		"Exchange.Internal":         {Exchange: pubsub.Exchange{Name: "e", Internal: true}},
		"MaxInFlight is -1":         {MaxInFlight: -1},
		"MaxInFlight is 100000":     {MaxInFlight: 100_000},
		"MaxInFlightBytes":          {MaxInFlightBytes: -1},
		"Timeout":                   {Timeout: mo.Some(-time.Second)},
		"Middleware":                {Middleware: []pubsub.ProducerMiddleware{nil}},
	} {
		_, err := pubsub.NewProducer(conn, "catalog", opts)
		testkit.ErrorSays(t, err, `producer "catalog"`, says)
	}
	_, err := pubsub.NewProducer(nil, "catalog", pubsub.ProducerOptions{})
	testkit.ErrorSays(t, err, "Connection is nil")
}

func TestInvalidConsumerOptionsNameTheField(t *testing.T) {
	conn, q, retry := offlineConnection(t), pubsub.Queue{Name: "q"}, pubsub.NewLazyRetryStrategy(1)
	for says, opts := range map[string]pubsub.ConsumerOptions{
		"Queue.Name is 256":                  {Queue: pubsub.Queue{Name: long}},
		`with ".deadLetter"`:                 {Queue: pubsub.Queue{Name: long[:250]}},
		"retry ladder":                       {Queue: pubsub.Queue{Name: long[:240]}, RetryStrategy: retry},
		"control characters":                 {Queue: pubsub.Queue{Name: "q\n"}},
		`"amq."`:                             {Queue: pubsub.Queue{Name: "amq.q"}},
		`Queue.Type is "stream"`:             {Queue: pubsub.Queue{Name: "q", Type: "stream"}},
		"not work with AutoDelete":           {Queue: pubsub.Queue{Name: "q", Type: pubsub.QueueTypeQuorum, AutoDelete: true}},
		"not work with ExclusiveConsumer":    {Queue: pubsub.Queue{Name: "q", Type: pubsub.QueueTypeQuorum}, ExclusiveConsumer: true},
		"Queue.Existing":                     {Queue: pubsub.Queue{Existing: true}},
		"Milliseconds":                       {Queue: pubsub.Queue{Name: "q", Args: amqp.Table{"x-message-ttl": time.Second}}},
		"Exchanges[0].Name":                  {Queue: q, Exchanges: []pubsub.Exchange{{}}},
		"Bindings[1].Exchange":               {Queue: q, Bindings: []pubsub.Binding{{Exchange: "e"}, {RoutingKey: "k"}}},
		"Bindings[0].RoutingKey":             {Queue: q, Bindings: []pubsub.Binding{{Exchange: "e", RoutingKey: long}}},
		"Prefetch is -1":                     {Queue: q, Prefetch: mo.Some(-1)},
		"Prefetch is 65536":                  {Queue: q, Prefetch: mo.Some(1 << 16)},
		"ConsumeArgs":                        {Queue: q, ConsumeArgs: amqp.Table{long: 1}},
		"Defer is -1s":                       {Queue: q, Defer: -time.Second},
		"ten years":                          {Queue: q, Defer: pubsub.MaxDelay + 1},
		"Defer needs a durable":              {Defer: time.Second},
		"RetryStrategy needs a durable":      {Queue: pubsub.Queue{Name: "q", Exclusive: true}, RetryStrategy: retry},
		"EnableDeadLetter":                   {EnableDeadLetter: mo.Some(true)},
		"RetryConsistency is 7":              {Queue: q, RetryConsistency: 7},
		"AutoAck":                            {Queue: q, AutoAck: true, RetryStrategy: retry},
		"RetryStrategy: maxRetry":            {Queue: q, RetryStrategy: pubsub.NewConstantRetryStrategy(-1, time.Second)},
		"RetryStrategy: interval":            {Queue: q, RetryStrategy: pubsub.NewConstantRetryStrategy(1, -time.Second)},
		"RetryStrategy: multiplier is NaN":   {Queue: q, RetryStrategy: pubsub.NewExponentialRetryStrategy(1, time.Second, math.NaN())},
		"RetryStrategy: steps[0].Times":      {Queue: q, RetryStrategy: pubsub.NewSteppedRetryStrategy(pubsub.RetryStep{})},
		"RetryStrategy: newBackOff is nil":   {Queue: q, RetryStrategy: pubsub.NewBackOffRetryStrategy(1, nil)},
		"RetryStrategy: the function is nil": {Queue: q, RetryStrategy: pubsub.RetryStrategyFunc(nil)},
	} {
		_, err := pubsub.NewConsumer(conn, "indexer", opts)
		testkit.ErrorSays(t, err, `consumer "indexer"`, says)
	}
}

func TestAnInvalidTopologyNamesTheField(t *testing.T) {
	conn := offlineConnection(t)
	for says, topology := range map[string]pubsub.Topology{
		"Queues[0].Name":                  {Queues: []pubsub.Queue{{}}},
		"Bindings[0].Queue":               {Bindings: []pubsub.QueueBinding{{Exchange: "e"}}},
		"ExchangeBindings[0].Destination": {ExchangeBindings: []pubsub.ExchangeBinding{{Source: "e"}}},
		"Consumers[0]: only its own":      {Consumers: []pubsub.ConsumerOptions{{}}},
	} {
		testkit.ErrorSays(t, conn.Declare(t.Context(), topology), says)
	}
}

func TestTheBrokersRefusalsSayWhatToChange(t *testing.T) {
	r := inspectedRig(t)
	conn := r.Connect()
	classic := pubsub.Queue{Name: r.Queue, Type: pubsub.QueueTypeClassic}
	r.Consumer(conn, r.Bound(pubsub.ConsumerOptions{Queue: classic, ExclusiveConsumer: true}))
	r.Consumer(conn, pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: r.Queue + "-d"}, Defer: time.Second})
	for says, opts := range map[string]pubsub.ConsumerOptions{
		"Queue.Existing":                         {Queue: pubsub.Queue{Name: r.Queue}},
		`different "x-max-length"`:               {Queue: pubsub.Queue{Name: r.Queue, Type: classic.Type, Args: amqp.Table{"x-max-length": 5}}},
		"create it first":                        {Queue: pubsub.Queue{Name: r.Queue + "-missing", Existing: true}},
		"exclusive consumer must be the only":    {Queue: classic},
		"in its Exchanges option":                {Queue: classic, Bindings: []pubsub.Binding{{Exchange: r.Exchange + "-missing"}}},
		"exists as a topic exchange, not fanout": {Queue: classic, Exchanges: []pubsub.Exchange{{Name: r.Exchange, Kind: pubsub.ExchangeKindFanout}}},
		"for a new Defer":                        {Queue: pubsub.Queue{Name: r.Queue + "-d"}, Defer: time.Minute},
	} {
		_, err := pubsub.NewConsumer(conn, "indexer", opts)
		testkit.ErrorSays(t, err, `consumer "indexer"`, says)
	}
	for says, exchange := range map[string]pubsub.Exchange{
		"clear Exchange.Existing": {Name: r.Exchange + "-missing", Existing: true},
		"set Exchange.Kind":       {Name: r.Exchange, Kind: pubsub.ExchangeKindDirect},
		"check Exchange.Kind":     {Name: r.Exchange + "-plugin", Kind: "x-no-such-plugin"},
	} {
		_, err := pubsub.NewProducer(r.Connect(), "catalog", pubsub.ProducerOptions{Exchange: exchange})
		testkit.ErrorSays(t, err, `producer "catalog"`, says)
	}
	testkit.Equal(t, "consumers left", conn.Stats().Consumers, 2)
}
