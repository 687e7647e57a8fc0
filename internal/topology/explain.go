package topology

import (
	"errors"
	"fmt"
	"regexp"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/errs"
)

// The broker's text for a 406 names the first argument that differs.
var (
	differentArg = regexp.MustCompile(`inequivalent arg '([^']+)'`)
	currentValue = regexp.MustCompile(`current is (?:the value )?'([^']*)'`)
)

func submatch(re *regexp.Regexp, text string) string {
	if match := re.FindStringSubmatch(text); match != nil {
		return match[1]
	}
	return ""
}

// refusalOf returns the broker's no, if err is one. A few requests are refused
// by closing the whole connection, with a text that holds marker.
func refusalOf(err error, marker string) *amqp.Error {
	if e, ok := errors.AsType[*amqp.Error](err); ok && e.Server && strings.Contains(e.Reason, marker) {
		return e
	}
	return errs.ChannelException(err)
}

func (e Exchange) explain(err error) error {
	reply := refusalOf(err, "exchange type '"+e.Kind+"'")
	if reply == nil {
		return err
	}
	var what, cure string
	switch arg := submatch(differentArg, reply.Reason); {
	case reply.Code == amqp.NotFound:
		what, cure = "does not exist", "create it first, or clear Exchange.Existing"
	case reply.Code == amqp.AccessRefused:
		what, cure = "may not be declared by this user", permissionCure(e.Ownership, "Exchange")
	case arg != "" && e.Ownership != Declared:
		what, cure = fmt.Sprintf("exists with a different %q", arg), "delete it: the library needs this name"
	case arg == "type":
		what = fmt.Sprintf("exists as a %s exchange, not %s", submatch(currentValue, reply.Reason), e.Kind)
		cure = "set Exchange.Kind or Exchange.Existing"
	case arg != "":
		what, cure = fmt.Sprintf("exists with a different %q", arg), "make the options match, or set Exchange.Existing"
	default:
		what, cure = "cannot be declared", "check Exchange.Kind and Exchange.Args"
	}
	return &errs.Refusal{What: fmt.Sprintf("exchange %q %s", e.Name, what), Cure: cure, Err: reply}
}

func (q Queue) explain(err error) error {
	reply := refusalOf(err, "transient_nonexcl_queues")
	if reply == nil {
		return err
	}
	var what, cure string
	switch arg := submatch(differentArg, reply.Reason); {
	case reply.Code == amqp.NotFound:
		what, cure = "does not exist or is unavailable", "create it first, or clear Queue.Existing"
	case reply.Code == amqp.AccessRefused:
		what, cure = "may not be declared by this user", permissionCure(q.Ownership, "Queue")
	case reply.Code == amqp.ResourceLocked:
		what, cure = "is exclusive to another connection, or differs in Queue.Exclusive", "choose another name"
	case arg != "" && q.Ownership != Declared:
		what = fmt.Sprintf("exists with a different %q", arg)
		cure = "stop using it (for a new Defer, run without one first), and delete it once it is empty"
	case arg == amqp.QueueTypeArg:
		current := submatch(currentValue, reply.Reason)
		if current == "" {
			current = amqp.QueueTypeClassic
		}
		what = fmt.Sprintf("exists as a %s queue, not %v", current, q.Args[amqp.QueueTypeArg])
		cure = "set Queue.Type or Queue.Existing"
	case arg != "":
		what = fmt.Sprintf("exists with a different %q", arg)
		cure = "set Queue.Existing to use it as it is, or match it with " + optionsBehind(arg)
	default:
		what, cure = "cannot be declared", "check Queue.Type, Queue.Durable and Queue.Args"
	}
	return &errs.Refusal{What: fmt.Sprintf("queue %q %s", q.Name, what), Cure: cure, Err: reply}
}

// optionsBehind names the options that decide a queue's argument, which the user may never have heard of.
func optionsBehind(arg string) string {
	switch arg {
	case deadLetterExchangeArg, deadLetterKeyArg:
		return "EnableDeadLetter, which sets that and is on by default, or Queue.Args"
	case deadLetterStrategyArg, deliveryLimitArg, amqp.QueueOverflowArg:
		return "Queue.Type, EnableDeadLetter or Queue.Args: a quorum queue with dead letters has that by default"
	}
	return "Queue.Args, or the field of Queue that has that name"
}

func permissionCure(o Ownership, field string) string {
	if o == Declared {
		return "grant the permission, or set " + field + ".Existing"
	}
	return "grant the permission"
}

func (b Binding) explain(verb string, err error) error {
	reply := errs.ChannelException(err)
	if reply == nil {
		return err
	}
	cure := "check the routing key and Args"
	switch reply.Code {
	case amqp.NotFound:
		cure = "declare what is missing first; a consumer declares the exchanges in its Exchanges option"
	case amqp.AccessRefused:
		cure = fmt.Sprintf("grant read permission on %q and write permission on %q", b.Source, b.Destination)
	}
	what := fmt.Sprintf("cannot %s %q to exchange %q with key %q", verb, b.Destination, b.Source, b.Key)
	return &errs.Refusal{What: what, Cure: cure, Err: reply}
}
