package pubsub

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v4"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"
	"github.com/samber/mo"

	"github.com/pubsub/pubsub/internal/message"
	"github.com/pubsub/pubsub/internal/socket"
	"github.com/pubsub/pubsub/internal/wait"
)

// ConnectionOptions configures a Connection. Printing or logging it shows no
// password.
type ConnectionOptions struct {
	// URI is the broker, as amqp://user:password@host:port/vhost, or amqps:// for
	// TLS. It is required.
	URI string
	// FailoverURIs are the cluster's other nodes, tried in turn.
	FailoverURIs []string
	// Config holds the driver's settings: TLS, SASL, heartbeat (default 10 s) and
	// Dial. It is never modified. Its Recovery must be nil.
	Config amqp.Config
	// LazyConnection makes NewConnection return at once and dial in the
	// background. By default it fails if no node can be reached.
	LazyConnection bool
	// Reconnect returns the waits between dials, and is called once for each
	// socket. If it says backoff.Stop, the Connection closes. Default: at once,
	// then jittered up to 2 s, for ever.
	Reconnect func() backoff.BackOff
	// BeforeDial runs before each dial of each node, and may change that dial's
	// target, for example to use a fresh password or certificate. An error fails
	// the dial. Sockets dial independently, so it can run concurrently.
	BeforeDial func(ctx context.Context, target *DialTarget) error
	// DialTimeout bounds the dial and handshake of one node, unless its URI has a
	// connection_timeout. Default 10 s.
	DialTimeout time.Duration
	// StallTimeout is how long the broker may leave a request unanswered, or a
	// producer without any confirm, before the socket is replaced as if it were
	// lost. Time under an alarm does not count. While new sockets do not help, it
	// doubles, up to eight times its value. Default 15 s; 0 waits for ever.
	StallTimeout mo.Option[time.Duration]
	// PublishSockets is how many sockets the producers are spread over. Each
	// producer keeps to one, and so keeps its order. Default 1.
	PublishSockets int
	// AuditInterval is the least time between two checks that the consumers'
	// exchanges, queues and bindings are still there; the broker does not say
	// when an exchange is deleted. A topology that is slow to check is checked
	// less often. Default 5 s; 0 turns it off.
	AuditInterval mo.Option[time.Duration]
	// Logger hears of trouble and of recovery from it. Default slog.Default().
	Logger *slog.Logger
	// Instrumentation observes the connection and all its producers and
	// consumers. Default none.
	Instrumentation Instrumentation
}

// DialTarget is what one dial connects to. Its Config is a copy.
type DialTarget struct {
	URI    string
	Config amqp.Config
}

// maxPublishSockets is far more than a broker can gain from.
const maxPublishSockets = 256

// longestStall is as good as for ever, and can be multiplied without overflowing.
const longestStall = 365 * 24 * time.Hour

func (o ConnectionOptions) withDefaults() (ConnectionOptions, error) {
	if o.URI == "" {
		return o, errors.New("URI is required, such as amqp://guest:guest@localhost:5672/")
	}
	for i, uri := range o.uris() {
		if _, err := socket.ParseURI(uri); err != nil {
			return o, fmt.Errorf("%s is %w", lo.Ternary(i == 0, "URI", fmt.Sprintf("FailoverURIs[%d]", i-1)), err)
		}
	}
	properties, _, err := message.Table(o.Config.Properties)
	if err := cmp.Or(
		inField("Config.Properties", err),
		message.CheckLength("Config.Vhost", o.Config.Vhost),
		notNegative("Config.Heartbeat", o.Config.Heartbeat),
		notNegative("DialTimeout", o.DialTimeout),
		notNegative("StallTimeout", o.StallTimeout.OrEmpty()),
		notNegative("PublishSockets", o.PublishSockets),
		notNegative("AuditInterval", o.AuditInterval.OrEmpty()),
	); err != nil {
		return o, err
	}
	switch {
	case o.Config.Recovery != nil:
		return o, errors.New("Config.Recovery must be nil: the Connection does its own recovery")
	case o.PublishSockets > maxPublishSockets:
		return o, fmt.Errorf("PublishSockets is %d, over the limit of %d", o.PublishSockets, maxPublishSockets)
	case o.Reconnect == nil:
		o.Reconnect = wait.Recovery
	case o.Reconnect() == nil:
		return o, errors.New("Reconnect returned nil")
	}
	o.Config.Properties = message.Clone(properties)
	o.Config.TLSClientConfig = o.Config.TLSClientConfig.Clone()
	o.DialTimeout = cmp.Or(o.DialTimeout, 10*time.Second)
	o.StallTimeout = mo.Some(min(o.StallTimeout.OrElse(15*time.Second), longestStall))
	o.PublishSockets = cmp.Or(o.PublishSockets, 1)
	o.AuditInterval = mo.Some(o.AuditInterval.OrElse(5 * time.Second))
	o.Logger = cmp.Or(o.Logger, slog.Default())
	return o, nil
}

func (o ConnectionOptions) uris() []string { return slices.Concat([]string{o.URI}, o.FailoverURIs) }

func (o ConnectionOptions) dialer() *socket.Dialer {
	d := &socket.Dialer{URIs: o.uris(), Config: o.Config, Timeout: o.DialTimeout}
	if o.BeforeDial != nil {
		d.BeforeDial = func(ctx context.Context, t *socket.Target) error { return o.BeforeDial(ctx, (*DialTarget)(t)) }
	}
	return d
}

// String describes the options without their secrets.
func (o ConnectionOptions) String() string {
	uris := lo.Map(o.uris(), func(uri string, _ int) string { return socket.Redact(uri) })
	return fmt.Sprintf("{URI:%s FailoverURIs:%v LazyConnection:%t}", uris[0], uris[1:], o.LazyConnection)
}

// GoString is String, for the %#v verb.
func (o ConnectionOptions) GoString() string { return o.String() }

// LogValue is String, for slog.
func (o ConnectionOptions) LogValue() slog.Value { return slog.StringValue(o.String()) }
