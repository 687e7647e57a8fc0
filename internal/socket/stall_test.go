package socket

import (
	"testing"
	"testing/synctest"
	"time"
)

// The sleeps are on synctest's clock.

func TestAnAnswerIsOverdueOnlyAfterTheLinksPatience(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, since := stall{patience: 15 * time.Second}, time.Now()
		expect := func(when string, largestWrite, read int64, want time.Duration) {
			t.Helper()
			if left := s.left(since, largestWrite, read); left != want {
				t.Errorf("%s: %v left, want %v", when, left, want)
			}
		}
		time.Sleep(10 * time.Second)
		expect("early", 0, 0, 5*time.Second)
		s.setBlocked(true)
		time.Sleep(time.Hour)
		expect("under an alarm", 0, 0, 15*time.Second)
		s.setBlocked(false)
		time.Sleep(time.Second)
		expect("just after the alarm", 0, 0, 14*time.Second)
		time.Sleep(14 * time.Second)
		expect("behind a write of 16 MiB", 16<<20, 0, 64*time.Second)
		expect("behind 2 MiB of deliveries", 0, 2<<20, 8*time.Second)
		expect("on a link that never stops delivering", 0, 1<<40, 120*time.Second)
		expect("late", 1000, 1000, 0)
	})
}

func TestPatienceDoublesOnlyWhileNewLinksStall(t *testing.T) {
	const first = 15 * time.Second
	for _, tc := range []struct{ patience, worked, stalled, want time.Duration }{
		{first, 0, first, 2 * first},
		{first, time.Second, 10 * first, 2 * first},
		{4 * first, first, 4 * first, 8 * first},
		{8 * first, 0, 8 * first, 8 * first},
		{4 * first, time.Second, 0, 4 * first},
		{8 * first, time.Hour, 8 * first, first},
		{8 * first, time.Hour, 0, first},
	} {
		synctest.Test(t, func(t *testing.T) {
			s, born := stall{patience: tc.patience}, time.Now()
			time.Sleep(tc.worked + tc.stalled)
			if tc.stalled > 0 {
				s.giveUp("a publish", born.Add(tc.worked))
			}
			if got := s.next(first, born); got != tc.want {
				t.Errorf("%+v: got %v", tc, got)
			}
		})
	}
}
