package socket

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/wait"
)

const defaultHeartbeat = 10 * time.Second

// Target is what one dial connects to.
type Target struct {
	URI    string
	Config amqp.Config
}

// Dialer connects to whichever of a cluster's nodes answers. The sockets of one
// connection share a Dialer, and so tend to share a node.
type Dialer struct {
	URIs       []string
	Config     amqp.Config
	Timeout    time.Duration
	BeforeDial func(context.Context, *Target) error // may be nil

	preferred atomic.Int32 // the index of the URI to try first
}

// dial tries each node once.
func (d *Dialer) dial(ctx context.Context, name string) (*Link, error) {
	var failures []error
	first := int(d.preferred.Load())
	for i := range d.URIs {
		index := (first + i) % len(d.URIs)
		link, err := d.dialNode(ctx, d.URIs[index], name)
		if err == nil {
			link.node = index
			d.preferred.Store(int32(index))
			return link, nil
		}
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		failures = append(failures, err)
	}
	return nil, errors.Join(failures...)
}

// avoid moves a node that has just lost a link to the end of the order. If it
// has frozen, trying it first would cost a whole timeout.
func (d *Dialer) avoid(node int) {
	d.preferred.CompareAndSwap(int32(node), int32((node+1)%len(d.URIs)))
}

func (d *Dialer) dialNode(ctx context.Context, uri, name string) (*Link, error) {
	target := Target{URI: uri, Config: cloneConfig(d.Config)}
	if d.BeforeDial != nil {
		hookCtx, cancel := context.WithTimeout(ctx, d.Timeout)
		defer cancel()
		if err := wait.Call(hookCtx, func() error { return d.BeforeDial(hookCtx, &target) }); err != nil {
			return nil, fmt.Errorf("BeforeDial: %w", err)
		}
		target.Config = cloneConfig(target.Config) // the hook may have put shared values in
	}
	endpoint, err := ParseURI(target.URI)
	if err != nil {
		return nil, fmt.Errorf("the URI from BeforeDial is %w", err)
	}
	timeout := cmp.Or(time.Duration(max(endpoint.uri.ConnectionTimeout, 0))*time.Millisecond, d.Timeout)
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	link, err := connect(ctx, endpoint, target.Config, name)
	if err != nil && ctx.Err() != nil {
		err = fmt.Errorf("no answer within %v", timeout)
	}
	if err != nil {
		return nil, fmt.Errorf("dial %s: %w", endpoint.Addr(), err)
	}
	return link, nil
}

// cloneConfig copies the parts of a Config that dialling writes to.
func cloneConfig(config amqp.Config) amqp.Config {
	config.Properties = maps.Clone(config.Properties)
	config.TLSClientConfig = config.TLSClientConfig.Clone()
	config.SASL = slices.Clone(config.SASL)
	return config
}

// connect does the work of amqp.DialConfig, which takes no context and would
// put TLS between the driver and the wire.
func connect(ctx context.Context, endpoint Endpoint, config amqp.Config, name string) (*Link, error) {
	config, err := completeConfig(config, endpoint, name)
	if err != nil {
		return nil, err
	}
	raw, err := dialTCP(ctx, config, endpoint.Addr())
	if err != nil {
		return nil, err
	}
	conn := raw
	if endpoint.uri.Scheme == "amqps" {
		conn = tls.Client(raw, config.TLSClientConfig)
	}
	w := newWire(conn, raw)
	disarm := context.AfterFunc(ctx, func() { _ = w.Close() })
	driver, err := amqp.Open(w, config)
	if !disarm() {
		err = ctx.Err()
	}
	if err != nil {
		defer w.Close()
		return nil, explainHandshake(err, w.networkErr(), config.Vhost)
	}
	// A read deadline of a heartbeat and a half is what the driver would set.
	w.limitSilence(driver.Config.Heartbeat * 3 / 2)
	return newLink(driver, w, endpoint.Addr()), nil
}

func dialTCP(ctx context.Context, config amqp.Config, addr string) (net.Conn, error) {
	if config.Dial == nil {
		return new(net.Dialer).DialContext(ctx, "tcp", addr)
	}
	conn, err := wait.Acquire(ctx,
		func() (net.Conn, error) { return config.Dial("tcp", addr) },
		func(late net.Conn) { _ = late.Close() })
	if err == nil {
		_ = conn.SetDeadline(time.Time{}) // amqp.DefaultDial leaves one for the driver to clear
	}
	return conn, err
}

// explainHandshake says what to check. The driver reports any connection that
// ends during the login as a wrong password, and the broker gives no reason.
func explainHandshake(err, network error, vhost string) error {
	_, refusedTLS := errors.AsType[*tls.CertificateVerificationError](network)
	switch {
	case refusedTLS:
		return network
	case errors.Is(err, amqp.ErrCredentials):
		return fmt.Errorf("the broker ended the login: check the user name and password: %w", err)
	case errors.Is(err, amqp.ErrVhost), hasReplyCode(err, amqp.NotAllowed):
		return fmt.Errorf("cannot open vhost %q: check that it exists and that the user has permissions in it: %w", vhost, err)
	case network != nil:
		return fmt.Errorf("handshake: %w", network)
	}
	return err
}

func hasReplyCode(err error, code int) bool {
	e, ok := errors.AsType[*amqp.Error](err)
	return ok && e.Code == code
}
