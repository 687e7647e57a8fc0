package topology

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"
)

func TestOfflineChangesAddUpToTheLastRequest(t *testing.T) {
	ids := func(bindings []Binding) []string {
		return slices.Sorted(slices.Values(lo.Map(bindings, func(b Binding, _ int) string { return b.ID() })))
	}
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 0))
		some := func() []Binding {
			return lo.Times(random.IntN(8), func(int) Binding {
				args := []amqp.Table{nil, {}, {"n": 1}, {"n": int64(1)}, {"n": 2}}
				return Binding{Source: []string{"a", "a b"}[random.IntN(2)], Key: []string{"b", ""}[random.IntN(2)], Args: args[random.IntN(len(args))]}
			})
		}
		request := some()
		set, onBroker := newBindingSet(request), lo.Keyify(ids(request))
		for range 20 {
			for range 1 + random.IntN(3) {
				request = some()
				add, remove := set.diff(request)
				if len(lo.Intersect(ids(add), ids(set.list()))) > 0 || len(lo.Intersect(ids(remove), ids(request))) > 0 {
					t.Fatalf("seed %d: the difference touches a binding that stays", seed)
				}
				set.commit(add, remove)
			}
			// A reconnect applies what was recorded.
			maps.Copy(onBroker, lo.Keyify(ids(set.list())))
			onBroker = lo.OmitByKeys(onBroker, ids(set.leftovers()))
			set.gone(set.leftovers())
			if got, want := slices.Sorted(maps.Keys(onBroker)), slices.Compact(ids(request)); !slices.Equal(got, want) {
				t.Fatalf("seed %d: the broker has %q, want %q", seed, got, want)
			}
		}
	}
}
