package pubsubtest_test

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/pubsub/pubsub/pubsubtest"
)

const victimEnv = "PUBSUBTEST_VICTIM"

// The test runs itself in a child process, which starts a node and is killed. To a node, Ctrl-C and a panic are no
// different: the program ends without cleaning up.
func TestNothingOutlivesAKilledProgram(t *testing.T) {
	if testing.Short() {
		t.Skip("needs RabbitMQ")
	}
	if os.Getenv(victimEnv) != "" {
		pubsubtest.NewBroker(t, pubsubtest.BrokerOptions{})
		fmt.Println("up")
		_, _ = io.Copy(io.Discard, os.Stdin)
		return
	}
	t.Parallel()

	tmp := t.TempDir()
	victim := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	victim.Env = append(os.Environ(), victimEnv+"=1", "TMPDIR="+tmp)
	victim.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	_, err := victim.StdinPipe()
	check(t, err)
	stdout, err := victim.StdoutPipe()
	check(t, err)
	check(t, victim.Start())
	if line, err := bufio.NewReader(stdout).ReadString('\n'); line != "up\n" {
		t.Fatalf("the child said %q, %v", line, err)
	}
	family := descendants(t, victim.Process.Pid)
	if len(family) < 2 {
		t.Fatalf("found only %v, not epmd and the node", family)
	}

	check(t, syscall.Kill(-victim.Process.Pid, syscall.SIGKILL))
	_ = victim.Wait()
	eventually(t, "every process has ended", func() bool {
		all := processes(t)
		return !slices.ContainsFunc(family, func(pid int) bool { return all[pid].state != "" && all[pid].state != "Z" })
	})
	if left, err := os.ReadDir(tmp); err != nil || len(left) > 0 {
		t.Fatalf("left behind: %v, %v", left, err)
	}
}

// descendants returns the ids of every process below pid.
func descendants(t *testing.T, pid int) []int {
	t.Helper()
	var found []int
	for child, stat := range processes(t) {
		if stat.parent == pid {
			found = append(append(found, child), descendants(t, child)...)
		}
	}
	return found
}

type processStat struct {
	state  string
	parent int
}

func processes(t *testing.T) map[int]processStat {
	t.Helper()
	files, err := filepath.Glob("/proc/[0-9]*/stat")
	check(t, err)
	all := map[int]processStat{}
	for _, file := range files {
		text, err := os.ReadFile(file)
		if err != nil || len(text) == 0 {
			continue // it has just ended
		}
		var pid int
		var stat processStat
		// The line is "pid (name) state parent ...", and a name can hold anything.
		fields := string(text[:bytes.IndexByte(text, '(')]) + string(text[bytes.LastIndexByte(text, ')')+1:])
		_, err = fmt.Sscan(fields, &pid, &stat.state, &stat.parent)
		check(t, err)
		all[pid] = stat
	}
	return all
}
