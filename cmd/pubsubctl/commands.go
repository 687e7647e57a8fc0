package main

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"

	"github.com/pubsub/pubsub/deadletter"
)

func status(ctx context.Context, a *app, c *call) error {
	if err := a.connect(ctx); err != nil {
		return err
	}
	counts, err := deadletter.Status(ctx, a.conn, c.argument)
	if err != nil {
		return err
	}
	if c.json {
		return json.NewEncoder(safeJSON{a.out}).Encode(struct {
			Queue string `json:"queue"`
			deadletter.Counts
		}{c.argument, counts})
	}
	_, err = fmt.Fprintf(a.out, "queue      %s\nready      %s\nconsumers  %s\ndeferred   %s\nretrying   %s\ndead       %s\n",
		safe(c.argument), number(counts.Ready), number(counts.Consumers), number(counts.Deferred), number(counts.Retrying), number(counts.Dead))
	return err
}

func replay(ctx context.Context, a *app, c *call) error {
	if err := a.connect(ctx); err != nil {
		return err
	}
	opts := deadletter.ReplayOptions{Options: a.selection(c), Rate: c.rate, DryRun: c.dryRun}
	if !c.dryRun {
		opts.Progress = func(r deadletter.Result) {
			if c.filter.IsZero() {
				a.screen.progress("Replayed", r.Removed, min(r.Total, cmp.Or(c.limit, r.Total)))
			} else {
				a.screen.progress("Replayed "+number(r.Removed)+", read", r.Seen, r.Total)
			}
		}
	}
	result, err := deadletter.Replay(ctx, a.conn, c.argument, opts)
	if c.dryRun {
		return a.conclude(c, result, err, "Would replay %s to %s.", result.Selected)
	}
	return a.conclude(c, result, err, "Replayed %s to %s.", result.Removed)
}

func export(ctx context.Context, a *app, c *call) error {
	if err := a.connect(ctx); err != nil {
		return err
	}
	opts := a.selection(c)
	if a.outTerminal {
		opts.Progress = nil // it would be mixed into the lines
	}
	out := bufio.NewWriterSize(a.out, 64<<10)
	result, err := deadletter.Export(ctx, a.conn, c.argument, safeJSON{out}, opts)
	switch err = cmp.Or(err, out.Flush()); {
	case err != nil && result.Total > 0:
		return fmt.Errorf("the export is not complete: %w", reworded{plain(err), err})
	case err != nil:
		return err
	case result.Selected == 0:
		return a.nothing(c, result)
	}
	a.screen.say("Exported %s.", share(result.Selected, result.Total))
	a.noteMissed(result)
	return nil
}

func purge(ctx context.Context, a *app, c *call) error {
	if !c.yes && !c.dryRun && !a.inTerminal {
		return usageError("there is no terminal to ask on: add --yes to purge")
	}
	if err := a.connect(ctx); err != nil {
		return err
	}
	opts := a.selection(c)
	if c.dryRun || !c.yes {
		found, err := a.preview(ctx, c, opts)
		if c.dryRun || found.Selected == 0 || err != nil {
			return a.conclude(c, found, err, "Would purge %s from %s.", found.Selected)
		}
		if err := a.confirm(ctx, fmt.Sprintf("Delete %s from %s for good?", share(found.Selected, found.Total), c.argument)); err != nil {
			return err
		}
		opts.Limit = found.Selected // later arrivals were not agreed to
	}
	result, err := deadletter.Purge(ctx, a.conn, c.argument, opts)
	return a.conclude(c, result, err, "Purged %s from %s.", result.Removed)
}

// preview counts what a purge would select.
func (a *app) preview(ctx context.Context, c *call, opts deadletter.Options) (deadletter.Result, error) {
	if !c.filter.IsZero() {
		return deadletter.List(ctx, a.conn, c.argument, opts, func(deadletter.Letter) error { return nil })
	}
	total, err := deadletter.Count(ctx, a.conn, c.argument)
	return deadletter.Result{Total: total, Selected: min(total, cmp.Or(c.limit, total))}, err
}

func (a *app) confirm(ctx context.Context, question string) error {
	a.screen.write(question+" [y/N] ", "")
	answer := make(chan string, 1)
	go func() {
		text, _ := bufio.NewReader(a.in).ReadString('\n')
		answer <- strings.ToLower(strings.TrimSpace(text))
	}()
	select {
	case text := <-answer:
		return lo.Validate(text == "y" || text == "yes", "nothing was purged")
	case <-a.stop:
		a.screen.say("")
		return errInterrupted
	case <-ctx.Done():
		a.screen.say("")
		return ctx.Err()
	}
}

func publish(ctx context.Context, a *app, c *call) error {
	if c.queue != "" && (c.reroute || c.exchange.IsPresent() || c.routingKey.IsPresent()) {
		return usageError("--queue cannot go with --reroute, --exchange or --routing-key")
	}
	in := a.in
	if c.argument != "" && c.argument != "-" {
		file, err := os.Open(c.argument)
		if err != nil {
			return err
		}
		defer file.Close()
		in = file
	} else if a.inTerminal {
		a.screen.say("Reading JSON Lines from the terminal, up to end of input.")
	}
	opts := deadletter.ImportOptions{
		Queue: c.queue, Reroute: c.reroute, Exchange: c.exchange, RoutingKey: c.routingKey, DryRun: c.dryRun, Stop: a.stop,
		OnFailure: func(err *deadletter.LineError) { a.screen.say("%v", err) },
	}
	if in != a.in || !a.inTerminal {
		opts.Progress = func(r deadletter.ImportResult) { a.screen.progress("Line", r.LastLine, 0) }
	}
	if !c.dryRun {
		if err := a.connect(ctx); err != nil {
			return err
		}
		uri, _ := amqp.ParseURI(strings.TrimSpace(a.uri)) // connect has checked it
		opts.Login = uri.Username
	}
	result, err := deadletter.Import(ctx, a.conn, in, opts)
	if err == nil || result.LastLine > 0 {
		a.screen.clear()
		fmt.Fprintf(a.out, "%s %s.\n", lo.Ternary(c.dryRun, "Would publish", "Published"), counted(result.Published, "message"))
	}
	if first, ok := errors.AsType[*deadletter.LineError](err); ok && first.Line <= result.LastLine {
		return fmt.Errorf("%s failed", counted(result.Failed, "line")) // each has been reported
	}
	if err != nil && result.LastLine > 0 {
		return fmt.Errorf("ended after line %d: %w", result.LastLine, reworded{plain(err), err})
	}
	return err
}

func (a *app) selection(c *call) deadletter.Options {
	return deadletter.Options{
		Filter: c.filter, Limit: c.limit, Stop: a.stop,
		Progress: func(r deadletter.Result) { a.screen.progress("Read", r.Seen, r.Total) },
	}
}

// conclude says what a replay or a purge has done to n dead letters. The format
// takes their share and the queue.
func (a *app) conclude(c *call, result deadletter.Result, err error, format string, n int) error {
	if err == nil && n == 0 {
		return a.nothing(c, result)
	}
	if err == nil || result.Removed+result.Failed > 0 {
		a.screen.clear()
		fmt.Fprintln(a.out, safe(fmt.Sprintf(format, share(n, result.Total), c.argument)))
		a.noteMissed(result)
	}
	return err
}

// nothing explains an empty selection. It is a failure only if a filter caused it.
func (a *app) nothing(c *call, result deadletter.Result) error {
	a.noteMissed(result)
	if c.filter.IsZero() {
		a.screen.say("%s has no dead letters.", c.argument)
		return nil
	}
	return exitError{exitNoMatch, fmt.Errorf("no match among the %s of %s", counted(result.Total, "dead letter"), c.argument)}
}

func (a *app) noteMissed(result deadletter.Result) {
	if result.Missed > 0 {
		a.screen.say("warning: %s expired or went to someone else meanwhile, perhaps another pubsubctl", counted(result.Missed, "dead letter"))
	}
}

// share writes "3 dead letters", or "3 of 10 dead letters".
func share(n, total int) string {
	if n == total {
		return counted(n, "dead letter")
	}
	return number(n) + " of " + counted(total, "dead letter")
}
