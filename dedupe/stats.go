package dedupe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"

	"github.com/pubsub/pubsub/internal/report"
)

// Stats counts what a Guard or an Inbox has done since it was made.
type Stats struct {
	Ran         uint64 // calls that got their key and ran the function
	Duplicates  uint64 // calls skipped because the key was done
	Unkeyed     uint64 // calls that ran unguarded because they had no key
	Busy        uint64 // calls that ended in ErrBusy
	LeasesLost  uint64 // runs whose lease lapsed; always 0 for an Inbox
	StoreErrors uint64 // failures of the store or database
}

// monitor counts and logs.
type monitor struct {
	ran, duplicates, unkeyed, busy, leasesLost, storeErrors atomic.Uint64

	store, lease *report.Condition
}

func newMonitor(log *slog.Logger) *monitor {
	log = cmp.Or(log, slog.Default())
	return &monitor{
		store: report.New(log, "dedupe: the store is failing, so work waits", "dedupe: the store works again"),
		lease: report.New(log, "dedupe: a lease was lost, so its work may run twice", ""),
	}
}

func (m *monitor) stats() Stats {
	return Stats{
		Ran:         m.ran.Load(),
		Duplicates:  m.duplicates.Load(),
		Unkeyed:     m.unkeyed.Load(),
		Busy:        m.busy.Load(),
		LeasesLost:  m.leasesLost.Load(),
		StoreErrors: m.storeErrors.Load(),
	}
}

// unavailable returns the error for work that waits because the store failed.
func (m *monitor) unavailable(ctx context.Context, cause error) error {
	if !errors.Is(ctx.Err(), context.Canceled) {
		m.failed(cause)
	}
	return errors.Join(fmt.Errorf("%w: %w", ErrUnavailable, cause), ctx.Err())
}

func (m *monitor) failed(err error) {
	m.storeErrors.Add(1)
	m.store.Set(err)
}
