package main

import (
	"encoding/xml"
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/samber/lo"
)

func TestQuantileIsTheLeastValueThatCoversItsShare(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 500 {
		values := lo.Times(1+random.IntN(300), func(int) time.Duration { return time.Duration(random.IntN(100)) })
		q := random.Float64()
		got, share := quantile(values, q), q*float64(len(values))
		below := lo.CountBy(values, func(v time.Duration) bool { return v < got })
		if covered := below + lo.Count(values, got); float64(below) >= share || float64(covered) < share {
			t.Fatalf("quantile %v of %v is not %v", q, values, got)
		}
	}
}

func TestSpreadIsTheMedianAndTheExtremes(t *testing.T) {
	for want, values := range map[spread][]float64{{7, 7, 7}: {7}, {3, 1, 90}: {90, 1, 3}, {4, 1, 90}: {5, 90, 1, 3}} {
		if got := spreadOf(values); got != want {
			t.Errorf("%v: got %v, want %v", values, got, want)
		}
	}
}

func TestEachRoundStartsOneFurtherAlong(t *testing.T) {
	for round, want := range [][]int{{0, 1, 2}, {1, 2, 0}, {2, 0, 1}, {0, 1, 2}} {
		if got := rotation(3, round); !slices.Equal(got, want) {
			t.Errorf("round %d: got %v, want %v", round, got, want)
		}
	}
}

func TestRunsAreSizedByTimeDespiteFixedCosts(t *testing.T) {
	const most = 500_000
	for _, each := range []time.Duration{time.Nanosecond, 5 * time.Microsecond, time.Millisecond, 50 * time.Millisecond} {
		takes := func(n int) time.Duration { return 20*time.Millisecond + time.Duration(n)*each }
		n, err := size(time.Second, most, func(n int) (time.Duration, error) { return takes(n), nil })
		if err != nil || n > most || n < most && (takes(n)-time.Second).Abs() > 100*time.Millisecond {
			t.Errorf("at %v each: %d messages, which take %v; %v", each, n, takes(n), err)
		}
	}
}

func TestNumbersHaveThreeSignificantDigits(t *testing.T) {
	for x, want := range map[float64]string{0: "–", 3.14159: "3.14", 22.26: "22.3", 999.6: "1,000", 89_049: "89,000", 1_004_000: "1,000,000"} {
		if got := number(x); got != want {
			t.Errorf("%v: got %q, want %q", x, got, want)
		}
	}
}

// lineAt has a one-second run at each rate.
func lineAt(c contender, cpuEach time.Duration, rates ...int) line {
	return line{contender: c, samples: lo.Map(rates, func(n, _ int) sample {
		return sample{n: n, usage: usage{elapsed: time.Second, cpu: time.Duration(n) * cpuEach}}
	})}
}

func madeUpResult() result {
	failed := lineAt(entry(watermill, "failed", nil), time.Microsecond, 900, 900, 900)
	failed.err = errMiscount
	return result{
		scenario: scenario{title: "A & B", targets: []target{goal(rate, 2), goal(cpu, 0.5), goal(rate, 5, driver)}},
		lines: []line{
			lineAt(entry(ours, "range", nil), 6*time.Microsecond, 200, 180, 300),
			lineAt(entry(driver, "slow", nil), time.Microsecond, 50, 50, 50),
			lineAt(entry(grmqLib, "fast", nil), 10*time.Microsecond, 100, 120, 100),
			lineAt(reference("batched", nil), time.Microsecond, 800, 800, 800),
			failed,
		},
	}
}

func TestTargetsAreAgainstTheBestPeerThatCounts(t *testing.T) {
	res := madeUpResult()
	var out strings.Builder
	writeTargets(&out, []result{res})
	for _, want := range []string{
		"| grmq, fast | rate | 2.00 (1.50–3.00) | ≥ 2 | met |",
		"| grmq, fast | CPU | 0.60 | ≤ 0.5 | **missed** |",
		"| amqp091-go, slow | rate | 4.00 (3.60–6.00) | ≥ 5 | **missed** |",
	} {
		if !strings.Contains(out.String(), want) {
			t.Errorf("no %q in\n%s", want, &out)
		}
	}
	if !errors.Is(res.err(), errMiscount) {
		t.Errorf("the failed run is not reported: %v", res.err())
	}
}

func TestChartHasTwoBarsForEachLineThatCounts(t *testing.T) {
	var svg struct {
		Rects []struct{} `xml:"rect"`
	}
	const background, lines = 1, 3
	if err := xml.Unmarshal(chart([]result{madeUpResult()}), &svg); err != nil || len(svg.Rects) != background+2*lines {
		t.Errorf("%d rectangles, %v", len(svg.Rects), err)
	}
}
