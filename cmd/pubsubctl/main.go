// Command pubsubctl shows where a queue's messages are, and lists, replays,
// exports and purges its dead letters. It needs only AMQP access.
//
// Run pubsubctl --help, or see doc/pubsubctl.md.
package main

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"runtime"
	"syscall"
	"time"
)

// stopPatience is how long a command may take to end cleanly after a signal.
const stopPatience = 20 * time.Second

var errInterrupted = errors.New("interrupted")

func main() {
	ctx, abort := context.WithCancelCause(context.Background())
	stop := make(chan struct{})
	a := &app{
		in: os.Stdin, out: os.Stdout, screen: &screen{w: os.Stderr, live: isTerminal(os.Stderr)},
		inTerminal: isTerminal(os.Stdin), outTerminal: isTerminal(os.Stdout),
		uri: os.Getenv("PUBSUB_URI"), stop: stop,
	}
	// When a pipe's reader leaves, the write must fail and the process go on, to
	// put the dead letters back in order.
	signal.Ignore(syscall.SIGPIPE)
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	go func() {
		<-signals
		close(stop)
		time.AfterFunc(time.Second, func() { a.screen.say("Finishing what is under way. Interrupt again to quit at once.") })
		select {
		case <-signals:
		case <-time.After(stopPatience):
		}
		abort(errInterrupted)
		time.Sleep(2 * time.Second) // a blocked write heeds no context
		os.Exit(exitInterrupted)
	}()
	os.Exit(a.run(ctx, os.Args[1:]))
}

func isTerminal(f *os.File) bool {
	info, err := f.Stat()
	if err != nil || info.Mode()&os.ModeCharDevice == 0 {
		return false
	}
	null, err := os.Stat(os.DevNull)
	return runtime.GOOS == "windows" || err != nil || !os.SameFile(info, null)
}
