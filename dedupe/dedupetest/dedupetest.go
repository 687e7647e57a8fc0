// Package dedupetest checks that a dedupe.Store keeps its contract.
package dedupetest

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"math"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/samber/mo"

	"github.com/pubsub/pubsub/dedupe"
)

const (
	short    = 50 * time.Millisecond // a lease that a check waits out
	long     = time.Hour             // one that it does not
	patience = 30 * time.Second
)

// TestStore runs the conformance suite against store, as parallel subtests of t. Its keys start
// with "dedupetest:" and are new on each run, so the store need not be empty. It needs room for
// 1,000 keys, and takes a few seconds. Close the store in t.Cleanup, not with defer.
func TestStore(t *testing.T, store dedupe.Store) {
	t.Helper()
	for name, check := range map[string]func(probe){
		"a claim keeps others out":               claimExcludes,
		"a repeated claim restarts the lease":    claimRepeats,
		"a completed key is done for everyone":   completeSticks,
		"only the owner releases":                onlyOwnerReleases,
		"only the owner renews":                  onlyOwnerRenews,
		"a lease lapses, and not early":          leaseLapses,
		"a former owner cannot touch a claim":    formerOwnerIsPowerless,
		"a late success marks a free key done":   lateSuccessCounts,
		"retention lapses, and not early":        retentionLapses,
		"the longest durations work":             longestDurations,
		"keys compare exactly":                   keysCompareExactly,
		"one of many racing claims wins":         oneClaimWins,
		"guards that fail and race succeed once": guardsSucceedOnce,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			check(probe{t, store, "dedupetest:" + rand.Text()})
		})
	}
}

// probe calls a store about one key, and fails the test at a wrong answer.
type probe struct {
	*testing.T
	store dedupe.Store
	key   string
}

func (p probe) with(suffix string) probe {
	p.key += suffix
	return p
}

func (p probe) claim(owner string, lease time.Duration, want dedupe.State) {
	p.Helper()
	if got, err := p.store.Claim(p.Context(), p.key, owner, lease); err != nil || got != want {
		p.Fatalf("Claim(%.80q) by %s = %v, %v; want %v", p.key, owner, got, err, want)
	}
}

func (p probe) renew(owner string, lease time.Duration, want bool) {
	p.Helper()
	if got, err := p.store.Renew(p.Context(), p.key, owner, lease); err != nil || got != want {
		p.Fatalf("Renew by %s = %v, %v; want %v", owner, got, err, want)
	}
}

func (p probe) complete(owner string, retention time.Duration) {
	p.Helper()
	if err := p.store.Complete(p.Context(), p.key, owner, retention); err != nil {
		p.Fatalf("Complete by %s: %v", owner, err)
	}
}

func (p probe) release(owner string) {
	p.Helper()
	if err := p.store.Release(p.Context(), p.key, owner); err != nil {
		p.Fatalf("Release by %s: %v", owner, err)
	}
}

// takeOver claims until the key is b's. Until then the answer must be meanwhile.
func (p probe) takeOver(meanwhile dedupe.State) {
	p.Helper()
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(short / 10) {
		switch got, err := p.store.Claim(p.Context(), p.key, "b", long); {
		case err == nil && got == dedupe.Yours:
			return
		case err != nil || got != meanwhile:
			p.Fatalf("Claim by b = %v, %v; want %v or yours", got, err, meanwhile)
		}
	}
	p.Fatalf("the key is still %v after %v", meanwhile, patience)
}

// outwait returns once every short lease given so far has lapsed by the store's own clock.
func (p probe) outwait() {
	p.Helper()
	clock := p.with(rand.Text())
	clock.claim("a", 2*short, dedupe.Yours)
	clock.takeOver(dedupe.Busy)
}

// notBefore allows for a store that counts in whole milliseconds.
func (p probe) notBefore(start time.Time, d time.Duration) {
	p.Helper()
	if took := time.Since(start); took < d-2*time.Millisecond {
		p.Fatalf("%v lapsed after %v", d, took)
	}
}

func claimExcludes(p probe) {
	p.claim("a", long, dedupe.Yours)
	p.claim("A", short, dedupe.Busy)
	p.outwait()
	p.claim("b", long, dedupe.Busy)
}

func claimRepeats(p probe) {
	p.claim("a", long, dedupe.Yours)
	p.claim("a", short, dedupe.Yours)
	p.takeOver(dedupe.Busy)
}

func completeSticks(p probe) {
	p.claim("a", short, dedupe.Yours)
	p.complete("a", long)
	p.complete("a", long)
	p.release("a")
	p.renew("a", short, false)
	p.claim("a", short, dedupe.Done)
	p.claim("b", short, dedupe.Done)
	p.outwait()
	p.claim("b", long, dedupe.Done)
}

func onlyOwnerReleases(p probe) {
	p.release("a")
	p.claim("a", long, dedupe.Yours)
	p.release("b")
	p.claim("b", long, dedupe.Busy)
	p.release("a")
	p.renew("a", long, false)
	p.claim("b", long, dedupe.Yours)
}

func onlyOwnerRenews(p probe) {
	p.renew("a", long, false)
	p.claim("a", long, dedupe.Yours)
	p.renew("b", short, false)
	p.renew("a", long, true)
	p.outwait()
	p.claim("b", long, dedupe.Busy)
	p.renew("a", short, true)
	p.takeOver(dedupe.Busy)
}

func leaseLapses(p probe) {
	start := time.Now()
	p.claim("a", 4*short, dedupe.Yours)
	p.takeOver(dedupe.Busy)
	p.notBefore(start, 4*short)
}

func formerOwnerIsPowerless(p probe) {
	p.claim("a", short, dedupe.Yours)
	p.takeOver(dedupe.Busy)
	p.renew("a", long, false)
	p.release("a")
	p.complete("a", long)
	p.claim("a", long, dedupe.Busy)
	p.renew("b", long, true)
	p.complete("b", long)
	p.claim("a", long, dedupe.Done)
}

func lateSuccessCounts(p probe) {
	p.claim("a", short, dedupe.Yours)
	p.outwait()
	p.renew("a", long, false)
	p.complete("a", long)
	p.claim("b", long, dedupe.Done)
}

func retentionLapses(p probe) {
	p.claim("a", long, dedupe.Yours)
	start := time.Now()
	p.complete("a", 4*short)
	p.takeOver(dedupe.Done)
	p.notBefore(start, 4*short)
	p.claim("c", long, dedupe.Busy)
}

func longestDurations(p probe) {
	p.claim("a", math.MaxInt64, dedupe.Yours)
	p.claim("b", long, dedupe.Busy)
	p.complete("a", math.MaxInt64)
	p.claim("b", long, dedupe.Done)
}

func keysCompareExactly(p probe) {
	huge := strings.Repeat("k", 100_000)
	suffixes := []string{
		"", " ", "a", "A", "a ", "a\x00", "a\x00b", "á", "a\u0301", "ss", "ß", "\xff", "\xfe", "\ufffd", "😀", "😁",
		"'", `"`, `\`, "%", "_", "*", "?", "{a}", "{}", "\r\n", huge + "1", huge + "2",
	}
	for _, suffix := range suffixes {
		p.with(suffix).claim("a", long, dedupe.Yours)
		p.with(suffix).complete("a", long)
	}
	for _, suffix := range suffixes {
		p.with(suffix).claim("b", long, dedupe.Done)
	}
}

func oneClaimWins(p probe) {
	for round := range 20 {
		p := p.with(strconv.Itoa(round))
		if round%2 == 1 { // a key that was used before takes another path in most stores
			p.claim("a", long, dedupe.Yours)
			p.release("a")
		}
		var winners atomic.Int32
		var wg sync.WaitGroup
		for worker := range 8 {
			wg.Go(func() {
				state, err := p.store.Claim(p.Context(), p.key, strconv.Itoa(worker), long)
				if state == dedupe.Yours {
					winners.Add(1)
				} else if err != nil || state != dedupe.Busy {
					p.Errorf("Claim = %v, %v; want yours or busy", state, err)
				}
			})
		}
		wg.Wait()
		if n := winners.Load(); n != 1 {
			p.Fatalf("%d claims won", n)
		}
	}
}

func guardsSucceedOnce(p probe) {
	guard, err := dedupe.New(dedupe.Options{Store: p.store, Prefix: mo.Some(p.key), Retention: long, Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		p.Fatal(err)
	}
	const failures = 2
	errFailed := errors.New("failed")
	var runs [30]atomic.Int32
	var wg sync.WaitGroup
	for range 6 {
		wg.Go(func() {
			for i := 0; i < len(runs); {
				switch err := guard.Do(p.Context(), strconv.Itoa(i), func(context.Context) error {
					if runs[i].Add(1) <= failures {
						return errFailed
					}
					return nil
				}); {
				case err == nil:
					i++
				case !errors.Is(err, errFailed) && !errors.Is(err, dedupe.ErrBusy):
					p.Error(err)
					return
				}
			}
		})
	}
	wg.Wait()
	for i := range runs {
		if n := runs[i].Load(); n != failures+1 {
			p.Errorf("key %d ran %d times, want %d failures and one success", i, n, failures)
		}
	}
}
