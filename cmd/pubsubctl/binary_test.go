package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/envelope"
	"github.com/pubsub/pubsub/internal/message"
	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/pubsubtest"
)

func TestMain(m *testing.M) { pubsubtest.Main(m) }

const hostile = "\x1b[2J\r\n\t\u009b\u202e\x7f"

// rig is a queue with dead letters, and a way to run the built program on it.
type rig struct {
	*testkit.Rig
	binary, dead string
}

// newRig buries n messages, with the ids 0, 1 and so on. Each third has a hostile cause and key.
func newRig(tb testing.TB, binary string, n int) rig {
	r := rig{Rig: testkit.Shared(tb), binary: binary}
	r.dead = r.Queue + ".deadLetter"
	conn := r.Connect()
	r.Must(conn.Declare(r.Ctx(), pubsub.Topology{Queues: []pubsub.Queue{{Name: r.Queue}}}))
	r.Must(r.Producer(conn, pubsub.ProducerOptions{}).PublishBatch(r.Ctx(), lo.Times(n, func(i int) pubsub.Message {
		original := amqp.Delivery{Exchange: "shop", RoutingKey: "order.paid", MessageId: strconv.Itoa(i), Body: []byte(hostile)}
		fate := envelope.Fate{Queue: r.Queue, Cause: "timeout", Attempts: 2, At: time.Date(2020, 1, 2, 3, 4, 5, 0, time.UTC)}
		if i%3 == 2 {
			original.RoutingKey, fate.Cause = "\xff\a", hostile
		}
		return pubsub.Message{RoutingKey: r.dead, Publishing: envelope.Dead(&original, fate, message.FrameSize)}
	})))
	return r
}

func (r rig) command(args ...string) *exec.Cmd {
	cmd := exec.CommandContext(r.Ctx(), r.binary, args...)
	cmd.Env = append(os.Environ(), "PUBSUB_URI="+r.URI)
	return cmd
}

// run checks the exit code, and that the output has no control character but newlines.
func (r rig) run(code int, stdin string, args ...string) (stdout, stderr string) {
	r.T.Helper()
	var out, errOut bytes.Buffer
	cmd := r.command(args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &out, &errOut
	_ = cmd.Run()
	all := out.String() + errOut.String()
	if cmd.ProcessState.ExitCode() != code || strings.ContainsAny(all, "\x1b\r\t\a\u009b\u202e\x7f\ufffd") {
		r.T.Fatalf("%q: exit code %d, want %d; output %q", args, cmd.ProcessState.ExitCode(), code, all)
	}
	return out.String(), errOut.String()
}

func (r rig) prints(want string, args ...string) {
	r.T.Helper()
	out, _ := r.run(exitOK, "", args...)
	testkit.Equal(r.T, strings.Join(args, " "), out, strings.ReplaceAll(want, "QUEUE", r.Queue))
}

func (r rig) fails(code int, phrase string, args ...string) string {
	r.T.Helper()
	out, errOut := r.run(code, "", args...)
	testkit.ErrorSays(r.T, errors.New(errOut), phrase)
	return out + errOut
}

func (r rig) ids(queue string) []string {
	return lo.Map(r.Drain(queue), func(d amqp.Delivery, _ int) string { return d.MessageId })
}

// replaying starts a slow replay, and returns when it is under way.
func (r rig) replaying() *exec.Cmd {
	cmd := r.command("dead", "replay", r.Queue, "--rate", "100")
	r.Must(cmd.Start())
	r.AwaitQueue(r.Queue, func(q pubsubtest.QueueInfo) bool { return q.Ready > 50 })
	return cmd
}

func build(tb testing.TB) (binary string) {
	pubsubtest.SharedBroker(tb)
	binary = filepath.Join(tb.TempDir(), "pubsubctl")
	if out, err := exec.CommandContext(tb.Context(), "go", "build", "-buildvcs=false", "-o", binary, ".").CombinedOutput(); err != nil {
		tb.Fatalf("%v: %s", err, out)
	}
	return binary
}

func TestBinary(t *testing.T) {
	binary := build(t)
	test := func(name string, letters int, body func(*testing.T, rig)) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			body(t, newRig(t, binary, letters))
		})
	}

	test("StatusAndList", 3, func(_ *testing.T, r rig) {
		r.prints("queue      QUEUE\nready      0\nconsumers  0\ndeferred   0\nretrying   0\ndead       3\n", "status", r.Queue)
		r.prints(`{"queue":"QUEUE","ready":0,"consumers":0,"deferred":0,"retrying":0,"dead":3}`+"\n", "--json", "status", r.Queue)
		r.prints(`ID  DIED (UTC)           ATTEMPTS  KEY         CAUSE
0   2020-01-02 03:04:05         2  order.paid  timeout
1   2020-01-02 03:04:05         2  order.paid  timeout
2   2020-01-02 03:04:05         2  \xff\a      \x1b[2J\r\n\t\u009b\u202e\x7f

3 dead letters, by cause:
  2  timeout
  1  \x1b[2J\r\n\t\u009b\u202e\x7f
`, "dead", "list", r.Queue)
	})

	test("ReplayAndPurgeSelect", 9, func(t *testing.T, r rig) {
		r.prints("Would replay 6 of 9 dead letters to QUEUE.\n", "dead", "replay", "--dry-run", r.Queue, "--key=order.*", "--older-than", "2d")
		r.fails(exitNoMatch, "no match", "dead", "replay", r.Queue, "--newer-than", "1h")
		r.prints("Replayed 2 of 9 dead letters to QUEUE.\n", "dead", "replay", r.Queue, "--id", "7", "--id", "2")
		r.prints("Replayed 3 of 7 dead letters to QUEUE.\n", "dead", "replay", r.Queue, "--cause", "timeout", "--limit", "3")
		testkit.Equal(t, "replayed", r.ids(r.Queue), []string{"2", "7", "0", "1", "3"})
		r.run(exitUsage, "y\n", "dead", "purge", r.Queue)
		r.prints("Would purge 4 dead letters from QUEUE.\n", "dead", "purge", r.Queue, "--dry-run")
		r.prints("Purged 4 dead letters from QUEUE.\n", "dead", "purge", r.Queue, "--yes")
		r.prints("", "dead", "list", r.Queue)
	})

	test("ExportAndPublish", 3, func(t *testing.T, r rig) {
		lines, _ := r.run(exitOK, "", "dead", "export", r.Queue)
		var first map[string]any
		r.Must(json.NewDecoder(strings.NewReader(lines)).Decode(&first))
		testkit.Equal(t, "line", []any{first["version"], first["body"]}, []any{1.0, hostile})
		out, errOut := r.run(exitFailed, lines+"\n{\"\\u001b\":1}\n", "publish")
		testkit.Equal(t, "output", out+errOut, "Published 3 messages.\nline 5: unknown field \"\\x1b\"\npubsubctl: 1 line failed\n")
		consumer := r.Consumer(r.Connect(), pubsub.ConsumerOptions{})
		r.Expect(consumer, hostile, hostile)
		testkit.Equal(t, "key", r.Next(consumer).RoutingKey, "\xff\a")
	})

	test("FailuresShowNoPassword", 0, func(t *testing.T, r rig) {
		r.fails(exitNoQueue, "no such queue", "status", "missing")
		r.fails(exitNoQueue, "consumers read: "+r.Queue, "dead", "list", r.dead)
		hangsUp := lo.Must(net.Listen("tcp", "127.0.0.1:0"))
		defer hangsUp.Close()
		testkit.Go(func() error { return lo.Must(hangsUp.Accept()).Close() })
		wrong := strings.Replace(r.URI, ":guest@", ":hunter2@", 1)
		all := fmt.Sprint(
			r.fails(exitNoBroker, "password", "status", r.Queue, "--uri", wrong),
			r.fails(exitNoBroker, "cannot connect", "status", r.Queue, "--uri", "amqp://u:hunter2@"+hangsUp.Addr().String()),
			r.fails(exitUsage, "percent-encode", "status", r.Queue, "--uri", strings.Replace(wrong, "2@", "2/%@", 1)),
			r.fails(exitUsage, "--uri", "status", wrong),
			r.fails(exitUsage, "unknown flag --url", "status", r.Queue, "--url="+wrong),
			r.fails(exitUsage, "boolean", "status", r.Queue, "--json="+wrong),
		)
		if strings.Contains(all, "hunter2") {
			t.Errorf("the password shows:\n%s", all)
		}
	})

	test("TimeoutEndsAFrozenCommand", 0, func(t *testing.T, r rig) {
		proxy := pubsubtest.NewProxy(t, r.URI)
		proxy.BlackHole()
		r.fails(exitNoBroker, "--timeout of 200ms", "status", r.Queue, "--uri", proxy.URI(), "--timeout", "200ms")
	})

	test("KillLosesNothing", 3000, func(t *testing.T, r rig) {
		cmd := r.replaying()
		r.Must(cmd.Process.Kill())
		_ = cmd.Wait()
		r.AwaitQueue(r.dead, func(q pubsubtest.QueueInfo) bool { return q.Unacked == 0 })
		missing, _ := lo.Difference(testkit.Numbers(3000), slices.Concat(r.ids(r.Queue), r.ids(r.dead)))
		testkit.Equal(t, "missing", len(missing), 0)
	})

	test("InterruptLeavesNoDuplicate", 3000, func(t *testing.T, r rig) {
		cmd := r.replaying()
		r.Must(cmd.Process.Signal(os.Interrupt))
		_ = cmd.Wait()
		testkit.Equal(t, "exit code", cmd.ProcessState.ExitCode(), exitInterrupted)
		testkit.Equal(t, "each once, in order", slices.Equal(slices.Concat(r.ids(r.Queue), r.ids(r.dead)), testkit.Numbers(3000)), true)
	})

	test("ClosedPipeKeepsOrder", 1000, func(t *testing.T, r rig) {
		r.run(exitOK, "", "dead", "list", r.Queue)
		cmd := r.command("dead", "export", r.Queue)
		pipe := lo.Must(cmd.StdoutPipe())
		r.Must(cmd.Start())
		r.Must(pipe.Close())
		r.Must(cmd.Wait())
		testkit.Equal(t, "in order", slices.Equal(r.ids(r.dead), testkit.Numbers(1000)), true)
	})
}
