// Package linger gives work that must not be cut short a little longer than its caller has.
package linger

import (
	"context"
	"time"
)

// After returns a context with ctx's values that ends grace after ctx does.
func After(ctx context.Context, grace time.Duration) (context.Context, context.CancelFunc) {
	lingering, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() { time.AfterFunc(grace, cancel) })
	return lingering, func() {
		stop()
		cancel()
	}
}
