package main

import (
	"fmt"
	"io"
	"math"
	"os"
	"regexp"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/samber/lo"
)

var peerModules = []string{
	"github.com/rabbitmq/amqp091-go", "github.com/txix-open/grmq", "github.com/ThreeDotsLabs/watermill-amqp/v3",
}

func writeSetting(w io.Writer, brokerVersion string, rounds int, length time.Duration) {
	versions := []string{runtime.Version(), "RabbitMQ " + brokerVersion}
	if build, ok := debug.ReadBuildInfo(); ok {
		for _, dep := range build.Deps {
			if slices.Contains(peerModules, dep.Path) {
				versions = append(versions, strings.Split(dep.Path, "/")[2]+" "+dep.Version)
			}
		}
	}
	fmt.Fprintf(w, "- Hardware: %s, %s/%s, %d cores shared with the broker, GOMAXPROCS %d.\n",
		processor(), runtime.GOOS, runtime.GOARCH, runtime.NumCPU(), runtime.GOMAXPROCS(0))
	fmt.Fprintf(w, "- Versions: %s.\n", strings.Join(versions, ", "))
	fmt.Fprintf(w, "- Figures: the median (lowest–highest) of %d rounds, each run sized to take %v or a stated multiple. "+
		"CPU time and allocations are per message. Bold is a peer's best variant.\n", rounds, length)
}

func processor() string {
	info, _ := os.ReadFile("/proc/cpuinfo") // Linux only
	if model := regexp.MustCompile(`model name\s*: (.*)`).FindSubmatch(info); model != nil {
		return string(model[1])
	}
	return "unknown processor"
}

func writeRow(w io.Writer, cells ...string) { fmt.Fprintf(w, "| %s |\n", strings.Join(cells, " | ")) }

func writeHeader(w io.Writer, textColumns int, names ...string) {
	writeRow(w, names...)
	writeRow(w, lo.Times(len(names), func(i int) string { return lo.Ternary(i < textColumns, "---", "--:") })...)
}

type column struct {
	name string
	cell func(line) string
}

func (res result) columns() []column {
	ranged := func(name string, m metric) column {
		return column{name, func(l line) string { return l.spread(m).format(number) }}
	}
	plain := func(name string, m metric) column {
		return column{name, func(l line) string { return number(l.spread(m).median) }}
	}
	var columns []column
	if !res.paced {
		columns = append(columns, ranged("Per second", rate))
	}
	if res.ideal > 0 {
		columns = append(columns, column{"Of the ideal " + number(res.ideal), func(l line) string {
			return fmt.Sprintf("%.0f%%", 100*l.spread(rate).median/res.ideal)
		}})
	}
	columns = append(columns, ranged("CPU µs", cpu), plain("Allocations", allocs), plain("Broker CPU µs", brokerCPU))
	if slices.ContainsFunc(res.lines, func(l line) bool { return l.err == nil && l.samples[0].p50 > 0 }) {
		columns = append(columns, ranged("p50 µs", p50), ranged("p99 µs", p99))
	}
	return append(columns, column{"Run size", func(l line) string { return grouped(int(l.spread(runSize).median)) }})
}

func (res result) label(l line) string {
	best, _ := res.best(res.headline(), l.library)
	switch {
	case l.reference:
		return l.String() + " (reference)"
	case l.library != ours && best.String() == l.String():
		return "**" + l.String() + "**"
	}
	return l.String()
}

func (res result) headline() metric { return lo.Ternary(res.paced, p50, rate) }

func writeResult(w io.Writer, res result) {
	fmt.Fprintf(w, "\n### %s\n\n`%s`", res.title, res.name)
	if res.longer > 1 {
		fmt.Fprintf(w, ", with runs %d times as long", res.longer)
	}
	if res.load.route == throughProxy {
		fmt.Fprint(w, ". CPU time and allocations include the proxy's")
	}
	fmt.Fprint(w, ".\n\n")
	columns := res.columns()
	writeHeader(w, 1, append([]string{"Contender"}, lo.Map(columns, func(c column, _ int) string { return c.name })...)...)
	for _, l := range res.lines {
		cells := []string{res.label(l)}
		for _, c := range columns {
			if l.err != nil {
				cells = append(cells, "failed")
			} else {
				cells = append(cells, c.cell(l))
			}
		}
		writeRow(w, cells...)
	}
}

func writeTargets(w io.Writer, results []result) {
	fmt.Fprint(w, "\n### Targets\n\n")
	writeHeader(w, 4, "Work", "pubsub", "Against", "Figure", "Ratio", "Target", "Result")
	for _, res := range results {
		for _, v := range res.verdicts() {
			writeRow(w, res.title, v.own.variant, v.peer.String(), string(v.metric),
				v.ratio.format(func(x float64) string { return fmt.Sprintf("%.2f", x) }),
				fmt.Sprint(lo.Ternary(v.metric == rate, "≥ ", "≤ "), v.bound), lo.Ternary(v.met(), "met", "**missed**"))
		}
	}
}

func (s spread) format(f func(float64) string) string {
	if f(s.low) == f(s.high) {
		return f(s.median)
	}
	return fmt.Sprintf("%s (%s–%s)", f(s.median), f(s.low), f(s.high))
}

// number returns x to three significant digits. Zero is a figure not measured.
func number(x float64) string {
	switch {
	case x == 0:
		return "–"
	case x < 100:
		return strconv.FormatFloat(x, 'f', lo.Ternary(x < 10, 2, 1), 64)
	}
	unit := math.Pow(10, math.Floor(math.Log10(x))-2)
	return grouped(int(math.Round(x/unit) * unit))
}

func grouped(n int) string {
	if n < 1000 {
		return strconv.Itoa(n)
	}
	return fmt.Sprintf("%s,%03d", grouped(n/1000), n%1000)
}
