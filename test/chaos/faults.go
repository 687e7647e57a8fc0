package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/pubsub/pubsub/internal/wait"
	"github.com/pubsub/pubsub/pubsubtest"
	"github.com/pubsub/pubsub/test/chaos/load"
)

// fault is a kind of trouble. When inject returns, its cause is gone.
type fault struct {
	name   string
	weight int
	inject func(*stage, context.Context) error
}

var (
	cut   = fault{"cut", 8, (*stage).cut}
	kinds = []fault{
		cut,
		{"black hole", 2, (*stage).blackHole},
		{"alarm", 3, (*stage).alarm},
		{"consumer kill", 5, (*stage).killConsumer},
		{"broker restart", 1, (*stage).restartBroker},
		{"broker kill", 1, (*stage).killBroker},
	}
)

// fullDeck has each kind as often as its weight says.
func fullDeck() (deck []fault) {
	for _, kind := range kinds {
		deck = append(deck, slices.Repeat([]fault{kind}, kind.weight)...)
	}
	return deck
}

// schedule deals the deck, shuffled, again and again. It starts with one fault of each kind in the deck, so that a
// short run has them all.
func schedule(deck []fault, random *rand.Rand) func() fault {
	hand := slices.CompactFunc(slices.Clone(deck), func(a, b fault) bool { return a.name == b.name })
	return func() fault {
		if len(hand) == 0 {
			hand = slices.Clone(deck)
		}
		i := random.IntN(len(hand))
		next := hand[i]
		hand = slices.Delete(hand, i, i+1)
		return next
	}
}

func (s *stage) pause(ctx context.Context, least, most time.Duration) error {
	return wait.Sleep(ctx, least+time.Duration(s.random.Int64N(int64(most-least))))
}

// cut drops bytes for a while, in one direction or both, and then closes every connection.
func (s *stage) cut(ctx context.Context) error {
	defer s.proxy.Cut()
	directions := []pubsubtest.Direction{pubsubtest.BothWays, pubsubtest.ToBroker, pubsubtest.ToClient}
	s.proxy.Drop(directions[s.random.IntN(len(directions))])
	return s.pause(ctx, 50*time.Millisecond, 250*time.Millisecond)
}

// blackHole holds all traffic, at times for longer than the heartbeat allows. What was held is lost or arrives late.
func (s *stage) blackHole(ctx context.Context) error {
	defer s.proxy.Restore()
	if s.random.IntN(2) == 0 {
		defer s.proxy.Cut()
	}
	s.proxy.BlackHole()
	return s.pause(ctx, load.Heartbeat/4, 2*load.Heartbeat)
}

// alarm blocks publishers, and at times cuts them while they are blocked.
func (s *stage) alarm(ctx context.Context) error {
	alarm := []pubsubtest.Alarm{pubsubtest.MemoryAlarm, pubsubtest.DiskAlarm}[s.random.IntN(2)]
	err := errors.Join(s.broker.SetAlarm(ctx, alarm, true), s.pause(ctx, 300*time.Millisecond, 1500*time.Millisecond))
	if s.random.IntN(3) == 0 {
		err = errors.Join(err, s.cut(ctx))
	}
	return errors.Join(err, s.broker.SetAlarm(ctx, alarm, false))
}

func (s *stage) killConsumer(context.Context) error {
	set := s.random.IntN(children)
	if err := s.children[set].kill(); err != nil {
		return err
	}
	return s.startChild(set)
}

func (s *stage) restartBroker(ctx context.Context) error { return s.broker.Restart(ctx) }

func (s *stage) killBroker(ctx context.Context) error {
	if err := s.broker.Kill(); err != nil {
		return err
	}
	return s.broker.Start(ctx)
}
