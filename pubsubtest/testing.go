package pubsubtest

import (
	"context"
	"fmt"
	"os"
	"sync"
	"testing"
)

const uriEnv = "PUBSUB_TEST_URI"

// shared is the test binary's one node.
var shared struct {
	once   sync.Once
	broker *Broker
	err    error
}

// Main runs a package's tests and then closes the shared node, if any test used it. Call it from TestMain:
//
//	func TestMain(m *testing.M) { pubsubtest.Main(m) }
//
// Without it the node still ends, but a moment after the test binary does.
func Main(m *testing.M) {
	code := m.Run()
	shared.once.Do(func() {}) // waits for a start in progress
	if shared.broker != nil {
		if err := shared.broker.Close(); err != nil {
			fmt.Fprintln(os.Stderr, err)
			code = max(code, 1)
		}
	}
	os.Exit(code)
}

// SharedBroker returns the test binary's one node, starting it on first use. Other tests use it too: give queues and
// exchanges names of their own, and use NewBroker to stop a node or raise an alarm. Under -short it skips the test.
func SharedBroker(tb testing.TB) *Broker {
	tb.Helper()
	skipIfShort(tb)
	broker, err := StartShared()
	if err != nil {
		tb.Fatal(err)
	}
	return broker
}

// StartShared is SharedBroker for code that has no testing.TB, such as an Example.
func StartShared() (*Broker, error) {
	shared.once.Do(func() { shared.broker, shared.err = StartBroker(context.Background(), BrokerOptions{}) })
	return shared.broker, shared.err
}

// SharedURI returns PUBSUB_TEST_URI if it is set, and otherwise the URI of SharedBroker. A test that also inspects the
// broker must use SharedBroker(tb).URI() instead. Under -short it skips the test.
func SharedURI(tb testing.TB) string {
	tb.Helper()
	skipIfShort(tb)
	if uri := os.Getenv(uriEnv); uri != "" {
		return uri
	}
	return SharedBroker(tb).URI()
}

// NewBroker starts a node that is closed when the test ends. Under -short it skips the test; otherwise a node that
// cannot be started fails it.
func NewBroker(tb testing.TB, opts BrokerOptions) *Broker {
	tb.Helper()
	return NewCluster(tb, 1, opts).Nodes[0]
}

// NewCluster is like NewBroker, for a cluster of n nodes.
func NewCluster(tb testing.TB, n int, opts BrokerOptions) *Cluster {
	tb.Helper()
	skipIfShort(tb)
	c, err := StartCluster(tb.Context(), n, opts)
	if err != nil {
		tb.Fatal(err)
	}
	closeAtEnd(tb, c.Close)
	return c
}

// NewProxy starts a proxy to uri that is closed when the test ends.
func NewProxy(tb testing.TB, uri string) *Proxy {
	tb.Helper()
	p, err := StartProxy(uri)
	if err != nil {
		tb.Fatal(err)
	}
	closeAtEnd(tb, p.Close)
	return p
}

func closeAtEnd(tb testing.TB, closeIt func() error) {
	tb.Cleanup(func() {
		if err := closeIt(); err != nil {
			tb.Error(err)
		}
	})
}

func skipIfShort(tb testing.TB) {
	tb.Helper()
	if testing.Short() {
		tb.Skip("needs RabbitMQ, which -short rules out")
	}
}
