package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"
)

type command struct {
	name, argument, summary string
	about, examples         string
	flags                   string // besides the common ones
	run                     func(context.Context, *app, *call) error
}

func (c command) takes(flag string) bool {
	return slices.Contains(strings.Fields(c.flags+" uri timeout"), flag)
}

const selectionFlags = "id cause key older-than newer-than limit "

var commands = []command{
	{
		name: "status", argument: "QUEUE", summary: "count ready, deferred, retrying and dead messages",
		about: `Counts a queue's consumers, and its messages that are ready, deferred, waiting
to retry and dead. Messages that a consumer holds are not counted.`,
		examples: `pubsubctl status orders
pubsubctl status orders --json | jq .dead`,
		flags: "json", run: status,
	},
	{
		name: "dead list", argument: "QUEUE", summary: "show dead letters, and count them by cause",
		about: `Shows a queue's dead letters, and counts them by cause. It changes nothing.
A terminal gets the first 20 rows, shortened; the counts cover them all.`,
		examples: `pubsubctl dead list orders
pubsubctl dead list orders --cause timeout --newer-than 2h --all`,
		flags: selectionFlags + "all", run: list,
	},
	{
		name: "dead replay", argument: "QUEUE", summary: "send dead letters back to their queue",
		about: `Sends dead letters back to QUEUE, and to no other queue, with their original
properties and a fresh retry budget. Each is removed only after its copy is
confirmed. Those that die again meanwhile are left for the next run.`,
		examples: `pubsubctl dead replay orders --limit 1
pubsubctl dead replay orders --cause "connection refused" --dry-run
pubsubctl dead replay orders --key "order.*" --rate 200`,
		flags: selectionFlags + "rate dry-run", run: replay,
	},
	{
		name: "dead export", argument: "QUEUE", summary: "write dead letters as JSON Lines",
		about: `Writes dead letters to standard output as JSON Lines, which publish reads.
It changes nothing.`,
		examples: `pubsubctl dead export orders > orders.jsonl
pubsubctl dead export orders --id rqx3a4brOpaBVla5adCRfA | jq .`,
		flags: selectionFlags, run: export,
	},
	{
		name: "dead purge", argument: "QUEUE", summary: "delete dead letters for good",
		about: `Deletes dead letters for good. It asks first, and then spares those that have
arrived since it asked.`,
		examples: `pubsubctl dead purge orders
pubsubctl dead purge orders --older-than 30d --yes`,
		flags: selectionFlags + "dry-run yes", run: purge,
	},
	{
		name: "publish", argument: "[FILE]", summary: "publish JSON Lines",
		about: `Publishes JSON Lines from FILE or standard input, with confirms. An exported
dead letter goes back to its own queue alone; any other line, to its exchange
and routing_key. A bad line is reported by its number; the rest are published.

A line is one object. The payload is a string in body, or in body_base64. The
other fields are exchange, routing_key, headers, message_id, correlation_id,
timestamp, type, content_type, content_encoding, delivery_mode, priority,
reply_to, expiration, user_id and app_id.`,
		examples: `pubsubctl publish orders.jsonl --dry-run
pubsubctl publish orders.jsonl --queue orders.staging
echo '{"routing_key":"orders","body":"hello"}' | pubsubctl publish`,
		flags: "queue reroute exchange routing-key dry-run", run: publish,
	},
}

const overview = `
QUEUE is the queue that consumers read, not its dead-letter queue. The broker is
$PUBSUB_URI or --uri. Flags go before or after the queue's name.

Examples:
  export PUBSUB_URI=amqp://guest:guest@localhost:5672/
  pubsubctl status orders
  pubsubctl dead list orders
  pubsubctl dead replay orders --cause timeout --rate 200
  pubsubctl dead replay --help

Exit codes:
  0 done              3 cannot connect    130 interrupted
  1 failed, or part   4 no such queue
  2 wrong usage       5 no dead letter matches the filter
`

// help describes a command, or the program if c is the zero command.
func help(c command) string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	if c.name == "" {
		text.WriteString("pubsubctl looks after the dead letters of a RabbitMQ queue.\n\nCommands:\n")
		for _, c := range commands {
			fmt.Fprintf(table, "  %s %s\t%s\n", c.name, c.argument, c.summary)
		}
		table.Flush()
		return text.String() + overview
	}
	fmt.Fprintf(&text, "Usage: pubsubctl %s %s [flags]\n\n%s\n\nFlags:\n", c.name, c.argument, c.about)
	for _, o := range options {
		if c.takes(o.name) {
			fmt.Fprintf(table, "  --%s %s\t%s\n", o.name, o.value, o.help)
		}
	}
	table.Flush()
	return text.String() + "\nExamples:\n  " + strings.ReplaceAll(c.examples, "\n", "\n  ") + "\n"
}
