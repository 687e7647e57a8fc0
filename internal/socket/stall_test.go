package socket

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestAnAnswerIsOverdueOnlyAfterTheLinksPatience(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, since := stall{patience: 15 * time.Second}, time.Now()
		expect := func(when string, largestWrite int, want time.Duration) {
			t.Helper()
			if left := s.check("a publish", since, largestWrite); left != want || (s.err() != nil) != (want == 0) {
				t.Fatalf("%s: %v left, cause %v; want %v", when, left, s.err(), want)
			}
		}
		time.Sleep(10 * time.Second)
		expect("early", 0, 5*time.Second)
		s.setBlocked(true)
		time.Sleep(time.Hour)
		expect("under an alarm", 0, 15*time.Second)
		s.setBlocked(false)
		time.Sleep(time.Second)
		expect("just after the alarm", 0, 14*time.Second)
		time.Sleep(14 * time.Second)
		expect("behind 16 MiB", 16<<20, 64*time.Second)
		expect("late", 1000, 0)
	})
}

func TestPatienceDoublesOnlyWhileNewLinksStall(t *testing.T) {
	const first = 15 * time.Second
	stalled := errors.New("stalled")
	for _, tc := range []struct {
		patience, lasted time.Duration
		cause            error
		want             time.Duration
	}{
		{first, first, stalled, 2 * first},
		{4 * first, 4 * first, stalled, 8 * first},
		{8 * first, 8 * first, stalled, 8 * first},
		{4 * first, time.Second, nil, 4 * first},
		{8 * first, time.Hour, stalled, first},
		{8 * first, time.Hour, nil, first},
	} {
		s := stall{patience: tc.patience, cause: tc.cause}
		if got := s.next(first, tc.lasted); got != tc.want {
			t.Errorf("%+v: got %v", tc, got)
		}
	}
}
