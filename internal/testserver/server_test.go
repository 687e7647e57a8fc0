package testserver

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/pubsub/pubsub/internal/proc"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func start[S interface{ Close() error }](t *testing.T, startIt func(context.Context) (S, error)) S {
	t.Helper()
	if testing.Short() {
		t.Skip("needs a server")
	}
	t.Parallel()
	s, err := startIt(t.Context())
	check(t, err)
	t.Cleanup(func() { check(t, s.Close()) })
	return s
}

// crashAndReturn kills and restarts s, and later checks that closing it leaves nothing.
func crashAndReturn(t *testing.T, s *Server) {
	t.Helper()
	check(t, s.Kill())
	if proc.Listening(t.Context(), s.Addr()) == nil {
		t.Fatal("a killed server still listens")
	}
	check(t, s.Start(t.Context()))
	t.Cleanup(func() {
		check(t, s.Close())
		if _, err := os.Stat(s.box.Dir); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("the folder is still there: %v", err)
		}
		if s.Start(context.Background()) == nil {
			t.Error("a closed server started")
		}
	})
}

// client runs the server's own command-line client, as the root module has no database driver.
func client(t *testing.T, s *Server, name string, args ...string) string {
	t.Helper()
	found, err := s.find([]string{"/usr/lib/postgresql/*", "/usr/pgsql-*", "/opt/homebrew/opt/postgresql*"}, name)
	check(t, err)
	cmd := exec.CommandContext(t.Context(), found[0], args...)
	cmd.Stderr = t.Output()
	out, err := cmd.Output()
	check(t, err)
	return strings.TrimSpace(string(out))
}

func TestRedisKeepsWritesAcrossAKill(t *testing.T) {
	s := start(t, StartRedis)
	check(t, s.redis(t.Context(), "SET k kept", "+OK"))
	crashAndReturn(t, s)
	check(t, s.redis(t.Context(), "GET k", "kept"))
}

func TestRedisClusterSpreadsKeysAndKeepsThemAcrossAKill(t *testing.T) {
	c := start(t, StartRedisCluster)
	keys := []string{"b", "c", "a"} // slots 3300, 7365 and 15495
	for i, key := range keys {
		check(t, c.Nodes[i].redis(t.Context(), "SET "+key+" kept", "+OK"))
	}
	check(t, c.Kill())
	check(t, c.Start(t.Context()))
	for i, key := range keys {
		check(t, c.Nodes[i].redis(t.Context(), "GET "+key, "kept"))
	}
	check(t, c.Nodes[0].redis(t.Context(), "GET a", "-MOVED 15495 "+c.Addrs()[2]))
}

func TestPostgresKeepsCommitsAcrossAKill(t *testing.T) {
	s := start(t, StartPostgres)
	sql := func(query string) string { return client(t, s, "psql", "-XAtc", query, s.DSN()) }
	sql("CREATE TABLE t (v text); INSERT INTO t VALUES ('kept')")
	crashAndReturn(t, s)
	if got := sql("SELECT v FROM t"); got != "kept" {
		t.Fatalf("got %q", got)
	}
}

func TestMariaDBKeepsCommitsAcrossAKill(t *testing.T) {
	s := start(t, StartMariaDB)
	dsn := regexp.MustCompile(`^(\w+):(\w+)@tcp\((.+):(\d+)\)/(\w+)$`).FindStringSubmatch(s.DSN())
	sql := func(query string) string {
		return client(t, s, "mariadb", "--no-defaults", "-u"+dsn[1], "-p"+dsn[2], "-h"+dsn[3], "-P"+dsn[4], "-Ne", query, dsn[5])
	}
	sql("CREATE TABLE t (v text); INSERT INTO t VALUES ('kept')")
	crashAndReturn(t, s)
	if got := sql("SELECT v FROM t"); got != "kept" {
		t.Fatalf("got %q", got)
	}
}

func TestMissingServerNamesTheSetting(t *testing.T) {
	t.Setenv("PUBSUB_REDIS_HOME", t.TempDir())
	if _, err := StartRedis(t.Context()); err == nil || !strings.Contains(err.Error(), "PUBSUB_REDIS_HOME") {
		t.Fatalf("got %v", err)
	}
}
