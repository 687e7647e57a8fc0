// Package socket keeps AMQP connections open, redialling whenever one is lost.
// Dependants wait on a socket's state, so none can miss a reconnect.
package socket

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/cenkalti/backoff/v4"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/errs"
	"github.com/pubsub/pubsub/internal/report"
	"github.com/pubsub/pubsub/internal/wait"
)

// quickestRestart is less than a host needs to start, and then a node.
const quickestRestart = 5 * time.Second

// Status is the state of a Socket.
type Status struct {
	Link    *Link  // nil while there is none
	Err     error  // why there is none; nil during the first dial
	Blocked bool   // the broker has stopped reading, for an alarm
	Reason  string // the alarm
	Closed  bool
}

// dialled reports whether the first dial has had its outcome.
func (s Status) dialled() bool { return s.Link != nil || s.Err != nil || s.Closed }

// Cause returns what keeps the socket from carrying messages, or nil.
func (s Status) Cause() error {
	if s.Blocked {
		return fmt.Errorf("the broker is blocking publishers: %s", s.Reason)
	}
	return s.Err
}

type config struct {
	name     string // shown in the broker's connection list
	dialer   *Dialer
	backOff  func() backoff.BackOff
	patience time.Duration // with a broker that does not answer; 0 is endless
	log      *slog.Logger
	failFast bool   // give up if the first dial fails
	changed  func() // called after each change of Status
}

// Socket owns one AMQP connection at a time.
type Socket struct {
	config config
	pause  backoff.BackOff
	status wait.Value[Status]
	health *report.Condition
	alarm  *report.Condition
	stop   context.CancelFunc
	done   chan struct{}
}

func newSocket(config config, stop context.CancelFunc) *Socket {
	return &Socket{
		config: config, stop: stop, done: make(chan struct{}),
		health: report.New(config.log, "pubsub: not connected, redialling", "pubsub: connected"),
		alarm:  report.New(config.log, "pubsub: publishing is blocked", "pubsub: publishing is unblocked"),
	}
}

// Status returns the socket's state, to read or to wait on.
func (s *Socket) Status() *wait.Value[Status] { return &s.status }

// Current returns the live link, or nil.
func (s *Socket) Current() *Link {
	if link := s.status.Load().Link; link != nil && link.Alive() {
		return link
	}
	return nil
}

// Link waits for a live link.
func (s *Socket) Link(ctx context.Context) (*Link, error) {
	status, err := s.status.Until(ctx, func(s Status) bool { return s.Closed || s.Link != nil && s.Link.Alive() })
	switch {
	case err != nil:
		return nil, errs.WithCause(err, status.Err)
	case status.Closed:
		return nil, errs.WithCause(errs.ErrClosed, status.Err)
	}
	return status.Link, nil
}

// Do runs fn on a live link, and again on the next if that one dies under it.
func (s *Socket) Do(ctx context.Context, fn func(*Link) error) error {
	for {
		link, err := s.Link(ctx)
		if err != nil {
			return err
		}
		err = wait.Call(ctx, func() error { return fn(link) })
		if err == nil || link.Alive() || errs.IsRefusal(err) {
			return err
		}
	}
}

// MerelyCut reports whether a link was reset or closed by the network while its node ran on. It
// dials that node, which after a crash cannot be back so soon, and runs check on the new link.
func (s *Socket) MerelyCut(ctx context.Context, link *Link, check func(*Link) error) bool {
	if err := link.wire.networkErr(); err == nil || os.IsTimeout(err) {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, quickestRestart)
	defer cancel()
	dialer := s.config.dialer
	again, err := dialer.dialNode(ctx, dialer.URIs[link.node], s.config.name)
	if err != nil {
		return false
	}
	defer again.close()
	return wait.Call(ctx, func() error { return check(again) }) == nil
}

// Close starts closing the socket. The channel is closed when that is done,
// which takes at most half a second.
func (s *Socket) Close() <-chan struct{} {
	s.stop()
	return s.done
}

func (s *Socket) set(status Status) {
	s.status.Update(func(s *Status) { *s = status })
	s.config.changed()
}

func (s *Socket) run(ctx context.Context) {
	defer close(s.done)
	s.set(Status{Closed: true, Err: s.redial(ctx)})
}

// redial keeps the socket connected until ctx ends, or returns why it gave up.
func (s *Socket) redial(ctx context.Context) error {
	s.pause = s.config.backOff()
	s.pause.Reset()
	patience := s.config.patience
	for first := true; ; first = false {
		link, err := s.config.dialer.dial(ctx, s.config.name)
		if err == nil {
			link.stall.patience = patience
			err = s.serve(ctx, link)
			patience = link.stall.next(s.config.patience, link.born)
		} else if first && s.config.failFast {
			return err
		}
		if ctx.Err() != nil {
			return nil //nolint:nilerr // being closed is not a failure
		}
		s.set(Status{Err: err})
		s.health.Set(err)
		pause := s.pause.NextBackOff()
		if pause == backoff.Stop {
			return fmt.Errorf("the Reconnect back-off gave up: %w", err)
		}
		if wait.Sleep(ctx, pause) != nil {
			return nil //nolint:nilerr // as above
		}
	}
}

// serve publishes a link's state until it dies or ctx ends.
func (s *Socket) serve(ctx context.Context, link *Link) error {
	defer link.kill()
	closed := link.driver.NotifyClose(make(chan *amqp.Error, 1))
	blocking := link.driver.NotifyBlocked(make(chan amqp.Blocking, 16))
	status := Status{Link: link}
	s.set(status)
	s.health.Set(nil)
	s.alarm.Set(nil)
	for {
		select {
		case b, ok := <-blocking:
			if !ok {
				blocking = nil
				continue
			}
			link.stall.setBlocked(b.Active)
			status.Blocked, status.Reason = b.Active, b.Reason
			s.set(status)
			s.alarm.Set(status.Cause())
		case reason := <-closed:
			unreadable, cause := link.explain(reason)
			if time.Since(link.born) >= wait.Stable || link.useful.Load() && !unreadable {
				s.pause.Reset()
			}
			s.config.dialer.avoid(link.node)
			return cause
		case <-ctx.Done():
			if !status.Blocked {
				link.close()
			}
			return nil
		}
	}
}
