package pubsub

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"
	"github.com/samber/mo"

	"github.com/pubsub/pubsub/internal/message"
	"github.com/pubsub/pubsub/internal/topology"
)

// ExchangeKind is how an exchange routes. Besides the constants, it can be the
// name of a plugin's kind, which starts with "x-".
type ExchangeKind string

// The kinds of exchange that every broker has.
const (
	ExchangeKindTopic   ExchangeKind = amqp.ExchangeTopic
	ExchangeKindDirect  ExchangeKind = amqp.ExchangeDirect
	ExchangeKindFanout  ExchangeKind = amqp.ExchangeFanout
	ExchangeKindHeaders ExchangeKind = amqp.ExchangeHeaders
)

// Exchange describes an exchange.
type Exchange struct {
	Name string
	// Kind defaults to ExchangeKindTopic.
	Kind ExchangeKind
	// Existing checks that the exchange is there, and declares nothing. It is
	// implied for the broker's own amq.* exchanges.
	Existing bool
	// Durable keeps the exchange across a broker restart. Default true.
	Durable mo.Option[bool]
	// AutoDelete deletes the exchange when its last binding goes.
	AutoDelete bool
	// Internal lets only other exchanges publish to it.
	Internal bool
	// Args are optional arguments, such as alternate-exchange.
	Args amqp.Table
}

// QueueType is how a queue stores its messages.
type QueueType string

// The types of queue.
const (
	// QueueTypeQuorum is replicated, and always durable.
	QueueTypeQuorum QueueType = amqp.QueueTypeQuorum
	// QueueTypeClassic lives on one node.
	QueueTypeClassic QueueType = amqp.QueueTypeClassic
)

// Queue describes a queue.
type Queue struct {
	// Name is the queue's name. Without one, the broker names the queue, it is
	// exclusive, and each reconnect starts with a new, empty one.
	Name string
	// Type defaults to QueueTypeQuorum, or to QueueTypeClassic where the other
	// options make a quorum queue impossible.
	Type QueueType
	// Existing checks that the queue is there, and does not declare it.
	Existing bool
	// Exclusive ties the queue to this connection's socket. When that is lost,
	// so are the queue's messages.
	Exclusive bool
	// Durable keeps the queue across a broker restart. Default true, unless it
	// is exclusive.
	Durable mo.Option[bool]
	// AutoDelete deletes the queue, with its messages, when its last consumer goes.
	AutoDelete bool
	// SingleActiveConsumer delivers to one consumer at a time, and to the next
	// when that one goes.
	SingleActiveConsumer bool
	// Args are optional arguments, such as x-max-length. They take precedence
	// over those that the library adds.
	Args amqp.Table
}

// checkName checks the name of an exchange or queue.
func checkName(field, name string) error {
	if !utf8.ValidString(name) || strings.ContainsFunc(name, unicode.IsControl) {
		return fmt.Errorf("%s is %q: it must be UTF-8 text without control characters", field, name)
	}
	return message.CheckLength(field, name)
}

func requireName(field, name string) error {
	if name == "" {
		return fmt.Errorf("%s is required", field)
	}
	return checkName(field, name)
}

func isReserved(name string) bool { return strings.HasPrefix(name, "amq.") }

// ownArgs returns a checked, private copy of a table of arguments.
func ownArgs(field string, args amqp.Table) (amqp.Table, error) {
	converted, size, err := message.Table(args)
	if err == nil && size > message.FrameSize-message.Headroom {
		err = fmt.Errorf("%d bytes do not fit into a frame", size)
	}
	return message.Clone(converted), inField(field, err)
}

// resolve returns the exchange with its defaults. Errors name it as field.
func (e Exchange) resolve(field string) (topology.Exchange, error) {
	args, err := ownArgs(field+".Args", e.Args)
	kind := cmp.Or(e.Kind, ExchangeKindTopic)
	switch kind {
	case ExchangeKindTopic, ExchangeKindDirect, ExchangeKindFanout, ExchangeKindHeaders:
	default:
		if !strings.HasPrefix(string(kind), "x-") || len(kind) > message.MaxName {
			err = fmt.Errorf("%s.Kind is %q: use topic, direct, fanout, headers, or a plugin's x-… kind", field, kind)
		}
	}
	return topology.Exchange{
		Name: e.Name, Kind: string(kind), Durable: e.Durable.OrElse(true), AutoDelete: e.AutoDelete,
		Internal: e.Internal, Args: args,
		Ownership: lo.Ternary(e.Existing || isReserved(e.Name), topology.Existing, topology.Declared),
	}, cmp.Or(requireName(field+".Name", e.Name), err)
}

func resolveExchanges(exchanges []Exchange) ([]topology.Exchange, error) {
	return resolveAll("Exchanges", exchanges, Exchange.resolve)
}

// resolveAll resolves each element of a slice option.
func resolveAll[T, R any](field string, items []T, resolve func(T, string) (R, error)) ([]R, error) {
	return lo.MapErr(items, func(item T, i int) (R, error) { return resolve(item, fmt.Sprintf("%s[%d]", field, i)) })
}

func (q Queue) exclusive() bool { return q.Exclusive || q.Name == "" }

func (q Queue) durable() bool { return q.Durable.OrElse(!q.exclusive()) }

// lasting reports whether the queue outlives its consumers, which waiting
// messages need it to.
func (q Queue) lasting() bool { return q.durable() && !q.exclusive() && !q.AutoDelete }

// classicOnly returns the option that rules out a quorum queue, if one does.
func (q Queue) classicOnly() string {
	switch {
	case q.Name == "":
		return "an empty Name"
	case q.Exclusive:
		return "Exclusive"
	case q.AutoDelete:
		return "AutoDelete"
	case !q.durable():
		return "Durable set to false"
	case q.Args[amqp.QueueOverflowArg] == amqp.QueueOverflowRejectPublishDLX:
		return "x-overflow set to reject-publish-dlx"
	}
	arg, _ := lo.Find([]string{"x-max-priority", "x-queue-mode", amqp.QueueVersionArg}, func(arg string) bool {
		return lo.HasKey(q.Args, arg)
	})
	return arg
}

func (q Queue) resolveType(field, classicOnly string) (QueueType, error) {
	queueType := q.Type
	if arg, set := q.Args[amqp.QueueTypeArg]; set {
		if queueType = QueueType(fmt.Sprint(arg)); q.Type != "" && q.Type != queueType {
			return "", fmt.Errorf("%s.Type is %q, but its Args have x-queue-type %q", field, q.Type, queueType)
		}
	}
	switch {
	case queueType == "":
		return lo.Ternary(classicOnly == "", QueueTypeQuorum, QueueTypeClassic), nil
	case queueType == QueueTypeQuorum && classicOnly != "":
		return "", fmt.Errorf("%s.Type is quorum, which does not work with %s", field, classicOnly)
	case queueType != QueueTypeQuorum && queueType != QueueTypeClassic:
		return "", fmt.Errorf("%s.Type is %q: use QueueTypeQuorum or QueueTypeClassic", field, queueType)
	}
	return queueType, nil
}

// resolve returns the queue with its defaults, and its dead-letter queue if it is
// to have one. classicOnly is a reason from outside against a quorum queue.
func (q Queue) resolve(field string, deadLetter bool, classicOnly string) (topology.Queue, mo.Option[topology.Queue], error) {
	queueType, typeErr := q.resolveType(field, cmp.Or(q.classicOnly(), classicOnly))
	args, argsErr := ownArgs(field+".Args", q.Args)
	err := cmp.Or(checkName(field+".Name", q.Name), typeErr, argsErr, q.check(field))
	if err == nil && deadLetter {
		err = message.CheckLength(field+`.Name with ".deadLetter" added`, topology.DeadLetterName(q.Name))
	}
	queue := topology.Queue{
		Name: q.Name, Durable: q.durable(), AutoDelete: q.AutoDelete, Exclusive: q.exclusive(),
		Args:      lo.Assign(args, amqp.Table{amqp.QueueTypeArg: string(queueType)}),
		Ownership: lo.Ternary(q.Existing, topology.Existing, topology.Declared),
	}
	if q.SingleActiveConsumer {
		queue.Args[amqp.SingleActiveConsumerArg] = true
	}
	queue.KeepGivenUp(deadLetter)
	return queue, mo.TupleToOption(topology.DeadLetterQueue(q.Name, string(queueType)), deadLetter), err
}

func (q Queue) check(field string) error {
	for name, value := range q.Args {
		if _, isDuration := value.(time.Duration); isDuration {
			return fmt.Errorf("%s.Args: %q is a time.Duration, but the broker counts milliseconds: use its Milliseconds method", field, name)
		}
	}
	switch {
	case q.Existing && q.Name == "":
		return errors.New(field + ".Existing needs a Name")
	case !q.Existing && isReserved(q.Name):
		return fmt.Errorf(`%s.Name is %q, but names that start with "amq." are the broker's`, field, q.Name)
	}
	return nil
}
