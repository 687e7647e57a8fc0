package pubsubtest

import (
	"context"
	"fmt"
)

// QueueInfo is a queue's state, as the queue itself reports it at the time of the call.
type QueueInfo struct {
	Ready     int    // messages waiting for a consumer
	Unacked   int    // messages delivered and not yet settled
	Moving    int    // messages that a quorum queue has dead-lettered at least once, and their target has not yet taken
	Consumers int    // including those waiting behind a single active consumer
	Type      string // "classic" or "quorum"
	Leader    string // the Name of the node that runs it
}

// BindingInfo is one binding to a queue or an exchange.
type BindingInfo struct {
	Exchange   string // the source
	RoutingKey string
	Args       map[string]any // as JSON holds them, so numbers are float64; nil if there are none
}

// findQueue binds Q to the queue that is named by the first argument.
const findQueue = `
	Q = case rabbit_amqqueue:lookup(rabbit_misc:r(VHost, queue, %s)) of
		{ok, Found} -> Found;
		{error, not_found} -> throw(not_found)
	end,`

// Queue returns the current state of a classic or quorum queue, or ErrNotFound.
func (v VHost) Queue(ctx context.Context, name string) (QueueInfo, error) {
	var info QueueInfo
	// For a quorum queue rabbit_amqqueue:info gives figures that are seconds old, so ask its state machine.
	err := v.eval(ctx, fmt.Sprintf("queue %q", name), &info, findQueue+`
		case amqqueue:get_type(Q) of
			rabbit_quorum_queue ->
				Servers = [{element(1, amqqueue:get_pid(Q)), N} || N <- maps:get(nodes, amqqueue:get_type_state(Q))],
				[Server | _] = [S || S = {_, N} <- Servers, lists:member(N, [node() | nodes()])],
				{ok, O, {_, Leader}} = ra:consistent_query(Server, fun rabbit_fifo:overview/1),
				#{ready => maps:get(num_ready_messages, O), unacked => maps:get(num_checked_out, O),
				  moving => maps:get(num_discarded, O, 0) + maps:get(num_discard_checked_out, O, 0),
				  consumers => maps:get(num_consumers, O), type => quorum, leader => Leader};
			rabbit_classic_queue ->
				I = maps:from_list(rabbit_amqqueue:info(Q, [messages_ready, messages_unacknowledged, consumers])),
				#{ready => maps:get(messages_ready, I), unacked => maps:get(messages_unacknowledged, I),
				  consumers => maps:get(consumers, I), type => classic, leader => node(amqqueue:get_pid(Q))};
			Other ->
				error({unsupported_queue_type, Other})
		end`, name)
	return info, err
}

// Queues returns the names of all queues, sorted.
func (v VHost) Queues(ctx context.Context) ([]string, error) {
	var names []string
	err := v.eval(ctx, "list queues", &names, `lists:sort([Name || {resource, _, queue, Name} <- rabbit_amqqueue:list_names(VHost)])`)
	return names, err
}

// Bindings returns the bindings to the queue or exchange of that name, sorted, without the default exchange's.
func (v VHost) Bindings(ctx context.Context, destination string) ([]BindingInfo, error) {
	var bindings []BindingInfo
	err := v.eval(ctx, fmt.Sprintf("bindings of %q", destination), &bindings, `
		Name = %s,
		All = [B || Kind <- [queue, exchange], B <- rabbit_binding:list_for_destination(rabbit_misc:r(VHost, Kind, Name))],
		[#{exchange => Source, routingkey => Key, args => case Args of [] -> null; _ -> rabbit_misc:amqp_table(Args) end}
			|| {binding, {resource, _, _, Source}, Key, _, Args} <- lists:sort(All), Source =/= <<>>]`, destination)
	return bindings, err
}

// Connections returns the names that clients gave their open connections to this node, sorted, with "" for each
// connection that has none.
func (b *Broker) Connections(ctx context.Context) ([]string, error) {
	var names []string
	// Left out are a connection that closes meanwhile, which does not answer, and one that has yet to introduce itself.
	err := b.eval(ctx, &names, `
		Infos = [catch rabbit_reader:info(Pid, [client_properties]) || Pid <- rabbit_networking:local_connections()],
		lists:sort([case rabbit_misc:table_lookup(Props, <<"connection_name">>) of {longstr, Name} -> Name; _ -> <<>> end
			|| [{client_properties, Props}] <- Infos, is_list(Props)])`)
	return names, b.wrap("list connections", err)
}

// Queue is VHost.Queue in the default virtual host.
func (b *Broker) Queue(ctx context.Context, name string) (QueueInfo, error) {
	return b.VHost("/").Queue(ctx, name)
}

// Queues is VHost.Queues in the default virtual host.
func (b *Broker) Queues(ctx context.Context) ([]string, error) { return b.VHost("/").Queues(ctx) }

// Bindings is VHost.Bindings in the default virtual host.
func (b *Broker) Bindings(ctx context.Context, destination string) ([]BindingInfo, error) {
	return b.VHost("/").Bindings(ctx, destination)
}
