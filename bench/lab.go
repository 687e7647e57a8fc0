package main

import (
	"context"
	"crypto/tls"
	"io"
	"slices"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/testserver"
	"github.com/pubsub/pubsub/pubsubtest"
)

// lab is the servers that all runs share. It does one run at a time.
type lab struct {
	ca     *pubsubtest.CA
	broker *pubsubtest.Broker
	proxy  *pubsubtest.Proxy
	admin  *amqp.Connection
	stores map[string]*testserver.Server // started on first use
	opened []io.Closer

	runs int
	// patience is how long a queue that should be draining may stand still.
	patience time.Duration
}

func openLab(ctx context.Context) (_ *lab, err error) {
	l := &lab{stores: map[string]*testserver.Server{}, patience: 10 * time.Second}
	defer func() {
		if err != nil {
			l.close()
		}
	}()
	if l.ca, err = pubsubtest.NewCA(); err != nil {
		return nil, err
	}
	if l.broker, err = pubsubtest.StartBroker(ctx, pubsubtest.BrokerOptions{TLS: &pubsubtest.TLSOptions{CA: l.ca}}); err != nil {
		return nil, err
	}
	l.opened = append(l.opened, l.broker)
	if l.proxy, err = pubsubtest.StartProxy(l.broker.URI()); err != nil {
		return nil, err
	}
	l.opened = append(l.opened, l.proxy)
	l.proxy.SetDelay(time.Millisecond)
	if l.admin, err = amqp.Dial(l.broker.URI()); err != nil {
		return nil, err
	}
	l.opened = append(l.opened, l.admin)
	return l, nil
}

func (l *lab) close() {
	for _, c := range slices.Backward(l.opened) {
		c.Close()
	}
}

func (l *lab) address(r route) (string, amqp.Config) {
	switch r {
	case overTLS:
		return l.broker.TLSURI(), amqp.Config{TLSClientConfig: &tls.Config{RootCAs: l.ca.Pool()}}
	case throughProxy:
		return l.proxy.URI(), amqp.Config{}
	default:
		return l.broker.URI(), amqp.Config{}
	}
}

func (l *lab) deleteQueues(ctx context.Context) error {
	names, err := l.broker.Queues(ctx)
	if err != nil {
		return err
	}
	ch, err := l.admin.Channel()
	if err != nil {
		return err
	}
	defer ch.Close()
	for _, name := range names {
		if _, err := ch.QueueDelete(name, false, false, false); err != nil {
			return err
		}
	}
	return nil
}
