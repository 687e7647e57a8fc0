// Package examples_test builds each example and runs it against a real broker.
package examples_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/samber/lo"

	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/internal/testserver"
	"github.com/pubsub/pubsub/pubsubtest"
)

func TestMain(m *testing.M) { pubsubtest.Main(m) }

const givenUp = `.* WARN pubsub: a message was given up .*\n`

// outputs has a pattern for all that each example prints. The telemetry example
// is a server, and has a test of its own.
var outputs = map[string]string{
	"batch":               givenUp + `acked: 2 dead letters: 1\n`,
	"bindings":            `watching tea got price.tea\nwatching coffee got price.coffee\n`,
	"consumer":            `got hello\ngot world\ngot bye\n`,
	"dedupe":              `sending mail-1\nsending mail-2\n`,
	"defer":               `(welcome after (0\.[3-9]|[1-9].*) s\n|reminder after [1-9].* s\n){2}`,
	"demo":                `(?s).*attempt 3: done.*no such customer.*demo.surveys got.*event: connected.*sent 5005, handled 5004, dead-lettered 1, duplicated \d+, lost 0\n.*`,
	"outbox":              `booking 19.99\nbooking 5.00\n`,
	"pool":                `(.*b books 70\n)?.*a books 500\n(.*b books 70\n)?.*a books -200\n(.*b books 70\n)?`,
	"producer":            `one: <nil>\nasync: <nil>\nbatch: <nil> and unroutable: true\n`,
	"retry-custom":        `newsletter attempt 0\n` + givenUp + `payment attempt 0\npayment attempt 1\npayment attempt 2\n`,
	"retry-exponential":   `attempt 0\nattempt 1\nattempt 2\nattempt 3\n` + givenUp + `dead letters: 1\n`,
	"retry-lazy":          `rate limited for 300ms\nrate limited for 150ms\ndone\n`,
	"retry-transactional": `transfer attempt 0\ntransfer attempt 1\n`,
	"shutdown":            `finished one video\nshut down; the other is back in the queue\n`,
}

func TestEveryExamplePrintsWhatItShould(t *testing.T) {
	r := testkit.Shared(t)
	postgres, err := testserver.StartPostgres(r.Ctx())
	r.Must(err)
	t.Cleanup(func() { _ = postgres.Close() })
	names := lo.Without(lo.Map(lo.Must(filepath.Glob("*/main.go")), func(path string, _ int) string { return filepath.Dir(path) }), "telemetry")
	testkit.Equal(t, "every example has its output", lo.ElementsMatch(names, lo.Keys(outputs)), true)

	bin := t.TempDir()
	packages := lo.Map(names, func(name string, _ int) string { return "./" + name })
	if out, err := exec.CommandContext(t.Context(), "go", append([]string{"build", "-ldflags=-s -w", "-o", bin}, packages...)...).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cmd := exec.CommandContext(testkit.Shared(t).Ctx(), filepath.Join(bin, name))
			cmd.Env = append(os.Environ(), "PUBSUB_URI="+r.URI, "PUBSUB_TEST_URI="+r.URI, "DATABASE_URL="+postgres.DSN())
			if out, err := cmd.CombinedOutput(); err != nil || !regexp.MustCompile(`^(?:`+outputs[name]+`)$`).Match(out) {
				t.Fatalf("%v\n%s", err, out)
			}
		})
	}
}
