//go:build unix

package pubsub_test

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"strconv"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/samber/lo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/pubsubtest"
)

// The test binary is also the worker process.
func init() {
	if queue := os.Getenv("PUBSUB_WORKER_QUEUE"); queue != "" {
		lo.Must0(worker(os.Getenv("PUBSUB_WORKER_URI"), queue))
		os.Exit(0)
	}
}

// worker prints each message that it handles, and stops as a service would.
func worker(uri, queue string) error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	conn := lo.Must(pubsub.NewConnection("worker", pubsub.ConnectionOptions{URI: uri}))
	defer conn.Close()
	c := lo.Must(pubsub.NewConsumer(conn, "worker", pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: queue}}))
	return c.Handle(ctx, func(_ context.Context, d pubsub.Delivery) error {
		time.Sleep(2 * ms) // the work, which a signal will often interrupt
		_, err := fmt.Println(string(d.Body))
		return err
	}, pubsub.HandleOptions{Concurrency: 8})
}

func TestRollingRestartsLoseAndRepeatNothing(t *testing.T) {
	r := inspectedRig(t)
	sink(r, pubsub.Queue{}, "#")
	p := r.Producer(r.Connect(), pubsub.ProducerOptions{Exchange: r.Topic()})
	var stopLoad atomic.Bool
	sent := 0
	load := testkit.Go(func() (err error) {
		for ; err == nil && !stopLoad.Load(); sent += 20 {
			err = p.PublishBatch(r.Ctx(), lo.Times(20, func(i int) pubsub.Message { return testkit.Text("k", strconv.Itoa(sent+i)) }))
		}
		return err
	})

	var handled []string
	// start returns once the worker is busy. stop ends it, and collects what it handled.
	start := func() (stop func()) {
		cmd := exec.CommandContext(t.Context(), os.Args[0])
		cmd.Env = append(os.Environ(), "PUBSUB_WORKER_QUEUE="+r.Queue, "PUBSUB_WORKER_URI="+r.URI, "GORACE=atexit_sleep_ms=0")
		cmd.Stderr = os.Stderr
		lines := bufio.NewScanner(lo.Must(cmd.StdoutPipe()))
		r.Must(cmd.Start())
		busy := make(chan struct{})
		output := lo.Async(func() (all []string) {
			for lines.Scan() {
				if all = append(all, lines.Text()); len(all) == 30 {
					close(busy)
				}
			}
			return all
		})
		testkit.AwaitClosed(t, busy)
		return func() {
			r.Must(cmd.Process.Signal(syscall.SIGTERM))
			handled = append(handled, testkit.Receive(t, output)...)
			r.Must(cmd.Wait())
		}
	}
	stop := start()
	for range 20 {
		next := start()
		stop()
		stop = next
	}
	stopLoad.Store(true)
	r.Must(testkit.Receive(t, load))
	r.AwaitQueue(r.Queue, func(q pubsubtest.QueueInfo) bool { return q.Ready+q.Unacked == 0 })
	stop()
	testkit.Equal(t, "handled, distinct", []int{len(handled), len(lo.Uniq(handled))}, []int{sent, sent})
}
