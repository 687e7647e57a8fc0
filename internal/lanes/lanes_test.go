package lanes

import (
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"testing"
)

func TestEachKeyRunsInOrderAndIsThenForgotten(t *testing.T) {
	type item struct{ key, n int }
	const keys = 20
	l := New[item]()
	var pushed, ran [keys]int // the race detector checks that one key never runs twice at once
	var workers, items sync.WaitGroup
	for range 8 {
		workers.Go(func() {
			l.Work(func(it item) {
				if it.n != ran[it.key] {
					t.Errorf("key %d ran item %d, want %d", it.key, it.n, ran[it.key])
				}
				ran[it.key]++
				items.Done()
			})
		})
	}
	random := rand.New(rand.NewPCG(1, 2))
	for range 20_000 {
		key := random.IntN(1 + random.IntN(keys))
		items.Add(1)
		l.Push(strconv.Itoa(key), item{key, pushed[key]})
		pushed[key]++
	}
	items.Wait()
	l.Close()
	workers.Wait()
	if len(l.byKey) > 0 {
		t.Fatalf("%d keys are remembered", len(l.byKey))
	}
}

func TestKeysTakeTurns(t *testing.T) {
	l := New[string]()
	for _, item := range []string{"a1", "a2", "a3", "b1", "b2"} {
		l.Push(item[:1], item)
	}
	var order []string
	l.Work(func(item string) {
		if order = append(order, item); len(order) == 5 {
			l.Close()
		}
	})
	if want := []string{"a1", "b1", "a2", "b2", "a3"}; !slices.Equal(order, want) {
		t.Fatalf("got %v, want %v", order, want)
	}
}
