package ledger

import (
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"
)

const slack = 100 * time.Millisecond

// at returns a record of message m, with its times in milliseconds.
func at(ms int, kind Kind, attempt, wait int) Record {
	return Record{Kind: kind, ID: "m", At: time.UnixMilli(int64(ms)), Attempt: attempt, Wait: time.Duration(wait) * time.Millisecond}
}

func plain(kind Kind) Record { return at(0, kind, 0, 0) }

// check gives each record a file of its own, so that they are read in no set order.
func check(t *testing.T, records ...Record) Report {
	t.Helper()
	dir := t.TempDir()
	for _, r := range records {
		w, err := NewWriter(dir, "test")
		if err != nil {
			t.Fatal(err)
		}
		w.Add(r)
		if err := w.Close(); err != nil {
			t.Fatal(err)
		}
	}
	report, err := Check(dir, slack)
	if err != nil {
		t.Fatal(err)
	}
	return report
}

func TestEachViolationIsFound(t *testing.T) {
	sent := plain(Confirmed)
	for name, c := range map[string]struct {
		want    Violation
		records []Record
	}{
		"never delivered":          {Lost, []Record{sent}},
		"retry never came back":    {Lost, []Record{sent, plain(Retried)}},
		"requeue never came back":  {Lost, []Record{sent, plain(Requeued)}},
		"dead letter never stored": {Lost, []Record{sent, plain(GivenUp)}},
		"not sent, yet delivered":  {Ghost, []Record{plain(NotSent), plain(Retried)}},
		"not sent, yet dead":       {Ghost, []Record{plain(NotSent), plain(OverLimit)}},
		"unroutable, yet handled":  {Ghost, []Record{plain(Unroutable), plain(Handled)}},
		"early delay":              {Early, []Record{at(0, Confirmed, 0, 100), at(97, Handled, 0, 0)}},
		"early retry":              {Early, []Record{sent, at(10, Retried, 0, 100), at(107, Handled, 1, 0)}},
		"early second retry":       {Early, []Record{sent, at(0, Retried, 0, 10), at(10, Retried, 1, 100), at(50, Handled, 2, 0)}},
		"skipped attempt":          {Unasked, []Record{sent, plain(Retried), at(0, Handled, 2, 0)}},
		"dead instead of retried":  {Unasked, []Record{sent, plain(Retried), plain(DeadLetter)}},
		"late call":                {Overran, []Record{at(0, Call, 0, 101)}},
		"other body":               {Altered, []Record{sent, {Kind: Handled, ID: "m", At: sent.At, Sum: 1}}},
		"never published":          {Unknown, []Record{plain(Handled)}},
		"two results":              {Ambiguous, []Record{sent, plain(Unconfirmed), plain(Handled)}},
		"error with no meaning":    {Ambiguous, []Record{plain(Unexplained)}},
	} {
		t.Run(name, func(t *testing.T) {
			report := check(t, c.records...)
			if got := slices.Collect(maps.Keys(report.Violations)); !slices.Equal(got, []Violation{c.want}) {
				t.Fatalf("found %q, want %q", got, c.want)
			}
			if !strings.Contains(report.String(), "1 "+string(c.want)) {
				t.Fatalf("the text does not show it:\n%s", report)
			}
		})
	}
}

func TestWhatThePromiseAllowsPasses(t *testing.T) {
	sent := plain(Confirmed)
	for name, c := range map[string]struct {
		duplicates int
		records    []Record
	}{
		"handled":                  {0, []Record{sent, plain(Handled)}},
		"handled three times":      {2, []Record{sent, plain(Handled), plain(Handled), plain(Handled)}},
		"dead-lettered":            {0, []Record{sent, plain(GivenUp), plain(DeadLetter)}},
		"over the delivery limit":  {0, []Record{sent, plain(OverLimit)}},
		"handled and over limit":   {1, []Record{sent, plain(Handled), plain(OverLimit)}},
		"not sent and absent":      {0, []Record{plain(NotSent)}},
		"unconfirmed and absent":   {0, []Record{plain(Unconfirmed)}},
		"unconfirmed and handled":  {0, []Record{plain(Unconfirmed), plain(Handled)}},
		"delay on time":            {0, []Record{at(0, Confirmed, 0, 100), at(100, Handled, 0, 0)}},
		"first of two retries due": {0, []Record{sent, at(0, Retried, 0, 100), at(90, Retried, 0, 100), at(100, Handled, 1, 0)}},
		"call within the slack":    {0, []Record{at(0, Call, 0, 100)}},
	} {
		t.Run(name, func(t *testing.T) {
			if report := check(t, c.records...); len(report.Violations) > 0 || report.Duplicates != c.duplicates {
				t.Fatalf("want no violation and %d duplicates:\n%s", c.duplicates, report)
			}
		})
	}
}

func TestOnlyALastLineMayBeTorn(t *testing.T) {
	read := func(text string) (records []Record, err error) {
		dir := t.TempDir()
		if err := os.WriteFile(filepath.Join(dir, "a"+suffix), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		err = Read(dir, func(r Record) { records = append(records, r) })
		return records, err
	}
	want := []Record{{Kind: Retried, ID: "m", At: time.Unix(0, 1), Wait: 2, Attempt: 3, Sum: 4}}
	if got, err := read("retried m 1 2 3 4\nhandled m 1 2 3 4"); err != nil || !reflect.DeepEqual(got, want) {
		t.Fatalf("got %v, %v; want %v", got, err, want)
	}
	if _, err := read("handled m 1\nretried m 1 2 3 4\n"); err == nil {
		t.Fatal("a broken line was passed over")
	}
}
