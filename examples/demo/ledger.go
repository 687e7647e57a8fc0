package main

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/samber/lo"
)

// ledger compares what the broker accepted with what came out, by message id.
type ledger struct {
	mu            sync.Mutex
	sent          []string
	handled, dead map[string]int
}

func (l *ledger) accept(id string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.sent = append(l.sent, id)
}

func (l *ledger) count(arrivals map[string]int, id string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	arrivals[id]++
}

func (l *ledger) tally() (sent, handled, dead, duplicated, missing int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, id := range l.sent {
		switch {
		case l.handled[id] > 0:
			handled++
		case l.dead[id] > 0:
			dead++
		default:
			missing++
		}
		duplicated += max(l.handled[id]+l.dead[id]-1, 0)
	}
	return len(l.sent), handled, dead, duplicated, missing
}

// await waits until everything sent has arrived.
func (l *ledger) await(ctx context.Context) error {
	for tick := time.Tick(20 * time.Millisecond); lo.T5(l.tally()).E > 0; {
		select {
		case <-tick:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

func (l *ledger) report() error {
	sent, handled, dead, duplicated, lost := l.tally()
	fmt.Printf("\nsent %d, handled %d, dead-lettered %d, duplicated %d, lost %d\n", sent, handled, dead, duplicated, lost)
	if duplicated > 0 {
		fmt.Println("Delivery is at least once, so an outage can cause duplicates. Package dedupe removes them.")
	}
	if lost > 0 {
		return fmt.Errorf("%d messages were lost", lost)
	}
	return nil
}
