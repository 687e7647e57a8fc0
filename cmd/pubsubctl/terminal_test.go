package main

import (
	"bytes"
	"errors"
	"io"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/testkit"
)

// onTerminal runs the program as if all its streams were a terminal.
func (r rig) onTerminal(in io.Reader, args ...string) (code int, shown string) {
	var out testkit.Logs
	a := &app{in: in, out: &out, screen: &screen{w: &out, live: true}, inTerminal: true, outTerminal: true, uri: r.URI}
	return a.run(r.Ctx(), args), out.String()
}

type answer func() string

func (a answer) Read(p []byte) (int, error) { return copy(p, a()), io.EOF }

func TestPurgeAsksAndSparesLaterArrivals(t *testing.T) {
	t.Parallel()
	r := newRig(t, "", 3)
	for _, no := range []string{"", "\n", "n\n", "yesterday\n"} {
		code, shown := r.onTerminal(strings.NewReader(no), "dead", "purge", r.Queue)
		testkit.Equal(t, "exit code", code, exitFailed)
		testkit.ErrorSays(t, errors.New(shown), "Delete 3 dead letters", "[y/N]", "nothing was purged")
	}
	raw := r.Raw()
	code, _ := r.onTerminal(answer(func() string {
		r.RawPublish(raw, "", r.dead, amqp.Publishing{MessageId: "late"})
		return "Y\r\n"
	}), "dead", "purge", r.Queue)
	testkit.Equal(t, "exit code", code, exitOK)
	testkit.Equal(t, "left", r.ids(r.dead), []string{"late"})
}

func TestTerminalGetsTheFirstRowsAndAllCounts(t *testing.T) {
	t.Parallel()
	r := newRig(t, "", 30)
	_, shown := r.onTerminal(nil, "dead", "list", r.Queue)
	testkit.Equal(t, "rows", strings.Count(shown, "2020-01-02"), briefRows)
	testkit.ErrorSays(t, errors.New(shown), "10 more", "20  timeout")
	_, shown = r.onTerminal(nil, "dead", "list", r.Queue, "--all")
	testkit.Equal(t, "rows", strings.Count(shown, "2020-01-02"), 30)
}

func TestProgressMakesWayForMessages(t *testing.T) {
	var out bytes.Buffer
	s := &screen{w: &out, live: true, next: time.Now().Add(-time.Second)}
	s.progress("Read", 1234, 10_000)
	s.say("done")
	const line = "Read 1,234 of 10,000 (12%)"
	testkit.Equal(t, "shown", out.String(), "\r"+line+"\r"+strings.Repeat(" ", len(line))+"\rdone\n")
}
