package main

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/samber/lo"
)

// quantile returns the least value that a share q of values is at or below, or
// zero if there are none.
func quantile(values []time.Duration, q float64) time.Duration {
	if len(values) == 0 {
		return 0
	}
	rank := int(math.Ceil(q * float64(len(values))))
	return slices.Sorted(slices.Values(values))[max(rank, 1)-1]
}

// spread is the median and the extremes of some values.
type spread struct{ median, low, high float64 }

func spreadOf(values []float64) spread {
	sorted, n := slices.Sorted(slices.Values(values)), len(values)
	return spread{median: (sorted[(n-1)/2] + sorted[n/2]) / 2, low: sorted[0], high: sorted[n-1]}
}

// metric is a figure of a run. Times are in microseconds, and costs per message.
type metric string

const (
	rate      metric = "rate"
	cpu       metric = "CPU"
	brokerCPU metric = "broker CPU"
	allocs    metric = "allocations"
	p50       metric = "p50"
	p99       metric = "p99"
	runSize   metric = "run size"
)

func (m metric) of(s sample) float64 {
	micros := func(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }
	n := float64(s.n)
	switch m {
	case rate:
		return n / s.elapsed.Seconds()
	case cpu:
		return micros(s.cpu) / n
	case brokerCPU:
		return micros(s.brokerCPU) / n
	case allocs:
		return float64(s.allocations) / n
	case runSize:
		return n
	case p50:
		return micros(s.p50)
	default:
		return micros(s.p99)
	}
}

func (l line) spread(m metric) spread {
	return spreadOf(lo.Map(l.samples, func(s sample, _ int) float64 { return m.of(s) }))
}

// best returns the best line of the given libraries, or of any peer if there are
// none: the one with the least latency if m is one, and otherwise the fastest.
func (res result) best(m metric, libraries ...library) (line, bool) {
	lines := lo.Filter(res.lines, func(l line, _ int) bool {
		wanted := slices.Contains(libraries, l.library) || len(libraries) == 0 && l.library != ours
		return wanted && l.err == nil && !l.reference
	})
	if len(lines) == 0 {
		return line{}, false
	}
	return slices.MinFunc(lines, func(a, b line) int {
		if m == p50 || m == p99 {
			return cmp.Compare(a.spread(m).median, b.spread(m).median)
		}
		return cmp.Compare(b.spread(rate).median, a.spread(rate).median)
	}), true
}

// target bounds the ratio of this library's median to a peer's: from below for
// a rate, and otherwise from above.
type target struct {
	metric  metric
	bound   float64
	against []library // none: every peer
}

func goal(m metric, bound float64, against ...library) target { return target{m, bound, against} }

// verdict is how one of this library's lines stands against a target.
type verdict struct {
	target
	own, peer line
	ratio     spread // of the medians, and the extremes of single rounds
}

func (v verdict) met() bool {
	if v.metric == rate {
		return v.ratio.median >= v.bound
	}
	return v.ratio.median <= v.bound
}

func (res result) verdicts() []verdict {
	var verdicts []verdict
	for _, own := range res.lines {
		for _, t := range res.targets {
			peer, ok := res.best(t.metric, t.against...)
			if !ok || own.library != ours || own.err != nil {
				continue
			}
			ratio := spreadOf(lo.Map(own.samples, func(s sample, round int) float64 {
				return t.metric.of(s) / t.metric.of(peer.samples[round])
			}))
			ratio.median = own.spread(t.metric).median / peer.spread(t.metric).median
			verdicts = append(verdicts, verdict{t, own, peer, ratio})
		}
	}
	// Two targets are one if the library that one names is the best peer anyway.
	return lo.UniqBy(verdicts, func(v verdict) [3]string { return [3]string{v.own.String(), v.peer.String(), string(v.metric)} })
}
