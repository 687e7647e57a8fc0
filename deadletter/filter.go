package deadletter

import (
	"slices"
	"strings"
	"time"

	"github.com/samber/lo"
)

// Filter selects the dead letters that meet all of its fields that are set.
type Filter struct {
	// IDs are MessageIds, of which one must match. Nil is any; an empty list is an error.
	IDs []string
	// Cause is text that the cause must contain, in either case.
	Cause string
	// Key is the original routing key, or a pattern as in a topic binding: * is
	// one word, and # is any number of them.
	Key string
	// OlderThan and NewerThan bound the time from the death to the start of the
	// call. A dead letter with no DiedAt meets neither.
	OlderThan, NewerThan time.Duration
}

// IsZero reports whether the filter selects everything.
func (f Filter) IsZero() bool {
	return f.IDs == nil && f.Cause == "" && f.Key == "" && f.OlderThan == 0 && f.NewerThan == 0
}

func (f Filter) matcher(now time.Time) func(*Letter) bool {
	ids, cause, pattern := lo.Keyify(f.IDs), strings.ToLower(f.Cause), strings.Split(f.Key, ".")
	return func(l *Letter) bool {
		dated, age := !l.DiedAt.IsZero(), now.Sub(l.DiedAt)
		return (len(ids) == 0 || lo.HasKey(ids, l.MessageId)) &&
			(cause == "" || strings.Contains(strings.ToLower(l.Cause), cause)) &&
			(f.Key == "" || matchesTopic(pattern, l.RoutingKey)) &&
			(f.OlderThan == 0 || dated && age >= f.OlderThan) &&
			(f.NewerThan == 0 || dated && age < f.NewerThan)
	}
}

func matchesTopic(pattern []string, key string) bool {
	words := lo.Ternary(key == "", nil, strings.Split(key, "."))
	// covers[n] says that the pattern so far can stand for the first n words.
	covers := make([]bool, len(words)+1)
	covers[0] = true
	for _, part := range pattern {
		if part == "#" {
			for n := range words {
				covers[n+1] = covers[n+1] || covers[n]
			}
			continue
		}
		for n, word := range slices.Backward(words) {
			covers[n+1] = covers[n] && (part == "*" || part == word)
		}
		covers[0] = false
	}
	return covers[len(words)]
}
