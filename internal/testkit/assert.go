package testkit

import (
	"context"
	"errors"
	"reflect"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/samber/lo"

	"github.com/pubsub/pubsub"
)

// Patience bounds every wait. It is generous, since tests share a small machine.
const Patience = 60 * time.Second

// Within returns a context that ends after d, or with the test.
func (r *Rig) Within(d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(r.T.Context(), d)
	r.T.Cleanup(cancel)
	return ctx
}

func poll(ok func() bool) bool {
	deadline := time.Now().Add(Patience)
	for pause := time.Millisecond; !ok(); pause = min(2*pause, 100*time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
		time.Sleep(pause)
	}
	return true
}

// Eventually waits for a condition.
func Eventually(tb testing.TB, what string, ok func() bool) {
	tb.Helper()
	if !poll(ok) {
		tb.Fatalf("gave up waiting for %s", what)
	}
}

// Receive returns the next value of an open channel.
func Receive[T any](tb testing.TB, ch <-chan T) T {
	tb.Helper()
	value, open := receive(tb, ch)
	if !open {
		tb.Fatal("the channel was closed")
	}
	return value
}

// AwaitClosed waits for a channel to be closed, with no value before that.
func AwaitClosed[T any](tb testing.TB, ch <-chan T) {
	tb.Helper()
	if value, open := receive(tb, ch); open {
		tb.Fatalf("got %+v from a channel that should be closed", value)
	}
}

func receive[T any](tb testing.TB, ch <-chan T) (value T, open bool) {
	tb.Helper()
	select {
	case value, open = <-ch:
	case <-time.After(Patience):
		tb.Fatal("gave up waiting on a channel")
	}
	return value, open
}

// Go runs fn in the background, and returns a channel for its result.
func Go(fn func() error) <-chan error { return lo.Async(fn) }

// Equal fails the test unless got and want are deeply equal.
func Equal[T any](tb testing.TB, what string, got, want T) {
	tb.Helper()
	if !reflect.DeepEqual(got, want) {
		tb.Fatalf("%s:\n got %v\nwant %v", what, got, want)
	}
}

// ErrorIs fails the test unless err matches every target.
func ErrorIs(tb testing.TB, err error, targets ...error) {
	tb.Helper()
	for _, target := range targets {
		if !errors.Is(err, target) {
			tb.Fatalf("error %v does not match %q", err, target)
		}
	}
}

// ErrorSays fails the test unless err's text holds every phrase.
func ErrorSays(tb testing.TB, err error, phrases ...string) {
	tb.Helper()
	for _, phrase := range phrases {
		if err == nil || !strings.Contains(err.Error(), phrase) {
			tb.Fatalf("error %v does not say %q", err, phrase)
		}
	}
}

// Numbers returns "0", "1" and so on, as bodies.
func Numbers(n int) []string { return lo.Times(n, strconv.Itoa) }

// Logs collects log output. It is safe for concurrent use.
type Logs struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *Logs) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *Logs) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

// Lines returns how many lines were logged.
func (l *Logs) Lines() int { return strings.Count(l.String(), "\n") }

// EachQueueType runs a test in parallel on a quorum and on a classic queue.
func EachQueueType(t *testing.T, test func(*testing.T, pubsub.QueueType)) {
	t.Parallel()
	for _, queueType := range []pubsub.QueueType{pubsub.QueueTypeQuorum, pubsub.QueueTypeClassic} {
		t.Run(string(queueType), func(t *testing.T) {
			t.Parallel()
			test(t, queueType)
		})
	}
}

// EachMode runs a test in parallel for both queue types in both retry modes. It
// gets the options that select them.
func EachMode(t *testing.T, test func(*testing.T, pubsub.ConsumerOptions)) {
	EachQueueType(t, func(t *testing.T, queueType pubsub.QueueType) {
		for name, consistency := range map[string]pubsub.RetryConsistency{
			"confirmed": pubsub.EventuallyConsistentRetry, "transactional": pubsub.ConsistentRetry,
		} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				test(t, pubsub.ConsumerOptions{Queue: pubsub.Queue{Type: queueType}, RetryConsistency: consistency})
			})
		}
	})
}
