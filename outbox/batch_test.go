package outbox

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/samber/lo"

	"github.com/pubsub/pubsub"
)

var (
	errNotSent     = fmt.Errorf("%w: %w", pubsub.ErrNotSent, context.DeadlineExceeded)
	errUnconfirmed = fmt.Errorf("%w: %w", pubsub.ErrUnconfirmed, context.DeadlineExceeded)
	errStopped     = fmt.Errorf("%w: %w", pubsub.ErrUnconfirmed, context.Canceled)
	errClosed      = fmt.Errorf("%w: %w", pubsub.ErrNotSent, pubsub.ErrClosed)

	defaults = lo.Must(RelayOptions{}.withDefaults())
)

func TestOnlyAMessagesOwnFailureCostsItsPlace(t *testing.T) {
	for _, c := range []struct {
		err, neighbour error
		attempts       int
		moved          bool
	}{
		{pubsub.ErrUnroutable, errNotSent, 0, true},
		{pubsub.ErrRefused, nil, 0, true},
		{errors.New("a middleware said no"), nil, 0, true},
		{errNotSent, nil, 9, false},
		{errStopped, nil, 9, false},
		{errClosed, nil, 9, false},
		{errUnconfirmed, nil, 0, false},
		{errUnconfirmed, nil, 1, true},
		{errUnconfirmed, errNotSent, 2, false},
		{errUnconfirmed, errNotSent, 3, true},
	} {
		result := defaults.judge([]row{{id: 1, attempts: c.attempts}, {id: 2}}, []error{c.err, c.neighbour})
		s, found := lo.FindKeyBy(result.kept, func(_ setback, ids []int64) bool { return ids[0] == 1 })
		if !found || (s.backoff > 0) != c.moved || errors.Is(result.failure, c.err) != c.moved || !c.moved && result.outage == nil {
			t.Errorf("%+v: %+v", c, result)
		}
	}
}

func TestEveryRowIsDeletedIfConfirmedAndOtherwiseKept(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	results := []error{nil, nil, errNotSent, errUnconfirmed, errStopped, errClosed, pubsub.ErrUnroutable}
	for range 1000 {
		var rows []row
		var errs []error
		ids := map[bool][]int64{}
		for id := range r.Int64N(10) {
			err := results[r.IntN(len(results))]
			rows, errs = append(rows, row{id: id, attempts: r.IntN(5)}), append(errs, err)
			ids[err == nil] = append(ids[err == nil], id)
		}
		result := defaults.judge(rows, errs)
		if !slices.Equal(result.confirmed, ids[true]) || !lo.ElementsMatch(lo.Flatten(lo.Values(result.kept)), ids[false]) ||
			errors.Is(result.outage, pubsub.ErrClosed) != slices.Contains(errs, errClosed) {
			t.Fatalf("%v: %+v", errs, result)
		}
	}
}

func TestBackoffDoublesUpToItsLimit(t *testing.T) {
	for attempts, want := range map[int]time.Duration{
		-1: time.Second, 0: time.Second, 1: 2 * time.Second, 8: 256 * time.Second, 9: 5 * time.Minute, 63: 5 * time.Minute, math.MaxInt32: 5 * time.Minute,
	} {
		if got := defaults.backoff(attempts); got != want {
			t.Errorf("after %d: %v, want %v", attempts, got, want)
		}
	}
}

func TestStoredFormatIsStable(t *testing.T) {
	const stored = `{"exchange":"shop","routing_key":"order.paid","message_id":"7","timestamp":"2026-01-02T03:04:05Z",` +
		`"delivery_mode":2,"headers":{"version":{"$int32":2}},"delay_ns":1000000000}`
	msg, err := row{format: 1, envelope: []byte(stored)}.decode()
	if err != nil || msg.Exchange.OrEmpty() != "shop" || msg.Headers["version"] != int32(2) || msg.Delay != time.Second {
		t.Fatalf("read %+v, %v", msg, err)
	}
	if r, err := encode(msg); string(r.envelope) != stored || r.format != 1 {
		t.Errorf("wrote %s, %v", r.envelope, err)
	}
}

func TestBadOptionsAreNamed(t *testing.T) {
	box, err := New(new(sql.DB), Options{Dialect: Postgres})
	if err != nil {
		t.Fatal(err)
	}
	for name, opts := range map[string]RelayOptions{
		"BatchSize":    {BatchSize: 10_001},
		"BatchBytes":   {BatchBytes: -1},
		"PollInterval": {PollInterval: 200},
		"Timeout":      {Timeout: math.MaxInt64},
		"MinBackOff":   {MinBackOff: -time.Second},
		"MaxBackOff":   {MaxBackOff: time.Millisecond},
		"publisher":    {},
	} {
		if _, err := box.NewRelay(nil, opts); err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("%s: got %v", name, err)
		}
	}
	if _, err := box.NewRelay(new(pubsub.Producer), RelayOptions{}); err == nil || !strings.Contains(err.Error(), "Confirm") {
		t.Errorf("a producer without confirms: got %v", err)
	}
	if err := box.Add(t.Context(), nil, pubsub.Message{}); err == nil {
		t.Error("a nil transaction was accepted")
	}
}
