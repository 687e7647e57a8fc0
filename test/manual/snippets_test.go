// Package manual_test checks the README and the pages in doc/.
package manual_test

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/samber/lo"

	_ "github.com/pubsub/pubsub/dedupe/redisstore" // keeps what the snippets need in go.mod
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/pubsubtest"
)

func TestMain(m *testing.M) { pubsubtest.Main(m) }

const (
	root   = "../.."
	module = "github.com/pubsub/pubsub"
)

var (
	goBlock = regexp.MustCompile("(?ms)^ *```go\n(.*?)^ *```")
	link    = regexp.MustCompile(`\]\(([^):#]+)(#[^)]*)?\)`)
)

// imports are the packages that a snippet may use without importing them.
var imports = lo.Assign(
	lo.KeyBy([]string{
		"context", "crypto/tls", "crypto/x509", "database/sql", "encoding/json", "errors", "fmt", "io", "log", "log/slog", "net/http",
		"os", "os/signal", "slices", "strings", "syscall", "testing", "time", "github.com/samber/mo",
		"go.opentelemetry.io/otel", "go.opentelemetry.io/otel/metric", "go.opentelemetry.io/otel/propagation", "go.opentelemetry.io/otel/trace",
		module, module + "/deadletter", module + "/dedupe", module + "/dedupe/dedupetest", module + "/dedupe/redisstore",
		module + "/otelpubsub", module + "/outbox", module + "/pubsubtest",
	}, filepath.Base),
	map[string]string{
		"amqp": "github.com/rabbitmq/amqp091-go", "backoff": "github.com/cenkalti/backoff/v4", "redis": "github.com/redis/go-redis/v9",
		"sdkmetric": "go.opentelemetry.io/otel/sdk/metric", "sdktrace": "go.opentelemetry.io/otel/sdk/trace",
	},
)

func pages() []string {
	return append(lo.Must(filepath.Glob(root+"/*.md")), lo.Must(filepath.Glob(root+"/doc/*.md"))...)
}

func snippets(page string) []string {
	return lo.Map(goBlock.FindAllStringSubmatch(string(lo.Must(os.ReadFile(page))), -1), func(match []string, _ int) string { return match[1] })
}

// complete makes a file of top-level declarations.
func complete(t *testing.T, snippet string) string {
	file, err := parser.ParseFile(token.NewFileSet(), "", "package snippet\n"+snippet, 0)
	if err != nil {
		t.Fatalf("%v in:\n%s", err, snippet)
	}
	header := "package snippet\n"
	for _, name := range lo.Uniq(lo.Map(file.Unresolved, func(id *ast.Ident, _ int) string { return id.Name })) {
		if path, known := imports[name]; known {
			header += fmt.Sprintf("import %s %q\n", name, path)
		}
	}
	return header + snippet
}

// scratch returns a folder inside this module, so that it has the module's dependencies.
func scratch(t *testing.T) string {
	dir := lo.Must(os.MkdirTemp(".", "_snippets"))
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// write makes a package of the sources, a file for each.
func write(dir, name string, sources ...string) string {
	dir = filepath.Join(dir, name)
	lo.Must0(os.Mkdir(dir, 0o700))
	for i, source := range sources {
		lo.Must0(os.WriteFile(filepath.Join(dir, fmt.Sprintf("snippet%d.go", i+1)), []byte(source), 0o600))
	}
	return "./" + dir
}

// A page's snippets are one package, unless they are whole programs.
func TestEveryGoSnippetCompiles(t *testing.T) {
	dir, args := scratch(t), []string{"build"}
	for _, page := range pages() {
		programs, parts := lo.FilterReject(snippets(page), func(s string, _ int) bool { return strings.HasPrefix(s, "package ") })
		for i, program := range programs {
			args = append(args, write(dir, fmt.Sprintf("%s-%d", filepath.Base(page), i+1), program))
		}
		if len(parts) > 0 {
			args = append(args, write(dir, filepath.Base(page), lo.Map(parts, func(s string, _ int) string { return complete(t, s) })...))
		}
	}
	if out, err := exec.CommandContext(t.Context(), "go", args...).CombinedOutput(); err != nil || len(args) < 10 {
		t.Fatalf("%d packages: %v\n%s", len(args)-1, err, out)
	}
}

func TestTheReadmesProgramRuns(t *testing.T) {
	r := testkit.Shared(t)
	source := strings.Replace(snippets(root + "/README.md")[0], "amqp://guest:guest@localhost:5672/", r.URI, 1)
	if !strings.Contains(source, r.URI) {
		t.Fatal("the program's URI was not found")
	}
	program := filepath.Join(t.TempDir(), "program")
	if out, err := exec.CommandContext(t.Context(), "go", "build", "-o", program, write(scratch(t), "readme", source)).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	cmd := exec.CommandContext(r.Ctx(), program)
	cmd.Stderr = r.Logs
	r.Must(cmd.Start())
	testkit.Eventually(t, "the program's output", func() bool { return strings.Contains(r.Logs.String(), "indexed lamp") })
	r.Must(cmd.Process.Signal(os.Interrupt))
	r.Must(cmd.Wait())
	r.AwaitCounts("product.onEdit", 0, 0)
}

func TestEveryLinkLeadsToAFile(t *testing.T) {
	for _, page := range pages() {
		prose := goBlock.ReplaceAllString(string(lo.Must(os.ReadFile(page))), "")
		for _, match := range link.FindAllStringSubmatch(prose, -1) {
			if _, err := os.Stat(filepath.Join(filepath.Dir(page), match[1])); err != nil {
				t.Errorf("%s: %v", page, err)
			}
		}
	}
}
