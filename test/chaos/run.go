package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"time"

	"github.com/pubsub/pubsub/internal/wait"
	"github.com/pubsub/pubsub/pubsubtest"
	"github.com/pubsub/pubsub/test/chaos/ledger"
	"github.com/pubsub/pubsub/test/chaos/load"
)

const clientLog = "clients.log"

// settings are the flags, and where output goes.
type settings struct {
	seed             uint64
	duration         time.Duration
	messages, faults int
	rate             int
	confirm          bool
	slack, patience  time.Duration
	deck             []fault
	dir              string
	out              io.Writer
}

// stage is all that faults act on. Clients reach the broker through the proxy.
type stage struct {
	settings
	broker    *pubsubtest.Broker
	proxy     *pubsubtest.Proxy
	config    load.Config
	log       *os.File
	random    *rand.Rand
	producers *load.Producers
	children  [children]*child
}

// run makes one chaos run on a broker that nothing else is using.
func run(ctx context.Context, broker *pubsubtest.Broker, settings settings) (report ledger.Report, err error) {
	s := &stage{settings: settings, broker: broker, random: rand.New(rand.NewPCG(settings.seed, math.MaxUint64))}
	if s.log, err = os.Create(filepath.Join(s.dir, clientLog)); err != nil {
		return report, err
	}
	defer s.log.Close()
	if s.proxy, err = pubsubtest.StartProxy(broker.URI()); err != nil {
		return report, err
	}
	defer s.close()
	s.config = load.Config{URIs: []string{s.proxy.URI()}, Dir: s.dir, Seed: s.seed, Lanes: load.AllLanes()}
	if err := s.start(ctx); err != nil {
		return report, err
	}
	fmt.Fprintf(s.out, "seed %d, RabbitMQ %s\n", s.seed, broker.Version())
	if err := errors.Join(s.play(ctx), s.producers.Stop()); err != nil {
		return report, err
	}
	start := time.Now()
	if report, err = load.Audit(ctx, s.config, broker, s.slack, s.patience); err != nil {
		return report, err
	}
	fmt.Fprintf(s.out, "%saudit       %v\n", report, time.Since(start).Round(time.Second))
	for _, c := range s.children {
		err = errors.Join(err, c.stop())
	}
	return report, err
}

func (s *stage) start(ctx context.Context) (err error) {
	if err := load.Declare(ctx, s.config); err != nil {
		return err
	}
	for set := range children {
		if err := s.startChild(set); err != nil {
			return err
		}
	}
	s.producers, err = load.Produce(s.config, s.rate, s.confirm, slog.New(slog.NewTextHandler(s.log, nil)))
	return err
}

func (s *stage) startChild(set int) (err error) {
	s.children[set], err = startChild(orders{s.config, set}, s.log)
	return err
}

func (s *stage) close() {
	for _, c := range s.children {
		if c != nil {
			_ = c.kill() // it is still there only after a failure
		}
	}
	s.proxy.Close()
	if log, err := s.broker.Log(); err == nil {
		_ = os.WriteFile(filepath.Join(s.dir, "broker.log"), []byte(log), 0o600) // the result stands without it
	}
}

// play injects faults until every minimum is met.
func (s *stage) play(ctx context.Context) error {
	if err := load.AwaitLadders(ctx, s.config, s.broker); err != nil {
		return err
	}
	next, start, counts := schedule(s.deck, s.random), time.Now(), map[string]int{}
	for n := 0; ; n++ {
		if err := s.awaitTraffic(ctx); err != nil {
			return err
		}
		elapsed, confirmed := time.Since(start), s.producers.Confirmed()
		if n >= s.faults && elapsed >= s.duration && confirmed >= s.messages {
			fmt.Fprintf(s.out, "\nfaults      %d in %v", n, elapsed.Round(time.Second))
			for _, kind := range kinds {
				fmt.Fprintf(s.out, ", %d %s", counts[kind.name], kind.name)
			}
			fmt.Fprintln(s.out)
			return nil
		}
		f := next()
		counts[f.name]++
		fmt.Fprintf(s.out, "%6.1fs %9d confirmed  fault %d: %s\n", elapsed.Seconds(), confirmed, n+1, f.name)
		slog.New(slog.NewTextHandler(s.log, nil)).Info("fault", "kind", f.name)
		if err := f.inject(s, ctx); err != nil {
			return fmt.Errorf("%s: %w", f.name, err)
		}
	}
}

// awaitTraffic waits for publishing to recover, so that each fault meets live traffic. The pause after that is at
// times so short that consumers are still recovering.
func (s *stage) awaitTraffic(ctx context.Context) error {
	limited, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	for before := s.producers.Confirmed(); s.producers.Confirmed() == before; {
		if err := wait.Sleep(limited, 10*time.Millisecond); err != nil {
			return fmt.Errorf("publishing has not resumed: %w", err)
		}
	}
	return s.pause(ctx, 0, 2*time.Second)
}
