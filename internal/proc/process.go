// Package proc runs throwaway servers for tests: it finds their programs, reserves their ports, and sees to it that
// neither their processes nor their folders outlive the program that started them, however that program ends.
package proc

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"
)

const (
	pollInterval = 20 * time.Millisecond
	logTailBytes = 4 << 10
)

// Command says how to run a server.
type Command struct {
	Path string
	Args []string
	Env  []string // default: this program's
	Dir  string   // the working directory
	Log  string   // the file that output is appended to
	User *User    // default: this program's

	// QuitFirst gives an orphaned server SIGQUIT and a second before SIGKILL, for one that holds resources which the
	// kernel does not free. Default false.
	QuitFirst bool
}

// User is an account to run a server under.
type User struct{ UID, GID uint32 }

// Process is a started server.
type Process struct {
	cmd  *exec.Cmd
	log  string
	done chan struct{}
	err  error // how it ended; set before done closes
}

// Start runs c in a process group of its own, which is killed when the server or this program ends.
func Start(c Command) (*Process, error) {
	log, err := os.OpenFile(c.Log, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()

	script := `kill -s KILL 0`
	if c.QuitFirst {
		script = `[ "$released" ] || { kill -s QUIT 0; sleep 1; }; ` + script
	}
	// The watchdog comes first and leads the group, so that the server is never unwatched.
	dog, err := startWatchdog(script)
	if err != nil {
		return nil, err
	}

	cmd := exec.Command(c.Path, c.Args...)
	cmd.Env, cmd.Dir, cmd.Stdout, cmd.Stderr = c.Env, c.Dir, log, log
	cmd.SysProcAttr = groupAttr(dog.cmd.Process.Pid, c.User)
	if err := cmd.Start(); err != nil {
		dog.release()
		return nil, err
	}

	p := &Process{cmd: cmd, log: c.Log, done: make(chan struct{})}
	go func() {
		p.err = cmd.Wait()
		dog.release()
		close(p.done)
	}()
	return p, nil
}

// Run runs c to its end. A failure carries the end of the log.
func Run(ctx context.Context, c Command) error {
	p, err := Start(c)
	if err != nil {
		return err
	}
	if err := p.wait(ctx); err != nil {
		return p.explain(err)
	}
	if p.err != nil {
		return p.explain(p.err)
	}
	return nil
}

// PID returns the server's process id.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Running reports whether the server is alive. A nil Process is not.
func (p *Process) Running() bool {
	if p == nil {
		return false
	}
	select {
	case <-p.done:
		return false
	default:
		return true
	}
}

// Stop sends sig and waits for the server to end. If ctx ends first, it kills the server and returns ctx's error.
// It does nothing to a server that is not running.
func (p *Process) Stop(ctx context.Context, sig os.Signal) error {
	if p == nil {
		return nil
	}
	if err := p.cmd.Process.Signal(sig); err != nil && !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	return p.wait(ctx)
}

// Kill ends the server with SIGKILL and waits until it has gone.
func (p *Process) Kill() error { return p.Stop(context.Background(), syscall.SIGKILL) }

// Await polls ready until it returns nil. If the server or ctx ends first, the server is killed and the error carries
// the end of its log.
func (p *Process) Await(ctx context.Context, ready func(context.Context) error) error {
	for {
		err := ready(ctx)
		if err == nil {
			return nil
		}
		select {
		case <-p.done:
			return p.explain(fmt.Errorf("ended while starting (%s)", p.cmd.ProcessState))
		case <-ctx.Done():
			return p.explain(errors.Join(ctx.Err(), err, p.Kill()))
		case <-time.After(pollInterval):
		}
	}
}

func (p *Process) wait(ctx context.Context) error {
	select {
	case <-p.done:
		return nil
	case <-ctx.Done():
		return errors.Join(ctx.Err(), p.Kill())
	}
}

func (p *Process) explain(err error) error {
	log, _ := os.ReadFile(p.log) // the error stands without it
	return fmt.Errorf("%s: %w; its log ends:\n%s", filepath.Base(p.cmd.Path), err, log[max(0, len(log)-logTailBytes):])
}

// watchdog is a shell that waits on a pipe from this program and then runs a script. The kernel closes the pipe
// however this program ends, and the shell's own process group keeps Ctrl-C from it.
type watchdog struct {
	cmd  *exec.Cmd
	pipe io.WriteCloser
}

// startWatchdog arms script. In it, $released is empty if this program has died.
func startWatchdog(script string, args ...string) (*watchdog, error) {
	if errUnsupported != nil {
		return nil, errUnsupported
	}
	script = `trap '' HUP INT QUIT TERM; read -r released; ` + script
	cmd := exec.Command("/bin/sh", append([]string{"-c", script, "pubsub-watchdog"}, args...)...)
	cmd.SysProcAttr = groupAttr(0, nil)
	pipe, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	return &watchdog{cmd: cmd, pipe: pipe}, nil
}

// release runs the script now and waits for it. Errors mean only that the shell has gone, often by its own script.
func (w *watchdog) release() {
	_, _ = io.WriteString(w.pipe, "yes\n")
	_ = w.cmd.Wait()
}
