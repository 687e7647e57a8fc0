package settle

import (
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/pubsub/pubsub/internal/errs"
	"github.com/pubsub/pubsub/internal/wait"
)

type delivery struct{ entry Entry[delivery] }

// broker applies frames as RabbitMQ does, and compares them with what was asked.
type broker struct {
	t           *testing.T
	outstanding map[uint64]bool
	asked       map[uint64]Verb
}

func (b *broker) apply(frames []Frame) {
	for _, f := range frames {
		if !b.outstanding[f.Tag] {
			b.t.Fatalf("frame %+v would close the channel", f)
		}
		for tag := range b.outstanding {
			if tag == f.Tag || f.Multiple && tag < f.Tag {
				if verb, settled := b.asked[tag]; !settled || verb != f.Verb {
					b.t.Fatalf("frame %+v covers tag %d, for which verb %d was asked (settled: %t)", f, tag, verb, settled)
				}
				delete(b.outstanding, tag)
				delete(b.asked, tag)
			}
		}
	}
}

func TestFramesSayExactlyWhatWasAsked(t *testing.T) {
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 0))
		var tracker Tracker[delivery]
		b := broker{t, map[uint64]bool{}, map[uint64]Verb{}}
		stages := map[state][]*delivery{}
		pick := func(from state) *delivery {
			if len(stages[from]) == 0 {
				return nil
			}
			i := random.IntN(len(stages[from])) * random.IntN(2) // often the oldest
			d := stages[from][i]
			stages[from] = slices.Delete(stages[from], i, i+1)
			return d
		}
		var last uint64
		for range 400 {
			verb := Verb(max(0, random.IntN(8)-5))
			switch op := random.IntN(100); {
			case op < 30:
				if last++; op == 0 { // the driver dropped one
					b.outstanding[last], b.asked[last] = true, Requeue
					last++
				}
				d := new(delivery)
				b.outstanding[last] = true
				tracker.Add(&d.entry, d, last)
				stages[fetched] = append(stages[fetched], d)
			case op < 58:
				if d := pick(fetched); d != nil && tracker.Hand(&d.entry, false) {
					stages[handed] = append(stages[handed], d)
				}
			case op < 78:
				if d := pick(handed); d != nil {
					_, first := tracker.Settle(&d.entry, verb)
					if _, second := tracker.Settle(&d.entry, Discard); first != nil || !errors.Is(second, errs.ErrAlreadySettled) {
						t.Fatalf("seed %d: settling twice gave %v and %v", seed, first, second)
					}
					b.asked[d.entry.tag] = verb
				}
			case op < 84:
				if d := pick(handed); d != nil && tracker.Claim(&d.entry) == nil {
					stages[claimed] = append(stages[claimed], d)
				}
			case op < 90:
				if d := pick(claimed); d != nil && op == 84 {
					tracker.Drop(&d.entry)
				} else if d != nil {
					tracker.Finish(&d.entry, verb)
					b.asked[d.entry.tag] = verb
				}
			case op < 91:
				tracker.Recall()
				for d := pick(fetched); d != nil; d = pick(fetched) {
					b.asked[d.entry.tag] = Requeue
					if tracker.Hand(&d.entry, false) {
						t.Fatalf("seed %d: a recalled delivery was handed out", seed)
					}
				}
			case op < 96:
				b.apply(tracker.Take(nil, true))
			default:
				if b.apply(tracker.Take(nil, false)); len(b.asked) > 0 {
					t.Fatalf("seed %d: tags %v were held up", seed, slices.Collect(maps.Keys(b.asked)))
				}
			}
		}
	}
}

func handOut(tracker *Tracker[delivery], n int) []delivery {
	all := make([]delivery, n)
	for i := range all {
		tracker.Add(&all[i].entry, &all[i], tracker.Next())
		tracker.Hand(&all[i].entry, false)
	}
	return all
}

func TestARunIsOneFrameInWhateverOrderItWasSettled(t *testing.T) {
	var tracker Tracker[delivery]
	all := handOut(&tracker, 100)
	for _, i := range rand.New(rand.NewPCG(1, 1)).Perm(100) {
		if i != 98 {
			_, _ = tracker.Settle(&all[i].entry, Ack)
		}
	}
	if got, want := tracker.Take(nil, false), []Frame{{98, Ack, true}, {100, Ack, false}}; !slices.Equal(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
}

func TestRevokingLeavesOnlyClaimsToWaitFor(t *testing.T) {
	var tracker Tracker[delivery]
	all := handOut(&tracker, 2)
	_ = tracker.Claim(&all[0].entry)
	idle := tracker.Seal()
	if held := tracker.Revoke(); len(held) != 1 || held[0] != &all[1] || wait.Closed(idle) {
		t.Fatalf("revoked %v, idle %t", held, wait.Closed(idle))
	}
	if _, err := tracker.Settle(&all[1].entry, Ack); !errors.Is(err, errs.ErrStaleDelivery) {
		t.Fatal(err)
	}
	if tracker.Finish(&all[0].entry, Ack); !wait.Closed(idle) {
		t.Fatal("not idle")
	}
}
