package pubsub_test

import (
	"context"
	"crypto/tls"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/pubsubtest"
)

func TestTLS(t *testing.T) {
	t.Parallel()
	ca := lo.Must(pubsubtest.NewCA())
	broker := pubsubtest.NewBroker(t, pubsubtest.BrokerOptions{
		TLS: &pubsubtest.TLSOptions{CA: ca, Hosts: []string{"127.0.0.1", "one.test", "two.test"}, RequireClientCert: true},
	})
	client := lo.Must(ca.ClientCert("shop"))
	config := func() *tls.Config {
		return &tls.Config{RootCAs: ca.Pool(), Certificates: []tls.Certificate{client.TLS}}
	}
	works := func(r *testkit.Rig, conn *pubsub.Connection) {
		p, c := r.Pair(conn, pubsub.ConsumerOptions{})
		body := strings.Repeat("x", 1<<20)
		r.Send(p, "k", "small", body)
		r.Expect(c, "small", body)
	}

	t.Run("mutual", func(t *testing.T) {
		r := testkit.On(t, broker)
		works(r, r.ConnectWith(pubsub.ConnectionOptions{URI: broker.TLSURI(), Config: amqp.Config{TLSClientConfig: config()}}))
	})

	t.Run("files named in the URI", func(t *testing.T) {
		r, query := testkit.On(t, broker), url.Values{}
		for name, pem := range map[string][]byte{"cacertfile": ca.PEM(), "certfile": client.CertPEM, "keyfile": client.KeyPEM} {
			query.Set(name, filepath.Join(t.TempDir(), name))
			r.Must(os.WriteFile(query.Get(name), pem, 0o600))
		}
		works(r, r.ConnectWith(pubsub.ConnectionOptions{URI: broker.TLSURI() + "?" + query.Encode()}))
	})

	t.Run("refusals", func(t *testing.T) {
		r := testkit.On(t, broker)
		for says, opts := range map[string]pubsub.ConnectionOptions{
			"unknown authority": {URI: broker.TLSURI()},
			"handshake":         {URI: broker.TLSURI(), Config: amqp.Config{TLSClientConfig: &tls.Config{RootCAs: ca.Pool()}}},
			"use amqps://":      {URI: broker.URI(), Config: amqp.Config{TLSClientConfig: config()}},
		} {
			_, err := pubsub.NewConnection("shop", r.Options(opts))
			testkit.ErrorSays(t, err, says)
		}
	})

	t.Run("the hook rotates the certificate", func(t *testing.T) {
		r := testkit.On(t, broker)
		proxy := pubsubtest.NewProxy(t, broker.TLSURI())
		var current atomic.Pointer[pubsubtest.Cert]
		current.Store(new(lo.Must(lo.Must(pubsubtest.NewCA()).ClientCert("stranger"))))
		conn := r.ConnectWith(pubsub.ConnectionOptions{
			URI: proxy.URI(), LazyConnection: true, Config: amqp.Config{TLSClientConfig: config()},
			BeforeDial: func(_ context.Context, target *pubsub.DialTarget) error {
				target.Config.TLSClientConfig.Certificates = []tls.Certificate{current.Load().TLS}
				return nil
			},
		})
		testkit.Eventually(t, "the stranger to be refused", func() bool { return conn.Stats().LastError != nil })
		current.Store(&client)
		r.Must(conn.Ready(r.Ctx()))
	})

	t.Run("each node is verified against its own name", func(t *testing.T) {
		r := testkit.On(t, broker)
		nodes := map[string]*pubsubtest.Proxy{}
		for _, name := range []string{"one.test", "impostor.test", "two.test"} {
			nodes[name+":5671"] = pubsubtest.NewProxy(t, broker.TLSURI())
		}
		var verified atomic.Pointer[string]
		shared := config()
		shared.VerifyConnection = func(state tls.ConnectionState) error { verified.Store(&state.ServerName); return nil }
		conn := r.ConnectWith(pubsub.ConnectionOptions{
			URI: "amqps://one.test", FailoverURIs: []string{"amqps://impostor.test", "amqps://two.test"},
			Config: amqp.Config{
				TLSClientConfig: shared,
				Dial:            func(network, addr string) (net.Conn, error) { return net.Dial(network, nodes[addr].Addr()) },
			},
		})
		testkit.Equal(t, "verified name", *verified.Load(), "one.test")
		nodes["one.test:5671"].Refuse()
		testkit.Eventually(t, "the failover", func() bool { return conn.Stats().Addr == "two.test:5671" })
		testkit.Equal(t, "verified name", *verified.Load(), "two.test")
		testkit.Equal(t, "dials of the impostor", nodes["impostor.test:5671"].Accepted(), 1)
		testkit.Equal(t, "the caller's ServerName", shared.ServerName, "")
	})
}
