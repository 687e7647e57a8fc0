package main

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/pubsub/pubsub/internal/testkit"
)

// BenchmarkBinary times each command of the built program, from its start to its exit, on one set of dead letters.
func BenchmarkBinary(b *testing.B) {
	binary := build(b)
	for _, n := range []int{100, 100_000} {
		b.Run(fmt.Sprint("letters=", n), func(b *testing.B) {
			for b.Loop() {
				r := newRig(b, binary, n)
				timed := func(name, stdin string, args ...string) string {
					start := time.Now()
					out, _ := r.run(exitOK, stdin, args...)
					b.ReportMetric(time.Since(start).Seconds()*1000, name+"-ms")
					return out
				}
				timed("status", "", "status", r.Queue)
				timed("list", "", "dead", "list", r.Queue)
				exported := timed("export", "", "dead", "export", r.Queue)
				testkit.Equal(b, "exported", strings.Count(exported, "\n"), n)
				timed("replay", "", "dead", "replay", r.Queue)
				r.AwaitCounts(r.dead, 0, 0)
				timed("publish", exported, "publish", "--queue", r.Queue)
				r.AwaitCounts(r.Queue, 2*n, 0)
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}
