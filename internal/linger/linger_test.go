package linger

import (
	"context"
	"testing"
	"testing/synctest"
	"time"
)

func TestContextEndsOneGraceLater(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		lingering, stop := After(ctx, 2*time.Second)
		defer stop()
		<-lingering.Done()
		if took := time.Since(start); took != 3*time.Second {
			t.Errorf("ended after %v", took)
		}
	})
}
