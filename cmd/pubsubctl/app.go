package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"regexp"
	"strings"
	"syscall"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/deadletter"
	"github.com/pubsub/pubsub/internal/socket"
	"github.com/pubsub/pubsub/internal/wait"
)

// The exit codes.
const (
	exitOK          = 0
	exitFailed      = 1
	exitUsage       = 2
	exitNoBroker    = 3
	exitNoQueue     = 4
	exitNoMatch     = 5
	exitInterrupted = 130
)

// A lost connection is redialled this often before the command gives up.
const (
	redials     = 10
	redialPause = time.Second
)

// app is one run of the program.
type app struct {
	in                      io.Reader
	out                     io.Writer // results; all else goes to the screen
	screen                  *screen
	inTerminal, outTerminal bool
	uri                     string
	stop                    <-chan struct{}

	conn *pubsub.Connection
}

// exitError is a failure with an exit code of its own.
type exitError struct {
	code int
	error
}

func usageError(format string, args ...any) error {
	return exitError{exitUsage, fmt.Errorf(format, args...)}
}

func (a *app) run(ctx context.Context, args []string) int {
	call, err := parse(args)
	if errors.Is(err, flag.ErrHelp) {
		fmt.Fprint(a.out, help(call.command))
		return exitOK
	}
	if err == nil {
		err = a.execute(ctx, call)
	}
	a.screen.clear()
	return a.report(call, err)
}

func (a *app) execute(ctx context.Context, call *call) error {
	if call.timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, call.timeout, fmt.Errorf("the --timeout of %v ran out", call.timeout))
		defer cancel()
	}
	if call.uri != "" {
		a.uri = call.uri
	}
	defer func() {
		if a.conn != nil {
			_ = a.conn.Close()
		}
	}()
	err := call.command.run(ctx, a, call)
	if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
		text := strings.Replace(plain(err), ctx.Err().Error(), context.Cause(ctx).Error(), 1)
		return reworded{text, errors.Join(err, context.Cause(ctx))}
	}
	return err
}

// reworded is an error in other words.
type reworded struct {
	text string
	err  error
}

func (r reworded) Error() string { return r.text }
func (r reworded) Unwrap() error { return r.err }

// connect sets conn. Commands call it once they have checked their arguments.
func (a *app) connect(ctx context.Context) error {
	if a.uri == "" {
		return usageError("no broker: set PUBSUB_URI or --uri, such as amqp://guest:guest@localhost:5672/")
	}
	if _, err := socket.ParseURI(a.uri); err != nil {
		return usageError("the broker's address is %w", err)
	}
	conn, err := wait.Acquire(ctx, func() (*pubsub.Connection, error) {
		return pubsub.NewConnection("pubsubctl", pubsub.ConnectionOptions{
			URI: a.uri, Logger: slog.New(warnings{a.screen}),
			Reconnect: func() backoff.BackOff {
				return backoff.WithMaxRetries(backoff.NewConstantBackOff(redialPause), redials)
			},
		})
	}, func(late *pubsub.Connection) { _ = late.Close() })
	if err != nil {
		return exitError{exitNoBroker, fmt.Errorf("cannot connect to %s: %w", socket.Redact(a.uri), reworded{plain(err), err})}
	}
	a.conn = conn
	return nil
}

func (e exitError) Unwrap() error { return e.error }

// report explains a failure, and returns the exit code.
func (a *app) report(call *call, err error) int {
	if err == nil || errors.Is(err, syscall.EPIPE) { // the reader, such as head, has had enough
		return exitOK
	}
	a.screen.say("pubsubctl: %s", plain(err))
	own, hasCode := errors.AsType[exitError](err)
	switch {
	case errors.Is(err, deadletter.ErrStopped), errors.Is(err, errInterrupted):
		return exitInterrupted
	case hasCode && own.code == exitUsage:
		a.screen.say("See: pubsubctl %s", strings.TrimSpace(call.command.name+" --help"))
		return exitUsage
	case hasCode:
		return own.code
	case errors.Is(err, deadletter.ErrNoQueue):
		if queue, ok := strings.CutSuffix(call.argument, ".deadLetter"); ok {
			a.screen.say("Name the queue that consumers read: %s", queue)
		} else {
			a.screen.say("Check the name, and the virtual host in %s", socket.Redact(a.uri))
			if strings.HasPrefix(call.command.name, "dead ") {
				a.screen.say("A queue has a dead-letter queue only if pubsub declared it with dead letters on.")
			}
		}
		return exitNoQueue
	}
	return exitFailed
}

// libraryContext is what the library's errors say that the user has just typed.
var libraryContext = regexp.MustCompile(`^(deadletter: (queue "(\\.|[^"\\])*"|import)|pubsub: connection "pubsubctl"): `)

func plain(err error) string { return libraryContext.ReplaceAllString(err.Error(), "") }

// warnings is a slog.Handler that shows the library's trouble, such as an alarm.
type warnings struct{ screen *screen }

func (warnings) Enabled(_ context.Context, level slog.Level) bool { return level >= slog.LevelWarn }
func (w warnings) WithAttrs([]slog.Attr) slog.Handler             { return w }
func (w warnings) WithGroup(string) slog.Handler                  { return w }

func (w warnings) Handle(_ context.Context, record slog.Record) error {
	text := strings.TrimPrefix(record.Message, "pubsub: ")
	for attr := range record.Attrs {
		if cause, ok := attr.Value.Any().(error); ok {
			text += ": " + cause.Error()
		}
	}
	w.screen.say("warning: %s", text)
	return nil
}
