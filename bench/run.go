package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub"
)

// runLimit ends a run that hangs.
const runLimit = 2 * time.Minute

var (
	errOver     = errors.New("the run is over")
	errMiscount = errors.New("the work was not done")
)

// run is one contender doing one scenario once. Like a testing.T, it collects
// the first failure and what there is to clean up.
type run struct {
	load
	lab   *lab
	ctx   context.Context
	fail  context.CancelCauseFunc
	n     int // how many messages, or other operations
	queue string
	msg   amqp.Publishing // without id, time or delivery mode

	instrumentation pubsub.Instrumentation // for this library's connections

	ticks     atomic.Int64
	allTicked chan struct{}
	latencies []time.Duration // by message; nil if the work times none

	proofs   []func() // besides the job's
	cleanups []func()
	workers  sync.WaitGroup
}

// sample is what one run measured.
type sample struct {
	n int
	usage
	p50, p99 time.Duration
}

// measure does one run of n messages.
func (l *lab) measure(ctx context.Context, sc scenario, c contender, n int, profiles *profiler) (sample, error) {
	l.runs++
	r := &run{load: sc.load, lab: l, n: n, queue: fmt.Sprint("run", l.runs), msg: sc.load.message(), allTicked: make(chan struct{})}
	r.ctx, r.fail = context.WithCancelCause(ctx)
	defer time.AfterFunc(runLimit, func() { r.fail(fmt.Errorf("no end after %v", runLimit)) }).Stop()

	var s sample
	measured := make(chan struct{})
	go func() {
		defer close(measured)
		s = r.perform(sc.job, c, profiles)
		r.fail(errOver)
	}()
	<-measured
	for _, cleanup := range slices.Backward(r.cleanups) {
		cleanup()
	}
	r.workers.Wait()

	deleted := l.deleteQueues(ctx)
	if err := context.Cause(r.ctx); !errors.Is(err, errOver) {
		return sample{}, err
	}
	return s, deleted
}

func (r *run) perform(j job, c contender, profiles *profiler) sample {
	r.declareQueue()
	work := c.setUp(r)
	if j.backlog {
		r.fill()
	}
	spent := r.timed(profiles, func() {
		work()
		if j.drained {
			r.awaitEmpty(r.queue)
		}
	})
	if j.proof != nil {
		j.proof(r)
	}
	for _, proof := range r.proofs {
		proof()
	}
	return sample{n: r.n, usage: spent, p50: quantile(r.latencies, 0.5), p99: quantile(r.latencies, 0.99)}
}

func (r *run) timed(profiles *profiler, work func()) usage {
	runtime.GC()
	r.check(profiles.start())
	defer func() { r.note(profiles.stop()) }()
	return usageOf(r.lab.broker.PID(), work)
}

// note fails the run if there is an error.
func (r *run) note(err error) {
	if err != nil {
		r.fail(err)
	}
}

// check also ends the calling goroutine, which must not be a library's.
func (r *run) check(err error) {
	if err != nil {
		r.fail(err)
		runtime.Goexit()
	}
}

func (r *run) cleanup(f func()) { r.cleanups = append(r.cleanups, f) }

func (r *run) closeLater(c io.Closer) { r.cleanup(func() { c.Close() }) }

// spawn starts goroutines that end with the run's context or its clean-up.
func (r *run) spawn(count int, f func()) {
	for range count {
		r.workers.Go(f)
	}
}

// tick counts one message as handled.
func (r *run) tick() { r.tickBy(1) }

func (r *run) tickBy(count int) {
	if total := int(r.ticks.Add(int64(count))); total == r.n {
		close(r.allTicked)
	} else if total > r.n {
		r.fail(fmt.Errorf("more than %d messages were handled", r.n))
	}
}

// wait returns once every message has been handled.
func (r *run) wait() { receive(r, r.allTicked) }

func receive[T any](r *run, c <-chan T) (value T) {
	select {
	case value = <-c:
	case <-r.ctx.Done():
		runtime.Goexit()
	}
	return value
}

// calls returns work that shares the run's n calls among goroutines, and times each.
func (r *run) calls(goroutines int, call func(goroutine, i int) error) func() {
	r.latencies = make([]time.Duration, r.n)
	return func() {
		var next atomic.Int64
		for g := range goroutines {
			r.spawn(1, func() {
				for i := int(next.Add(1)) - 1; i < r.n; i = int(next.Add(1)) - 1 {
					start := time.Now()
					r.check(call(g, i))
					r.latencies[i] = time.Since(start)
					r.tick()
				}
			})
		}
		r.wait()
	}
}
