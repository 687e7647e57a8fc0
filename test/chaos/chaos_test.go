package main

import (
	"context"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/pubsubtest"
	"github.com/pubsub/pubsub/test/chaos/ledger"
	"github.com/pubsub/pubsub/test/chaos/load"
)

func TestMain(m *testing.M) {
	serveIfChild()
	m.Run()
}

// Each run needs the whole node, so they take turns on it.
func TestChaos(t *testing.T) {
	broker := pubsubtest.NewBroker(t, load.BrokerOptions(2*time.Second))
	t.Run("nothing is lost through every kind of fault", func(t *testing.T) { nothingIsLost(t, broker) })
	t.Run("the checker catches the losses of a producer without confirms", func(t *testing.T) { lossesAreCaught(t, broker) })
}

func runShort(t *testing.T, broker *pubsubtest.Broker, s settings) ledger.Report {
	t.Helper()
	s.seed, s.rate, s.slack, s.dir, s.out = 1, 1000, 2*time.Second, t.TempDir(), t.Output()
	t.Cleanup(func() {
		if log, err := os.ReadFile(filepath.Join(s.dir, clientLog)); err == nil && t.Failed() {
			t.Logf("the clients' log ends:\n%s", log[max(0, len(log)-16<<10):])
		}
	})
	report, err := run(t.Context(), broker, s)
	if err != nil {
		t.Fatal(err)
	}
	if lost := report.Violations[ledger.Lost]; s.confirm && len(lost) > 0 {
		_ = ledger.Read(s.dir, func(r ledger.Record) {
			if slices.Contains(lost[:min(len(lost), 8)], r.ID) {
				t.Logf("%s: %s at %s, attempt %d", r.ID, r.Kind, r.At.Format(time.StampMilli), r.Attempt)
			}
		})
	}
	return report
}

func nothingIsLost(t *testing.T, broker *pubsubtest.Broker) {
	report := runShort(t, broker, settings{deck: fullDeck(), faults: len(kinds), messages: 2000, confirm: true, patience: testkit.Patience})
	if len(report.Violations) > 0 {
		t.Error("the promise was broken")
	}
	for _, kind := range []ledger.Kind{ledger.NotSent, ledger.Handled, ledger.Retried, ledger.Requeued, ledger.DeadLetter, ledger.Call} {
		if report.Records[kind] == 0 {
			t.Errorf("the run has no %q record, so it shows nothing about those", kind)
		}
	}
}

func lossesAreCaught(t *testing.T, broker *pubsubtest.Broker) {
	// Every message written during the drop is lost, so this does not rest on chance.
	lose := fault{name: cut.name, inject: func(s *stage, _ context.Context) error {
		defer s.proxy.Cut()
		s.proxy.Drop(pubsubtest.ToBroker)
		before := s.producers.Confirmed()
		testkit.Eventually(t, "publishes into the void", func() bool { return s.producers.Confirmed() > before+300 })
		return nil
	}}
	report := runShort(t, broker, settings{deck: []fault{lose}, faults: 1})
	if len(report.Violations[ledger.Lost]) == 0 {
		t.Error("no loss was found")
	}
}

func TestScheduleStartsWithEveryKindAndFollowsItsSeed(t *testing.T) {
	deal := func(seed uint64, n int) (names []string) {
		next := schedule(fullDeck(), rand.New(rand.NewPCG(seed, 0)))
		for range n {
			names = append(names, next().name)
		}
		return names
	}
	for seed := range uint64(50) {
		first := slices.Compact(slices.Sorted(slices.Values(deal(seed, len(kinds)))))
		testkit.Equal(t, "kinds at the start", len(first), len(kinds))
		testkit.Equal(t, "the same seed again", deal(seed, 100), deal(seed, 100))
		testkit.Equal(t, "the same as the next seed", slices.Equal(deal(seed, 100), deal(seed+1, 100)), false)
	}
}
