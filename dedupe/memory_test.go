package dedupe_test

import (
	"context"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pubsub/pubsub/dedupe"
	"github.com/pubsub/pubsub/dedupe/dedupetest"
)

func TestMemoryStoreConforms(t *testing.T) {
	dedupetest.TestStore(t, dedupe.NewMemoryStore(0))
}

func TestFullMemoryStoreForgetsTheOldestDoneKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := dedupe.NewMemoryStore(3)
		g := newGuard(t, dedupe.Options{Store: store})
		working := start(t.Context(), g, taking(time.Hour, nil))
		for _, key := range []string{"a", "b", "c"} {
			expect(t, g, key, true, nil)
		}
		expect(t, g, "k", false, dedupe.ErrBusy)
		expect(t, g, "b", false, nil)
		expect(t, g, "a", true, nil)
		<-working

		time.Sleep(100 * time.Hour)
		expect(t, g, "d", true, nil)
		if n := store.Evicted(); n != 2 {
			t.Errorf("%d keys were evicted, want a and b", n)
		}
	})
}

func TestMemoryStoreFullOfClaimsWaitsForOneToLapse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := dedupe.NewMemoryStore(1)
		if _, err := store.Claim(t.Context(), "other", "dead", time.Minute); err != nil {
			t.Fatal(err)
		}
		g := newGuard(t, dedupe.Options{Store: store})
		expect(t, g, "k", false, dedupe.ErrUnavailable)
		time.Sleep(time.Minute)
		expect(t, g, "k", true, nil)
	})
}

func BenchmarkGuardInMemory(b *testing.B) {
	g := newGuard(b, dedupe.Options{})
	b.ReportAllocs()
	for i := 0; b.Loop(); i++ {
		if err := g.Do(b.Context(), strconv.Itoa(i), func(context.Context) error { return nil }); err != nil {
			b.Fatal(err)
		}
	}
}
