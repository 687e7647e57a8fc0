package main

import (
	"errors"
	"flag"
	"strings"
	"testing"
	"time"

	"github.com/pubsub/pubsub/deadletter"
	"github.com/pubsub/pubsub/internal/testkit"
)

func TestFlagsGoAnywhere(t *testing.T) {
	for _, line := range []string{
		"dead replay q --older-than 1.5d --id a --dry-run --id=b",
		"--id a dead --dry-run replay -id b --older-than=36h -- -q-",
	} {
		c, err := parse(strings.Fields(line))
		testkit.Equal(t, line, []any{err, c.command.name, strings.Trim(c.argument, "-"), c.dryRun, c.filter},
			[]any{nil, "dead replay", "q", true, deadletter.Filter{IDs: []string{"a", "b"}, OlderThan: 36 * time.Hour}})
	}
}

func TestMistakesNeverWidenASelection(t *testing.T) {
	for line, phrase := range map[string]string{
		"dead purge q --id=":                   "empty",
		"dead purge q --cause=":                "empty",
		"dead purge q --key a --key b":         "only once",
		"dead purge q --limit 0":               "from 1",
		"dead purge q --older-than 0s":         "such as",
		"dead purge q --older-than 30":         "such as",
		"dead purge q --older-than 1h2d":       "such as",
		"dead purge q --older-than 999999d":    "such as",
		"dead purge q --cause --dry-run":       "needs a value",
		"dead purge q --cause two words --yes": "takes one QUEUE",
		"dead purge q --rate 1":                "has no --rate",
		"dead replay q --rate NaN":             "above 0",
		"dead replay q --limit":                "missing",
		"dead replay":                          "name of a queue",
		"replay q":                             "not a command",
	} {
		_, err := parse(strings.Fields(line))
		testkit.ErrorSays(t, err, phrase)
	}
}

func TestHelpFitsATerminalAndItsExamplesParse(t *testing.T) {
	for _, c := range append([]command{{}}, commands...) {
		asked, err := parse(strings.Fields(c.name + " --help"))
		testkit.ErrorIs(t, err, flag.ErrHelp)
		text := help(asked.command)
		testkit.ErrorSays(t, errors.New(text), "Examples:", c.about)
		for line := range strings.Lines(text) {
			if len(line) > 81 {
				t.Errorf("too wide: %q", line)
			}
			if example, ok := strings.CutPrefix(line, "  pubsubctl "); ok {
				example = strings.FieldsFunc(example, func(r rune) bool { return r == '|' || r == '>' })[0]
				if _, err := parse(strings.Fields(strings.ReplaceAll(example, "connection refused", "x"))); err != nil && !errors.Is(err, flag.ErrHelp) {
					t.Errorf("%q: %v", line, err)
				}
			}
		}
	}
}
