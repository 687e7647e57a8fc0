package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/samber/lo"
)

// line is all the runs of one contender. One failed run voids them all.
type line struct {
	contender
	n       int      // the size of the next run
	samples []sample // by round
	err     error
}

type result struct {
	scenario
	lines []line
}

func (res result) err() error {
	return errors.Join(lo.FilterMap(res.lines, func(l line, _ int) (error, bool) {
		return fmt.Errorf("%s: %s: %w", res.name, l, l.err), l.err != nil
	})...)
}

func (l *lab) compare(ctx context.Context, sc scenario, rounds int, length time.Duration, profiles *profiler) result {
	res := result{scenario: sc}
	for _, c := range sc.contenders {
		n, err := size(sc.length(length), sc.mostMessages(), func(n int) (time.Duration, error) {
			s, err := l.measure(ctx, sc, c, n, &profiler{})
			return s.elapsed, err
		})
		res.lines = append(res.lines, line{contender: c, n: n, err: err})
	}
	for round := range rounds {
		for _, i := range rotation(len(res.lines), round) {
			if ln := &res.lines[i]; ln.err == nil {
				var s sample
				s, ln.err = l.measure(ctx, sc, ln.contender, ln.n, profiles)
				ln.samples = append(ln.samples, s)
				ln.n = fitting(sc.length(length), sc.mostMessages(), ln.n, s.elapsed)
			}
		}
	}
	return res
}

func rotation(count, round int) []int {
	order := lo.Range(count)
	return slices.Concat(order[round%count:], order[:round%count])
}

// fitting returns how many messages fit into length, if n took elapsed.
func fitting(length time.Duration, most, n int, elapsed time.Duration) int {
	return max(int(min(float64(n)*float64(length)/float64(elapsed), float64(most))), 1)
}

// size finds how many messages take about length, by trials that also warm up.
// A short trial is mostly fixed costs, so only a longer one is believed.
func size(length time.Duration, most int, trial func(n int) (time.Duration, error)) (int, error) {
	for n := max(most/1000, 4); ; {
		elapsed, err := trial(n)
		if err != nil {
			return 0, err
		}
		fits := fitting(length, most, n, elapsed)
		if elapsed >= length/5 || fits == most {
			return fits, nil
		}
		n = fits / 2
	}
}
