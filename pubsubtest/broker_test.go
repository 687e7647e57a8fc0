package pubsubtest_test

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/pubsubtest"
)

func TestBrokerKeepsItsDataAndPortAcrossKillAndRestart(t *testing.T) {
	t.Parallel()
	b := pubsubtest.NewBroker(t, pubsubtest.BrokerOptions{})
	uri := b.URI()
	_, ch := dial(t, uri)
	queue := declare(t, ch, "classic")
	publish(t, ch, queue)

	check(t, b.Restart(t.Context()))
	// A client cannot always tell: the node may be gone before the driver has answered its goodbye.
	if log, err := b.Log(); !strings.Contains(log, "Stopping message store") {
		t.Errorf("the stop was not graceful: %v\n%s", err, log)
	}

	conn, _ := dial(t, uri)
	closed := conn.NotifyClose(make(chan *amqp.Error, 1))
	pid := b.PID()
	check(t, b.Kill())
	if err := receive(t, closed); err.Server {
		t.Errorf("a killed node said goodbye: %v", err)
	}
	if pid == 0 || b.PID() != 0 {
		t.Errorf("PID went from %d to %d", pid, b.PID())
	}
	check(t, b.Stop(t.Context()))

	check(t, b.Start(t.Context()))
	if q, err := b.Queue(t.Context(), queue); err != nil || q.Ready != 1 {
		t.Errorf("got %+v, %v", q, err)
	}

	check(t, b.Close())
	if conn, err := net.Dial("tcp", b.Addr()); err == nil {
		conn.Close()
		t.Error("a closed node still listens")
	}
	if b.Start(t.Context()) == nil {
		t.Error("a closed node started")
	}
}

func TestConfiguredBroker(t *testing.T) {
	t.Parallel()
	ca, err := pubsubtest.NewCA()
	check(t, err)
	b := pubsubtest.NewBroker(t, pubsubtest.BrokerOptions{
		Config:         []string{"channel_max = 77"},
		AdvancedConfig: "[{rabbit, [{frame_max, 65536}]}].",
		Plugins:        []string{"rabbitmq_consistent_hash_exchange"},
		TLS:            &pubsubtest.TLSOptions{CA: ca, Hosts: []string{"one.test"}, RequireClientCert: true},
	})

	t.Run("takes its settings and plugins", func(t *testing.T) {
		conn, ch := dial(t, b.URI())
		if conn.Config.ChannelMax != 77 || conn.Config.FrameSize != 65536 {
			t.Errorf("got %d channels and frames of %d", conn.Config.ChannelMax, conn.Config.FrameSize)
		}
		check(t, ch.ExchangeDeclare("hashed", "x-consistent-hash", true, false, false, false, nil))
	})

	t.Run("verifies TLS both ways, also through a proxy", func(t *testing.T) {
		cert, err := ca.ClientCert("client")
		check(t, err)
		uri := pubsubtest.NewProxy(t, b.TLSURI()).URI()
		connect := func(host string, certs ...tls.Certificate) error {
			conn, err := amqp.DialTLS(uri, &tls.Config{RootCAs: ca.Pool(), ServerName: host, Certificates: certs})
			if err != nil {
				return err
			}
			return conn.Close()
		}
		check(t, connect("one.test", cert.TLS))
		if connect("one.test") == nil {
			t.Error("connected without a client certificate")
		}
		if _, ok := errors.AsType[*tls.CertificateVerificationError](connect("two.test", cert.TLS)); !ok {
			t.Error("the certificate passed for another host")
		}
	})

	t.Run("blocks publishers under each alarm", func(t *testing.T) {
		for _, alarm := range []pubsubtest.Alarm{pubsubtest.MemoryAlarm, pubsubtest.DiskAlarm} {
			conn, ch := dial(t, b.URI())
			blocked := conn.NotifyBlocked(make(chan amqp.Blocking, 2))
			check(t, b.SetAlarm(t.Context(), alarm, true))
			check(t, ch.Publish("", "nowhere", false, false, amqp.Publishing{Body: []byte("x")}))
			if got := receive(t, blocked); !got.Active || !strings.Contains(got.Reason, string(alarm)) {
				t.Errorf("%s alarm: got %+v", alarm, got)
			}
			check(t, b.SetAlarm(t.Context(), alarm, false))
			if got := receive(t, blocked); got.Active {
				t.Errorf("%s alarm cleared: got %+v", alarm, got)
			}
		}
	})
}

func TestFailedStartSaysWhy(t *testing.T) {
	if testing.Short() {
		t.Skip("needs RabbitMQ")
	}
	t.Parallel()
	_, err := pubsubtest.StartBroker(t.Context(), pubsubtest.BrokerOptions{Config: []string{"no_such_setting = 1"}})
	if err == nil || !strings.Contains(err.Error(), "no_such_setting") {
		t.Errorf("an unknown setting: %v", err)
	}
	_, err = pubsubtest.StartBroker(t.Context(), pubsubtest.BrokerOptions{TLS: &pubsubtest.TLSOptions{}})
	if err == nil || !strings.Contains(err.Error(), "TLS.CA") {
		t.Errorf("TLS without a CA: %v", err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if _, err = pubsubtest.StartBroker(ctx, pubsubtest.BrokerOptions{}); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("a short deadline: %v", err)
	}
}

func TestMissingInstallationNamesTheSetting(t *testing.T) {
	t.Setenv("PUBSUB_RABBITMQ_HOME", t.TempDir())
	_, err := pubsubtest.StartBroker(t.Context(), pubsubtest.BrokerOptions{})
	if !errors.Is(err, pubsubtest.ErrNotInstalled) || !strings.Contains(err.Error(), "PUBSUB_RABBITMQ_HOME") {
		t.Fatalf("got %v", err)
	}
}

func TestSharedURIPrefersTheUsersBroker(t *testing.T) {
	const uri = "amqp://never.dialled.invalid/"
	t.Setenv("PUBSUB_TEST_URI", uri)
	if got := pubsubtest.SharedURI(t); got != uri {
		t.Fatalf("got %q", got)
	}
}
