// Command bench times this library beside hand-written amqp091-go, grmq and
// watermill-amqp, on a throwaway broker, and prints Markdown tables.
//
//	go run . -svg chart.svg                # the main table
//	go run . -run '^wide/' -rounds 3       # every feature
//	go run . -run table/consume -with pubsub -cpuprofile cpu.out
//
// Every run has fresh queues, and is sized by trial runs to take about the same
// time. Connecting, declaring and filling come before the clock starts. It stops
// when the broker has every message or acknowledgement, and a run counts only if
// the broker's own counts agree. Each round runs every contender once, starting
// one further along than the round before.
//
// It runs on Linux and macOS. The broker's CPU time is reported on Linux only.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"regexp"
	"slices"
	"time"
)

// runLength is how long a run is sized to take, at scale 1.
const runLength = 500 * time.Millisecond

type settings struct {
	scenarios, contenders       *regexp.Regexp
	rounds                      int
	scale                       float64
	list                        bool
	svg, cpuProfile, memProfile string
}

func main() {
	s := settings{scenarios: regexp.MustCompile("^table/"), contenders: regexp.MustCompile("")}
	flag.TextVar(s.scenarios, "run", s.scenarios, "run the scenarios that match this `regexp`")
	flag.TextVar(s.contenders, "with", s.contenders, "run the contenders that match this `regexp`")
	flag.IntVar(&s.rounds, "rounds", 5, "how often to run each contender")
	flag.Float64Var(&s.scale, "scale", 1, fmt.Sprintf("size each run to take this many times %v", runLength))
	flag.BoolVar(&s.list, "list", false, "list what would run")
	flag.StringVar(&s.svg, "svg", "", "draw a chart into this `file`")
	flag.StringVar(&s.cpuProfile, "cpuprofile", "", "write a CPU profile of the timed sections to this `file`")
	flag.StringVar(&s.memProfile, "memprofile", "", "write an allocation profile of the timed sections to this `file`")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := bench(ctx, s, os.Stdout, os.Stderr)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

// bench fails if a run did. A missed target is a result, and no failure.
func bench(ctx context.Context, s settings, out, progress io.Writer) error {
	scenarios := choose(slices.Concat(tableScenarios(), wideScenarios()), s.scenarios, s.contenders)
	switch {
	case s.rounds < 1 || !(s.scale > 0):
		return errors.New("-rounds and -scale must be above 0")
	case len(scenarios) == 0:
		return errors.New("nothing matches -run and -with: see -run . -list")
	case s.list:
		for _, sc := range scenarios {
			for _, c := range sc.contenders {
				fmt.Fprintf(out, "%-32s %s\n", sc.name, c)
			}
		}
		return nil
	}

	l, err := openLab(ctx)
	if err != nil {
		return err
	}
	defer l.close()
	profiles := newProfiler(s.cpuProfile, s.memProfile)
	length := time.Duration(s.scale * float64(runLength))

	writeSetting(out, l.broker.Version(), s.rounds, length)
	var results []result
	var failures []error
	for _, sc := range scenarios {
		start := time.Now()
		res := l.compare(ctx, sc, s.rounds, length, profiles)
		if ctx.Err() != nil {
			return ctx.Err()
		}
		fmt.Fprintf(progress, "%s took %.0f s\n", sc.name, time.Since(start).Seconds())
		writeResult(out, res)
		results, failures = append(results, res), append(failures, res.err())
	}
	writeTargets(out, results)
	if s.svg != "" {
		failures = append(failures, os.WriteFile(s.svg, chart(results), 0o644))
	}
	return errors.Join(append(failures, profiles.save())...)
}
