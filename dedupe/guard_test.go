package dedupe_test

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/samber/mo"

	"github.com/pubsub/pubsub/dedupe"
)

var (
	errDown   = errors.New("the store is down")
	errFailed = errors.New("the work failed")
)

// faultyStore is one worker's link to a store.
type faultyStore struct {
	dedupe.Store
	down       atomic.Bool // calls fail
	silent     atomic.Bool // calls hang
	answerless atomic.Bool // claims land, and then fail
}

func (s *faultyStore) fault(ctx context.Context) error {
	if s.silent.Load() {
		<-ctx.Done()
	}
	if s.down.Load() {
		return errDown
	}
	return ctx.Err()
}

func (s *faultyStore) Claim(ctx context.Context, key, owner string, lease time.Duration) (dedupe.State, error) {
	if err := s.fault(ctx); err != nil {
		return 0, err
	}
	state, err := s.Store.Claim(ctx, key, owner, lease)
	if s.answerless.Load() {
		return 0, errDown
	}
	return state, err
}

func (s *faultyStore) Renew(ctx context.Context, key, owner string, lease time.Duration) (bool, error) {
	if err := s.fault(ctx); err != nil {
		return false, err
	}
	return s.Store.Renew(ctx, key, owner, lease)
}

func (s *faultyStore) Complete(ctx context.Context, key, owner string, retention time.Duration) error {
	if err := s.fault(ctx); err != nil {
		return err
	}
	return s.Store.Complete(ctx, key, owner, retention)
}

func (s *faultyStore) Release(ctx context.Context, key, owner string) error {
	if err := s.fault(ctx); err != nil {
		return err
	}
	return s.Store.Release(ctx, key, owner)
}

func newGuard(tb testing.TB, opts dedupe.Options) *dedupe.Guard {
	tb.Helper()
	if opts.Logger == nil {
		opts.Logger = slog.New(slog.DiscardHandler)
	}
	g, err := dedupe.New(opts)
	if err != nil {
		tb.Fatal(err)
	}
	return g
}

// workers are two default guards on one store. The first one's link can fail.
type workers struct {
	first, second *dedupe.Guard
	link          *faultyStore
}

// simulate runs test on a fake clock, and fails it if a goroutine outlasts two leases.
func simulate(t *testing.T, test func(*testing.T, workers)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		link := &faultyStore{Store: dedupe.NewMemoryStore(0)}
		test(t, workers{newGuard(t, dedupe.Options{Store: link}), newGuard(t, dedupe.Options{Store: link.Store}), link})
		time.Sleep(time.Minute)
	})
}

// expect calls Do with work that succeeds, and checks whether it ran and what Do returned.
func expect(t *testing.T, g *dedupe.Guard, key string, wantRun bool, wantErr error) {
	t.Helper()
	ran := false
	err := g.Do(t.Context(), key, func(context.Context) error {
		ran = true
		return nil
	})
	if ran != wantRun || !errors.Is(err, wantErr) {
		t.Fatalf("ran = %v, error = %v; want %v, %v", ran, err, wantRun, wantErr)
	}
}

// start begins work on the key "k", and returns once it is under way.
func start(ctx context.Context, g *dedupe.Guard, work func(context.Context) error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- g.Do(ctx, "k", work) }()
	synctest.Wait()
	return result
}

func taking(d time.Duration, err error) func(context.Context) error {
	return func(ctx context.Context) error {
		select {
		case <-time.After(d):
			return err
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func TestWorkRunsOnceUntilRetentionEnds(t *testing.T) {
	simulate(t, func(t *testing.T, w workers) {
		expect(t, w.first, "k", true, nil)
		time.Sleep(72*time.Hour - time.Second)
		expect(t, w.first, "k", false, nil)
		time.Sleep(time.Second)
		expect(t, w.first, "k", true, nil)
		if got := w.first.Stats(); got != (dedupe.Stats{Ran: 2, Duplicates: 1}) {
			t.Errorf("stats %+v", got)
		}
	})
}

func TestWorkWithoutAKeyIsNeverMerged(t *testing.T) {
	g := newGuard(t, dedupe.Options{})
	expect(t, g, "", true, nil)
	expect(t, g, "", true, nil)
}

func TestPrefixesKeepGuardsApart(t *testing.T) {
	store := dedupe.NewMemoryStore(0)
	expect(t, newGuard(t, dedupe.Options{Store: store, Prefix: mo.Some("a:")}), "k", true, nil)
	expect(t, newGuard(t, dedupe.Options{Store: store, Prefix: mo.Some("b:")}), "k", true, nil)
}

func TestFailureAndPanicFreeTheKey(t *testing.T) {
	simulate(t, func(t *testing.T, w workers) {
		if err := w.first.Do(t.Context(), "k", taking(0, errFailed)); !errors.Is(err, errFailed) {
			t.Fatal(err)
		}
		func() {
			defer func() {
				if recover() != "boom" {
					t.Error("the panic did not reach the caller")
				}
			}()
			_ = w.first.Do(t.Context(), "k", func(context.Context) error { panic("boom") })
		}()
		expect(t, w.second, "k", true, nil)
	})
}

func TestBriefWaitLearnsHowTheOtherWorkerFared(t *testing.T) {
	for _, outcome := range []error{nil, errFailed} {
		simulate(t, func(t *testing.T, w workers) {
			start(t.Context(), w.first, taking(500*time.Millisecond, outcome))
			expect(t, w.second, "k", outcome != nil, nil)
		})
	}
}

func TestLongWorkKeepsItsLease(t *testing.T) {
	simulate(t, func(t *testing.T, w workers) {
		result := start(t.Context(), w.first, taking(time.Hour, nil))
		time.Sleep(50 * time.Minute)
		began := time.Now()
		expect(t, w.second, "k", false, dedupe.ErrBusy)
		if waited := time.Since(began); waited != time.Second {
			t.Errorf("waited %v", waited)
		}
		if err := <-result; err != nil {
			t.Fatal(err)
		}
	})
}

func TestLeaseOutlastsABriefOutage(t *testing.T) {
	simulate(t, func(t *testing.T, w workers) {
		result := start(t.Context(), w.first, taking(time.Hour, nil))
		w.link.down.Store(true)
		time.Sleep(28 * time.Second)
		w.link.down.Store(false)
		if err := <-result; err != nil {
			t.Fatal(err)
		}
	})
}

func TestCutOffWorkerStopsAsItsLeaseLapses(t *testing.T) {
	simulate(t, func(t *testing.T, w workers) {
		began := time.Now()
		result := start(t.Context(), w.first, func(ctx context.Context) error {
			<-ctx.Done()
			if took := time.Since(began); took != 30*time.Second || !errors.Is(context.Cause(ctx), dedupe.ErrLeaseLost) {
				t.Errorf("stopped after %v by %v", took, context.Cause(ctx))
			}
			time.Sleep(time.Minute)
			return ctx.Err()
		})
		w.link.silent.Store(true)
		time.Sleep(31 * time.Second)
		successor := start(t.Context(), w.second, taking(time.Hour, nil))
		w.link.silent.Store(false)
		if err := <-result; !errors.Is(err, dedupe.ErrLeaseLost) {
			t.Fatal(err)
		}
		expect(t, w.first, "k", false, dedupe.ErrBusy)
		if err := <-successor; err != nil {
			t.Fatal(err)
		}
	})
}

func TestWorkerStopsWhenTheStoreForgetsItsClaim(t *testing.T) {
	simulate(t, func(t *testing.T, w workers) {
		began := time.Now()
		result := start(t.Context(), w.first, func(ctx context.Context) error {
			w.link.Store = dedupe.NewMemoryStore(0)
			w.link.down.Store(false) // orders that write before the renewer's read
			return taking(time.Hour, nil)(ctx)
		})
		if err := <-result; !errors.Is(err, dedupe.ErrLeaseLost) || time.Since(began) != 10*time.Second {
			t.Fatalf("%v after %v", err, time.Since(began))
		}
	})
}

func TestWorkThatOutlastsItsContextIsStillGuardedAndRecorded(t *testing.T) {
	simulate(t, func(t *testing.T, w workers) {
		ctx, cancel := context.WithCancel(t.Context())
		result := start(ctx, w.first, func(context.Context) error { return taking(time.Hour, nil)(t.Context()) })
		cancel()
		time.Sleep(10 * time.Minute)
		expect(t, w.second, "k", false, dedupe.ErrBusy)
		if err := <-result; err != nil {
			t.Fatal(err)
		}
		expect(t, w.second, "k", false, nil)
	})
}

func TestNothingRunsWhileTheStoreIsDown(t *testing.T) {
	simulate(t, func(t *testing.T, w workers) {
		var log bytes.Buffer
		g := newGuard(t, dedupe.Options{Store: w.link, Logger: slog.New(slog.NewTextHandler(&log, nil))})
		w.link.down.Store(true)
		expect(t, g, "k", false, dedupe.ErrUnavailable)
		expect(t, g, "k", false, errDown)
		if n := strings.Count(log.String(), errDown.Error()); n != 1 {
			t.Errorf("the outage was logged %d times", n)
		}
		time.AfterFunc(500*time.Millisecond, func() { w.link.down.Store(false) })
		expect(t, g, "k", true, nil)
	})
}

func TestClaimWhoseAnswerIsLostDoesNotBlockTheKey(t *testing.T) {
	simulate(t, func(t *testing.T, w workers) {
		w.link.answerless.Store(true)
		expect(t, w.first, "k", false, dedupe.ErrUnavailable)
		expect(t, w.second, "k", true, nil)
	})
}

func TestSuccessIsRecordedOnceTheStoreIsBack(t *testing.T) {
	simulate(t, func(t *testing.T, w workers) {
		began := time.Now()
		err := w.first.Do(t.Context(), "k", func(context.Context) error {
			w.link.down.Store(true)
			return nil
		})
		if err != nil || time.Since(began) != 0 {
			t.Fatalf("%v after %v", err, time.Since(began))
		}
		time.Sleep(20 * time.Second)
		w.link.down.Store(false)
		time.Sleep(time.Minute)
		expect(t, w.second, "k", false, nil)
	})
}

func TestSilentStoreDoesNotHoldDoPastItsContext(t *testing.T) {
	simulate(t, func(t *testing.T, w workers) {
		for _, want := range []error{nil, context.DeadlineExceeded} { // silent when recording, then when claiming
			began := time.Now()
			ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
			err := w.first.Do(ctx, "k", func(context.Context) error {
				w.link.silent.Store(true)
				return nil
			})
			cancel()
			if !errors.Is(err, want) || time.Since(began) > 150*time.Millisecond {
				t.Errorf("%v after %v", err, time.Since(began))
			}
		}
	})
}

type speechlessStore struct{ dedupe.Store }

func (speechlessStore) Claim(context.Context, string, string, time.Duration) (dedupe.State, error) {
	return 0, nil
}

func TestUnknownAnswerIsNeitherRunNorSkipped(t *testing.T) {
	g := newGuard(t, dedupe.Options{Store: speechlessStore{dedupe.NewMemoryStore(0)}, Wait: mo.Some[time.Duration](0)})
	expect(t, g, "k", false, dedupe.ErrUnavailable)
}

func TestBadOptionsAreNamed(t *testing.T) {
	for name, opts := range map[string]dedupe.Options{
		"Lease":     {Lease: 30},
		"Wait":      {Wait: mo.Some(-time.Second)},
		"Postpone":  {Postpone: -time.Second},
		"Retention": {Retention: 3},
	} {
		if _, err := dedupe.New(opts); err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}
