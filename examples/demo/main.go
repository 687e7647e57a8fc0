// Demo sends orders through retries, dead letters, a defer queue and a change of
// bindings, kills the broker midway, and counts what arrived.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx)
	if ctx.Err() != nil {
		err = errors.New("interrupted")
	}
	if stop(); err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Minute)
	defer cancel()
	broker, err := startBroker(ctx)
	if err != nil {
		return err
	}
	defer broker.close()
	shop, err := openShop(ctx, broker.uri)
	if err != nil {
		return err
	}
	defer shop.conn.Close()

	for i, act := range []struct {
		title string
		play  func(context.Context) error
	}{
		{"Publish and consume", shop.plainOrder},
		{"Retry: the handler fails twice, and the broker holds the message in between", shop.flakyOrder},
		{"Dead letter: the handler never succeeds", shop.brokenOrder},
		{"Defer: a second queue gets each shipment one second late", shop.shipment},
		{"Swap a binding while running", shop.swapBinding},
		{"Lose the broker under load", func(ctx context.Context) error { return shop.outage(ctx, broker) }},
	} {
		fmt.Printf("\n%d. %s\n", i+1, act.title)
		if err = act.play(ctx); err != nil {
			break
		}
	}
	return errors.Join(err, shop.ledger.report())
}

var started = time.Now()

func say(format string, args ...any) {
	fmt.Printf("   %5.1fs  %s\n", time.Since(started).Seconds(), fmt.Sprintf(format, args...))
}
