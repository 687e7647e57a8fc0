package deadletter

import (
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"
)

func TestFilterNeedsAllItsFields(t *testing.T) {
	now := time.Now()
	letter := Letter{RoutingKey: "order.paid", Publishing: amqp.Publishing{MessageId: "7"}, Cause: "DB Timeout", DiedAt: now.Add(-time.Hour)}
	for _, c := range []struct {
		filter Filter
		want   bool
	}{
		{Filter{}, true},
		{Filter{IDs: []string{"1", "7"}, Cause: "timeOUT", Key: "order.*", OlderThan: time.Minute, NewerThan: 2 * time.Hour}, true},
		{Filter{IDs: []string{"77"}, Cause: "timeout"}, false},
		{Filter{Cause: "time.ut"}, false},
		{Filter{Key: "order"}, false},
		{Filter{OlderThan: 2 * time.Hour}, false},
		{Filter{NewerThan: time.Minute}, false},
	} {
		if got := c.filter.matcher(now)(&letter); got != c.want {
			t.Errorf("%+v: got %t", c.filter, got)
		}
	}
	if (Filter{OlderThan: time.Hour}).matcher(now)(&Letter{}) {
		t.Error("a dead letter with no time counts as old")
	}
}

func TestKeyPatternsAgreeWithTheirDefinition(t *testing.T) {
	var matches func(pattern, words []string) bool
	matches = func(pattern, words []string) bool {
		switch {
		case len(pattern) == 0:
			return len(words) == 0
		case pattern[0] == "#":
			return matches(pattern[1:], words) || len(words) > 0 && matches(pattern, words[1:])
		}
		return len(words) > 0 && (pattern[0] == "*" || pattern[0] == words[0]) && matches(pattern[1:], words[1:])
	}
	random := rand.New(rand.NewPCG(1, 2))
	some := func(from ...string) []string {
		return lo.Times(random.IntN(5), func(int) string { return from[random.IntN(len(from))] })
	}
	for range 5000 {
		pattern, words := some("a", "b", "*", "#"), some("a", "b")
		if got := matchesTopic(pattern, strings.Join(words, ".")); got != matches(pattern, words) {
			t.Fatalf("%q on %q: got %t", pattern, words, got)
		}
	}
}
