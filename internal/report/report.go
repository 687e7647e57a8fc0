// Package report logs a condition that keeps failing without flooding the log.
package report

import (
	"log/slog"
	"sync"
	"time"
)

// quiet is the least time between two warnings about one condition.
const quiet = 10 * time.Second

// Condition is something that fails and recovers, such as a connection.
type Condition struct {
	log               *slog.Logger
	failed, recovered string

	mu       sync.Mutex // guards the rest
	err      error
	warnedAt time.Time
	skipped  int
	warned   bool // the log's last word on this condition is a warning
}

// New returns a Condition that logs the two given messages.
func New(log *slog.Logger, failed, recovered string) *Condition {
	return &Condition{log: log, failed: failed, recovered: recovered}
}

// Set records the latest outcome: a failure, or nil for success.
func (c *Condition) Set(err error) {
	c.mu.Lock()
	c.err = err
	warn := err != nil && (c.warnedAt.IsZero() || time.Since(c.warnedAt) >= quiet)
	recovered := err == nil && c.warned
	skipped := c.skipped
	switch {
	case warn:
		c.warnedAt, c.skipped, c.warned = time.Now(), 0, true
	case err != nil:
		c.skipped++
	default:
		c.warned = false
	}
	c.mu.Unlock()

	switch {
	case warn && skipped > 0:
		c.log.Warn(c.failed, "error", err, "unlogged_failures", skipped)
	case warn:
		c.log.Warn(c.failed, "error", err)
	case recovered:
		c.log.Info(c.recovered)
	}
}

// Err returns the latest outcome.
func (c *Condition) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.err
}
