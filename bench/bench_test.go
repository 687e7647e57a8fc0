package main

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/pprof/profile"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"
)

func TestOnABroker(t *testing.T) {
	if testing.Short() {
		t.Skip("needs a broker")
	}
	l, err := openLab(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	defer l.close()

	t.Run("every contender of the main table does its work", func(t *testing.T) {
		for _, sc := range tableScenarios() {
			for _, c := range sc.contenders {
				if s, err := l.measure(t.Context(), sc, c, 10, &profiler{}); err != nil || s.elapsed <= 0 || s.allocations == 0 {
					t.Errorf("%s: %s: %+v, %v", sc.name, c, s, err)
				}
			}
		}
	})

	t.Run("a contender that skips work is rejected", func(t *testing.T) {
		defer func(d time.Duration) { l.patience = d }(l.patience)
		l.patience = 100 * time.Millisecond
		forgetful := func(*run, *amqp.Channel) func(amqp.Delivery) error {
			return func(d amqp.Delivery) error {
				if d.DeliveryTag == 7 {
					return nil
				}
				return d.Ack(false)
			}
		}
		oneShort := func(r *run) func() {
			send := driverSender(1)(r)
			return r.calls(1, func(g, i int) error {
				if i == 7 {
					return nil
				}
				return send(g, i)
			})
		}
		for want, cheat := range map[string]struct {
			job   job
			setUp setUp
		}{
			"messages left in the queue, not 0": {consuming, driverConsume(1, forgetful)},
			"9 messages in the queue, not 10":   {publishing, oneShort},
			"0 messages in *.retry.*, not 10":   {moving(".retry."), driverConsume(1, acking(nothing))},
		} {
			_, err := l.measure(t.Context(), scenario{job: cheat.job}, entry(driver, "cheat", cheat.setUp), 10, &profiler{})
			if !errors.Is(err, errMiscount) || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v, want %q", err, want)
			}
		}
	})

	t.Run("no queue is left", func(t *testing.T) {
		if queues, err := l.broker.Queues(t.Context()); err != nil || len(queues) > 0 {
			t.Errorf("got %v, %v", queues, err)
		}
	})
}

var sink []byte

//go:noinline
func allocateTimed() { sink = make([]byte, 32<<20) }

//go:noinline
func allocateUntimed() { sink = make([]byte, 32<<20) }

func TestProfilesCoverOnlyTimedSections(t *testing.T) {
	p := &profiler{cpuPath: filepath.Join(t.TempDir(), "cpu"), memPath: filepath.Join(t.TempDir(), "mem")}
	for range 2 {
		allocateUntimed()
		lo.Must0(p.start())
		allocateTimed()
		lo.Must0(p.stop())
	}
	lo.Must0(p.save())
	lo.Must(profile.ParseData(lo.Must(os.ReadFile(p.cpuPath))))

	objects := map[string]int64{}
	for _, s := range lo.Must(profile.ParseData(lo.Must(os.ReadFile(p.memPath)))).Sample {
		_, name, _ := strings.Cut(s.Location[0].Line[0].Function.Name, ".allocate")
		objects[name] += s.Value[0]
	}
	if objects["Timed"] != 2 || objects["Untimed"] != 0 {
		t.Errorf("objects allocated: %v", objects)
	}
}
