package pubsubtest

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"strconv"

	"github.com/samber/lo"
)

// ErrNotFound means that the queue asked about does not exist.
var ErrNotFound = errors.New("not found")

// Alarm is a resource alarm, under which RabbitMQ stops reading from connections that publish.
type Alarm string

// The alarms that a node can raise.
const (
	MemoryAlarm Alarm = "memory"
	DiskAlarm   Alarm = "disk"
)

// SetAlarm raises or clears an alarm, as the node's own monitors do. It lasts until it is cleared or the node restarts.
func (b *Broker) SetAlarm(ctx context.Context, alarm Alarm, on bool) error {
	if alarm != MemoryAlarm && alarm != DiskAlarm {
		return b.wrap("set alarm", fmt.Errorf("%q is neither MemoryAlarm nor DiskAlarm", alarm))
	}
	change := `rabbit_alarm:clear_alarm(Alarm)`
	if on {
		change = `rabbit_alarm:set_alarm({Alarm, []})`
	}
	// The change is asynchronous, and reading the alarms back waits for it.
	return b.wrap("set alarm", b.eval(ctx, nil,
		`Alarm = {resource_limit, binary_to_atom(%s), node()}, `+change+`, rabbit_alarm:get_alarms(), ok`, string(alarm)))
}

// AddUser creates a login that may do anything in the default virtual host.
func (b *Broker) AddUser(ctx context.Context, user, password string) error {
	err := b.eval(ctx, nil, `ok = rabbit_auth_backend_internal:add_user(%s, %s, <<"pubsubtest">>)`, user, password)
	if err != nil {
		return b.wrap(fmt.Sprintf("add user %q", user), err)
	}
	return b.SetPermissions(ctx, user, AllPermissions())
}

// SetPassword changes a login's password. Open connections stay open.
func (b *Broker) SetPassword(ctx context.Context, user, password string) error {
	return b.wrap(fmt.Sprintf("set password of %q", user),
		b.eval(ctx, nil, `ok = rabbit_auth_backend_internal:change_password(%s, %s, <<"pubsubtest">>)`, user, password))
}

// Permissions are regular expressions for the names that a login may use. An empty one allows nothing.
type Permissions struct{ Configure, Write, Read string }

// AllPermissions allows everything.
func AllPermissions() Permissions { return Permissions{Configure: ".*", Write: ".*", Read: ".*"} }

// Policy is a RabbitMQ policy.
type Policy struct {
	Name       string
	Pattern    string         // a regular expression for the names it applies to
	Definition map[string]any // such as {"max-length": 10, "overflow": "reject-publish"}
	Priority   int            // default 0
	ApplyTo    string         // "queues", "exchanges" or "all" (the default)
}

// VHost administers one virtual host. The Broker methods of the same names act on the default one, "/".
type VHost struct {
	broker *Broker
	name   string
}

// VHost returns the virtual host of that name, which AddVHost creates.
func (b *Broker) VHost(name string) VHost { return VHost{broker: b, name: name} }

// AddVHost creates a virtual host in which guest may do anything.
func (b *Broker) AddVHost(ctx context.Context, name string) error {
	v := b.VHost(name)
	if err := v.eval(ctx, "add", nil, `ok = rabbit_vhost:add(VHost, <<"pubsubtest">>)`); err != nil {
		return err
	}
	return v.SetPermissions(ctx, "guest", AllPermissions())
}

// URI returns the virtual host's address, with the login guest.
func (v VHost) URI() string { return v.broker.URI() + url.PathEscape(v.name) }

// SetPermissions replaces what a login may do. Open channels may remember what they were allowed before.
func (v VHost) SetPermissions(ctx context.Context, user string, p Permissions) error {
	return v.eval(ctx, fmt.Sprintf("set permissions of %q", user), nil,
		`ok = rabbit_auth_backend_internal:set_permissions(%s, VHost, %s, %s, %s, <<"pubsubtest">>)`,
		user, p.Configure, p.Write, p.Read)
}

// SetPolicy creates or replaces a policy. Queues take it up a moment later.
func (v VHost) SetPolicy(ctx context.Context, p Policy) error {
	op := fmt.Sprintf("set policy %q", p.Name)
	definition, err := json.Marshal(p.Definition)
	if err != nil {
		return v.broker.wrap(op, err)
	}
	return v.eval(ctx, op, nil, `
		case rabbit_policy:parse_set(VHost, %s, %s, %s, %s, %s, <<"pubsubtest">>) of
			ok -> ok;
			{error_string, Why} -> error(iolist_to_binary(Why))
		end`,
		p.Name, p.Pattern, string(definition), strconv.Itoa(p.Priority), cmp.Or(p.ApplyTo, "all"))
}

// ClearPolicy removes a policy.
func (v VHost) ClearPolicy(ctx context.Context, name string) error {
	return v.eval(ctx, fmt.Sprintf("clear policy %q", name), nil, `ok = rabbit_policy:delete(VHost, %s, <<"pubsubtest">>)`, name)
}

// QueueFault is a way for a quorum queue to be unavailable while its node is up.
type QueueFault string

// The faults that a quorum queue can be given.
const (
	// QueueDown refuses requests and first publishes at once, as a queue does that has just lost its leader.
	QueueDown QueueFault = "down"
	// QueueFrozen answers nothing, as a queue does that has lost its majority.
	QueueFrozen QueueFault = "frozen"
)

// SetQueueFault gives a fault to this node's member of a quorum queue, or takes it away. The queue keeps its messages.
func (v VHost) SetQueueFault(ctx context.Context, queue string, fault QueueFault, on bool) error {
	op := fmt.Sprintf("set fault of queue %q", queue)
	var change string
	switch fault {
	case QueueDown:
		change = lo.Ternary(on, `ra:stop_server(quorum_queues, Member)`, `ra:restart_server(quorum_queues, Member)`)
	case QueueFrozen:
		change = lo.Ternary(on, `sys:suspend(Member)`, `sys:resume(Member)`)
	default:
		return v.broker.wrap(op, fmt.Errorf("%q is neither QueueDown nor QueueFrozen", fault))
	}
	return v.eval(ctx, op, nil, findQueue+`
		amqqueue:get_type(Q) =:= rabbit_quorum_queue orelse error(not_a_quorum_queue),
		Member = {element(1, amqqueue:get_pid(Q)), node()},
		ok = `+change, queue)
}

// eval is Broker.eval with the variable VHost bound.
func (v VHost) eval(ctx context.Context, op string, result any, code string, args ...string) error {
	return v.broker.wrap(fmt.Sprintf("vhost %q: %s", v.name, op),
		v.broker.eval(ctx, result, `VHost = %s, `+code, append([]string{v.name}, args...)...))
}

// SetPermissions is VHost.SetPermissions in the default virtual host.
func (b *Broker) SetPermissions(ctx context.Context, user string, p Permissions) error {
	return b.VHost("/").SetPermissions(ctx, user, p)
}

// SetPolicy is VHost.SetPolicy in the default virtual host.
func (b *Broker) SetPolicy(ctx context.Context, p Policy) error {
	return b.VHost("/").SetPolicy(ctx, p)
}

// SetQueueFault is VHost.SetQueueFault in the default virtual host.
func (b *Broker) SetQueueFault(ctx context.Context, queue string, fault QueueFault, on bool) error {
	return b.VHost("/").SetQueueFault(ctx, queue, fault, on)
}

// ClearPolicy is VHost.ClearPolicy in the default virtual host.
func (b *Broker) ClearPolicy(ctx context.Context, name string) error {
	return b.VHost("/").ClearPolicy(ctx, name)
}
