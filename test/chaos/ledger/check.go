package ledger

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
)

// Violation is a way to break the promise.
type Violation string

// The violations.
const (
	Lost      Violation = "confirmed, but neither handled nor dead-lettered"
	Ghost     Violation = "reported as not sent or unroutable, but arrived"
	Early     Violation = "delivered before its delay was over"
	Overran   Violation = "returned too long after its deadline"
	Unasked   Violation = "retried or dead-lettered, though no consumer asked"
	Altered   Violation = "arrived with another body"
	Unknown   Violation = "arrived, but was never published"
	Ambiguous Violation = "has no single, clear publish result"
)

// clockGrain allows for the broker's clock: it counts whole milliseconds, in each of the two queues that a delay
// here passes through.
const clockGrain = 2 * time.Millisecond

// Report is the checker's result.
type Report struct {
	// Records counts the records of each kind.
	Records map[Kind]int
	// Duplicates is how often a message was handled or dead-lettered after the first time.
	Duplicates int
	// WorstOverrun is the longest that any call went past its deadline.
	WorstOverrun time.Duration
	// Violations has the ids of the offending messages and calls, sorted.
	Violations map[Violation][]string
}

// Check reads a ledger and judges it. A call may return up to slack after its deadline.
func Check(dir string, slack time.Duration) (Report, error) {
	report := Report{Records: map[Kind]int{}, Violations: map[Violation][]string{}}
	histories := map[string][]Record{}
	err := Read(dir, func(r Record) {
		report.Records[r.Kind]++
		if r.Kind != Call {
			histories[r.ID] = append(histories[r.ID], r)
			return
		}
		report.WorstOverrun = max(report.WorstOverrun, r.Wait)
		if r.Wait > slack {
			report.Violations[Overran] = append(report.Violations[Overran], fmt.Sprintf("%s+%v", r.ID, r.Wait))
		}
	})
	for id, records := range histories {
		h := newHistory(records)
		report.Duplicates += max(h.endings-1, 0)
		for _, v := range h.violations() {
			report.Violations[v] = append(report.Violations[v], id)
		}
	}
	for _, ids := range report.Violations {
		slices.Sort(ids)
	}
	return report, err
}

// history is all that is known of one message.
type history struct {
	results  []Record
	arrivals []Record // deliveries and dead letters
	endings  int
}

func newHistory(records []Record) (h history) {
	for _, r := range records {
		switch r.Kind {
		case Handled, DeadLetter, OverLimit:
			h.endings++
			fallthrough
		case Retried, Requeued, GivenUp:
			h.arrivals = append(h.arrivals, r)
		default:
			h.results = append(h.results, r)
		}
	}
	return h
}

func (h history) violations() (found []Violation) {
	note := func(v Violation, broken bool) {
		if broken && !slices.Contains(found, v) {
			found = append(found, v)
		}
	}
	if len(h.results) == 0 {
		return []Violation{Unknown}
	}
	publish := h.results[0]
	note(Ambiguous, len(h.results) > 1 || publish.Kind == Unexplained)
	note(Lost, publish.Kind == Confirmed && h.endings == 0)
	for _, a := range h.arrivals {
		note(Ghost, publish.Kind == NotSent || publish.Kind == Unroutable)
		note(Altered, a.Sum != publish.Sum)
		switch a.Kind {
		case OverLimit:
		case DeadLetter:
			note(Unasked, !slices.ContainsFunc(h.arrivals, func(r Record) bool { return r.Kind == GivenUp }))
		default:
			due, asked := h.due(a.Attempt)
			note(Unasked, !asked)
			note(Early, asked && a.At.Add(clockGrain).Before(due))
		}
	}
	return found
}

// due returns the earliest time for an attempt. Where duplicates each asked for it, the first one counts.
func (h history) due(attempt int) (due time.Time, asked bool) {
	if attempt == 0 {
		return h.results[0].At.Add(h.results[0].Wait), true
	}
	for _, r := range h.arrivals {
		if at := r.At.Add(r.Wait); r.Kind == Retried && r.Attempt == attempt-1 && (!asked || at.Before(due)) {
			due, asked = at, true
		}
	}
	return due, asked
}

// String sets the report out for a person.
func (r Report) String() string {
	var text strings.Builder
	row := func(title string, kinds ...Kind) {
		counts := make([]string, len(kinds))
		for i, kind := range kinds {
			counts[i] = fmt.Sprint(r.Records[kind], " ", kind)
		}
		fmt.Fprintf(&text, "%-12s%s\n", title, strings.Join(counts, ", "))
	}
	row("publishes", Confirmed, NotSent, Unconfirmed, Unroutable, Refused)
	row("deliveries", Handled, Retried, Requeued, GivenUp)
	row("dead", DeadLetter, OverLimit)
	fmt.Fprintf(&text, "duplicates  %d\n", r.Duplicates)
	fmt.Fprintf(&text, "calls       %d, at worst %v past the deadline\n", r.Records[Call], r.WorstOverrun.Round(100*time.Microsecond))
	if len(r.Violations) == 0 {
		text.WriteString("violations  none\n")
	}
	for _, v := range slices.Sorted(maps.Keys(r.Violations)) {
		ids := r.Violations[v]
		fmt.Fprintf(&text, "VIOLATION   %d %s, such as %v\n", len(ids), v, ids[:min(len(ids), 8)])
	}
	return text.String()
}
