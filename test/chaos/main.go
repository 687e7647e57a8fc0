// Command chaos runs producers and consumers through a seeded schedule of faults on a throwaway broker, and has their
// ledger checked. It fails if the library's promise was broken, and then keeps the ledger and the logs.
//
// The seed fixes the faults, the messages and what consumers do with them, but not how these interleave.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/pubsub/pubsub/pubsubtest"
	"github.com/pubsub/pubsub/test/chaos/load"
)

func main() {
	serveIfChild()
	s := settings{out: os.Stdout, deck: fullDeck()}
	flag.Uint64Var(&s.seed, "seed", 1, "seed of the schedule and the traffic")
	flag.DurationVar(&s.duration, "duration", time.Minute, "go on for at least this long")
	flag.IntVar(&s.messages, "messages", 0, "go on until this many publishes are confirmed")
	flag.IntVar(&s.faults, "faults", len(kinds), "go on until this many faults are over")
	flag.IntVar(&s.rate, "rate", 5000, "most messages a second")
	flag.BoolVar(&s.confirm, "confirm", true, "publish with confirms; false loses messages, to show that the checker notices")
	flag.DurationVar(&s.slack, "slack", 500*time.Millisecond, "how long after its deadline a call may return")
	repeatMove := flag.Duration("repeat-move", 3*time.Second, "when the broker repeats a failed move out of a waiting queue; as shipped, 3m")
	flag.Parse()
	s.patience = *repeatMove + time.Minute
	if s.rate < 1 || flag.NArg() > 0 {
		fmt.Fprintln(os.Stderr, "chaos: -rate must be at least 1, and there are no arguments other than flags")
		os.Exit(2)
	}
	if err := runAlone(s, load.BrokerOptions(*repeatMove)); err != nil {
		fmt.Fprintln(os.Stderr, "chaos:", err)
		os.Exit(1)
	}
}

func runAlone(s settings, opts pubsubtest.BrokerOptions) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	broker, err := pubsubtest.StartBroker(ctx, opts)
	if err != nil {
		return err
	}
	defer broker.Close()
	if s.dir, err = os.MkdirTemp("", "pubsub-chaos-"); err != nil {
		return err
	}
	report, err := run(ctx, broker, s)
	if err == nil && len(report.Violations) > 0 {
		err = errors.New("the promise was broken")
	}
	if err != nil {
		return fmt.Errorf("%w\nthe ledger and the logs are in %s", err, s.dir)
	}
	return os.RemoveAll(s.dir)
}
