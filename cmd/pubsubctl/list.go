package main

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strconv"
	"time"
	"unicode/utf8"

	"github.com/samber/lo"

	"github.com/pubsub/pubsub/deadletter"
)

const (
	// A terminal gets this much, unless more is asked for.
	briefRows, briefCauses = 20, 10
	briefKey, leastCause   = 30, 20
	defaultWidth           = 120
	// pageRows are lined up at a time, and maxCauses counted apart, to bound memory.
	pageRows, maxCauses = 1000, 10_000
)

func list(ctx context.Context, a *app, c *call) error {
	if err := a.connect(ctx); err != nil {
		return err
	}
	t := &table{screen: a.screen, out: bufio.NewWriter(a.out), causes: map[string]int{}}
	if a.outTerminal && !c.all {
		t.width, t.limit = cmp.Or(terminalWidth(), defaultWidth), cmp.Or(c.limit, briefRows)
	}
	result, err := deadletter.List(ctx, a.conn, c.argument, a.selection(c), t.add)
	if err = cmp.Or(err, t.flush()); err != nil {
		return err
	}
	if result.Selected == 0 {
		return a.nothing(c, result)
	}
	if t.rows < result.Selected {
		fmt.Fprintf(t.out, "… and %s more; --all shows them.\n", number(result.Selected-t.rows))
	}
	fmt.Fprintf(t.out, "\n%s, by cause:\n", share(result.Selected, result.Total))
	t.summarize()
	defer a.noteMissed(result)
	return t.out.Flush()
}

// row is an id, a time, attempts, a key and a cause.
type row [5]string

// table prints dead letters, and counts their causes.
type table struct {
	screen       *screen
	out          *bufio.Writer
	width, limit int // both 0 for all, in full

	page   []row
	rows   int
	widths [4]int // they only grow from page to page
	causes map[string]int
	others int // dead letters whose cause came after maxCauses others
}

func (t *table) add(l deadletter.Letter) error {
	if len(t.causes) < maxCauses || lo.HasKey(t.causes, l.Cause) {
		t.causes[l.Cause]++
	} else {
		t.others++
	}
	if t.limit > 0 && t.rows == t.limit {
		return nil
	}
	if t.rows++; t.rows == 1 {
		t.page = append(t.page, row{"ID", "DIED (UTC)", "ATTEMPTS", "KEY", "CAUSE"})
	}
	died, key := lo.Ternary(l.DiedAt.IsZero(), "", l.DiedAt.UTC().Format(time.DateTime)), cell(l.RoutingKey)
	if t.width > 0 {
		key = shorten(key, briefKey)
	}
	t.page = append(t.page, row{cell(l.MessageId), cell(died), strconv.Itoa(l.Attempts), key, cell(l.Cause)})
	if len(t.page) < pageRows {
		return nil
	}
	return t.flush()
}

func cell(text string) string { return cmp.Or(safe(text), "-") }

func (t *table) flush() error {
	for _, r := range t.page {
		for i := range t.widths {
			t.widths[i] = max(t.widths[i], utf8.RuneCountInString(r[i]))
		}
	}
	t.screen.clear()
	for _, r := range t.page {
		w := t.widths
		t.line(fmt.Sprintf("%-*s  %-*s  %*s  %-*s  ", w[0], r[0], w[1], r[1], w[2], r[2], w[3], r[3]), r[4])
	}
	t.page = t.page[:0]
	return t.out.Flush()
}

// line prints start, and as much of a cause as fits behind it.
func (t *table) line(start, cause string) {
	if t.width > 0 {
		cause = shorten(cause, max(t.width-utf8.RuneCountInString(start), leastCause))
	}
	_, _ = io.WriteString(t.out, start+cause+"\n") // Flush reports it
}

func (t *table) summarize() {
	causes := lo.Entries(t.causes)
	slices.SortFunc(causes, func(a, b lo.Entry[string, int]) int { return cmp.Or(b.Value-a.Value, cmp.Compare(a.Key, b.Key)) })
	others := t.others
	if t.width > 0 && len(causes) > briefCauses {
		others += lo.SumBy(causes[briefCauses:], func(e lo.Entry[string, int]) int { return e.Value })
		causes = causes[:briefCauses]
	}
	if others > 0 {
		causes = append(causes, lo.Entry[string, int]{Key: "(other causes)", Value: others})
	}
	digits := len(number(max(causes[0].Value, others)))
	for _, cause := range causes {
		t.line(fmt.Sprintf("  %*s  ", digits, number(cause.Value)), cmp.Or(safe(cause.Key), "(none recorded)"))
	}
}
