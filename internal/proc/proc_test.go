//go:build unix

package proc

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func shell(t *testing.T, script string) Command {
	dir := t.TempDir()
	return Command{Path: "/bin/sh", Args: []string{"-c", script}, Dir: dir, Log: filepath.Join(dir, "log")}
}

func TestKillEndsTheServersChildrenToo(t *testing.T) {
	c := shell(t, "sleep 600 >fifo & wait")
	check(t, syscall.Mkfifo(filepath.Join(c.Dir, "fifo"), 0o600))
	p, err := Start(c)
	check(t, err)
	fifo, err := os.Open(filepath.Join(c.Dir, "fifo"))
	check(t, err)
	defer fifo.Close()

	check(t, p.Kill())
	_, err = io.ReadAll(fifo) // ends when the child does
	check(t, err)
	if p.Running() {
		t.Error("it is still running")
	}
}

func TestStopKillsAServerThatOutstaysItsContext(t *testing.T) {
	p, err := Start(shell(t, "sleep 600"))
	check(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	if err := p.Stop(ctx, syscall.SIGCONT); !errors.Is(err, context.DeadlineExceeded) || p.Running() {
		t.Fatalf("got %v, running=%t", err, p.Running())
	}
}

func TestFailuresCarryTheLog(t *testing.T) {
	c := shell(t, "echo last words; exit 3")
	p, err := Start(c)
	check(t, err)
	for _, err := range []error{
		p.Await(t.Context(), func(context.Context) error { return errors.New("not yet") }),
		Run(t.Context(), c),
	} {
		if err == nil || !strings.Contains(err.Error(), "last words") || !strings.Contains(err.Error(), "status 3") {
			t.Errorf("got %v", err)
		}
	}
}

func TestSandboxesNeverShareAPort(t *testing.T) {
	// Among this many ports picked at random, some twenty would collide.
	taken := map[int]bool{}
	for range 7 {
		s, err := NewSandbox("test", 100)
		check(t, err)
		t.Cleanup(func() { check(t, s.Close()) })
		for _, port := range s.Ports {
			if taken[port] {
				t.Fatalf("port %d was given out twice", port)
			}
			taken[port] = true
		}
	}
}
