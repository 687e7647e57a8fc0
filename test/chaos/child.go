package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"time"

	"github.com/pubsub/pubsub/test/chaos/load"
)

const (
	childEnv = "PUBSUB_CHAOS_CHILD"
	children = 2
)

// orders are what a child is told, in its environment.
type orders struct {
	Config load.Config
	Set    int
}

// serveIfChild turns this process into a consumer if it was started as one. That lasts until its input closes, so it
// cannot outlive its parent.
func serveIfChild() {
	text := os.Getenv(childEnv)
	if text == "" {
		return
	}
	if err := serve(text); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

func serve(text string) error {
	var o orders
	if err := json.Unmarshal([]byte(text), &o); err != nil {
		return err
	}
	consumers, err := load.Consume(o.Config, o.Set, children, slog.New(slog.NewTextHandler(os.Stderr, nil)))
	if err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, os.Stdin)
	return errors.Join(err, consumers.Stop())
}

// child is a consumer process: this program, started again.
type child struct {
	cmd   *exec.Cmd
	input io.Closer
	done  chan struct{}
	err   error // how it ended; set before done closes
}

func startChild(o orders, log *os.File) (*child, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	text, err := json.Marshal(o)
	if err != nil {
		return nil, err
	}
	c := &child{cmd: exec.Command(self), done: make(chan struct{})}
	// A killed process cannot report a race by its exit status, so it has to stop at the first.
	c.cmd.Env = append(os.Environ(), childEnv+"="+string(text), "GORACE=halt_on_error=1 atexit_sleep_ms=0")
	c.cmd.Stderr = log
	if c.input, err = c.cmd.StdinPipe(); err != nil {
		return nil, err
	}
	if err := c.cmd.Start(); err != nil {
		return nil, err
	}
	go func() {
		c.err = c.cmd.Wait()
		close(c.done)
	}()
	return c, nil
}

// kill is kill -9. It fails if the process had ended by itself.
func (c *child) kill() error {
	_ = c.cmd.Process.Kill()
	if <-c.done; c.cmd.ProcessState.Exited() {
		return fmt.Errorf("a consumer process ended by itself: %s", c.cmd.ProcessState)
	}
	return nil
}

// stop has the process shut down.
func (c *child) stop() error {
	c.input.Close()
	select {
	case <-c.done:
		if c.err != nil {
			return fmt.Errorf("a consumer process failed: %w", c.err)
		}
		return nil
	case <-time.After(time.Minute):
		return errors.Join(errors.New("a consumer process did not shut down"), c.kill())
	}
}
