// Package redisstore keeps the keys of a dedupe.Guard in Redis or Redis Cluster.
//
// Each key is one Redis string with an expiry: "held:" and the owner's token during a lease,
// then "done". Each operation is one script on that one key, and so one round trip.
package redisstore

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/pubsub/pubsub/dedupe"
)

const (
	held = "held:"
	done = "done"
)

// swap is every operation. If the key holds ARGV[1], or is missing and ARGV[2] is "1", it is set
// to ARGV[3] for ARGV[4] milliseconds, or deleted if those are 0. The reply is what the key
// held, with a missing key that was set counting as ARGV[1].
var swap = redis.NewScript(`
local value = redis.call('GET', KEYS[1]) or (ARGV[2] == '1' and ARGV[1]) or ''
if value == ARGV[1] then
	if ARGV[4] == '0' then
		redis.call('DEL', KEYS[1])
	else
		redis.call('SET', KEYS[1], ARGV[3], 'PX', ARGV[4])
	end
end
return value`)

// Whether swap may set a key that is missing.
const (
	ifHeld       = "0"
	ifHeldOrFree = "1"
)

// Store is a dedupe.Store in Redis. Leases run on the server's clock.
type Store struct {
	client redis.Scripter
}

var _ dedupe.Store = (*Store)(nil)

// New returns a store that uses client: a *redis.Client, *redis.ClusterClient or *redis.Ring.
// The caller still owns the client and closes it.
func New(client redis.Scripter) *Store { return &Store{client: client} }

// Claim implements dedupe.Store.
func (s *Store) Claim(ctx context.Context, key, owner string, lease time.Duration) (dedupe.State, error) {
	switch was, err := s.swap(ctx, key, owner, ifHeldOrFree, held+owner, lease); {
	case err != nil:
		return 0, err
	case was == held+owner:
		return dedupe.Yours, nil
	case was == done:
		return dedupe.Done, nil
	case strings.HasPrefix(was, held):
		return dedupe.Busy, nil
	}
	return 0, fmt.Errorf("redisstore: key %.200q holds something else's data: choose another dedupe.Options.Prefix", key)
}

// Renew implements dedupe.Store.
func (s *Store) Renew(ctx context.Context, key, owner string, lease time.Duration) (bool, error) {
	was, err := s.swap(ctx, key, owner, ifHeld, held+owner, lease)
	return was == held+owner, err
}

// Complete implements dedupe.Store.
func (s *Store) Complete(ctx context.Context, key, owner string, retention time.Duration) error {
	_, err := s.swap(ctx, key, owner, ifHeldOrFree, done, retention)
	return err
}

// Release implements dedupe.Store.
func (s *Store) Release(ctx context.Context, key, owner string) error {
	_, err := s.swap(ctx, key, owner, ifHeld, "", 0)
	return err
}

func (s *Store) swap(ctx context.Context, key, owner, when, value string, ttl time.Duration) (string, error) {
	if s.client == nil {
		return "", errors.New("redisstore: the client is nil")
	}
	millis := ttl.Milliseconds()
	if ttl%time.Millisecond > 0 {
		millis++
	}
	// By default go-redis does not look at the context while it waits for a reply.
	reply := make(chan *redis.Cmd, 1)
	go func() { reply <- swap.Run(ctx, s.client, []string{key}, held+owner, when, value, millis) }()
	select {
	case cmd := <-reply:
		return cmd.Text()
	case <-ctx.Done():
		return "", ctx.Err()
	}
}
