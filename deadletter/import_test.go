package deadletter_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/deadletter"
	"github.com/pubsub/pubsub/internal/testkit"
)

func TestExportSurvivesImport(t *testing.T) {
	t.Parallel()
	r := newRig(t, pubsub.QueueTypeQuorum)
	_, consumer := r.Pair(r.conn, pubsub.ConsumerOptions{})
	bystander := r.Consumer(r.conn, r.Bound(pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: r.Queue + "-other"}}, "#"))
	r.RawPublish(r.Raw(), r.Exchange, "order.paid", elaborate())
	r.Must(r.Next(bystander).Ack(false))
	r.Must(r.Next(consumer).DeadLetter(errors.New("no")))
	r.AwaitCounts(r.dead, 1, 0)
	var file bytes.Buffer
	_, err := deadletter.Export(r.Ctx(), r.conn, r.Queue, &file, deadletter.Options{})
	r.Must(err)

	user := r.Queue + "-user"
	r.Must(r.Broker.AddUser(r.Ctx(), user, "secret"))
	stranger := r.ConnectWith(pubsub.ConnectionOptions{URI: strings.Replace(r.URI, "guest:guest", user+":secret", 1)})
	arrives := func(conn *pubsub.Connection, opts deadletter.ImportOptions, want amqp.Publishing, at ...*pubsub.Consumer) {
		t.Helper()
		_, err := deadletter.Import(r.Ctx(), conn, bytes.NewReader(file.Bytes()), opts)
		r.Must(err)
		for _, c := range at {
			d := r.Next(c)
			sameMessage(t, d.Delivery, r.Exchange, "order.paid", want)
			r.Must(d.Ack(false))
		}
		r.AwaitCounts(r.Queue, 0, 0)
		r.AwaitCounts(bystander.Queue(), 0, 0)
	}
	arrives(stranger, deadletter.ImportOptions{Login: user}, elaborate(), consumer)
	arrives(stranger, deadletter.ImportOptions{Login: user, Queue: bystander.Queue()}, elaborate(), bystander)
	arrives(r.conn, deadletter.ImportOptions{Login: "guest", Reroute: true}, elaborate(), consumer, bystander)
	moved := elaborate()
	moved.UserId, moved.Headers[deadletter.UserIDHeader] = "", "guest"
	arrives(stranger, deadletter.ImportOptions{Login: user, Reroute: true}, moved, consumer, bystander)
}

func TestImportReadsFilesAsPeopleSaveThem(t *testing.T) {
	t.Parallel()
	r := newRig(t, pubsub.QueueTypeClassic)
	long := strings.Repeat("x", 1<<20)
	file := "\ufeff{\"body\":\"a\"}\r\n\r\n \t\n\ufeff {\"body\":\"" + long + "\"} \n{\"body_base64\":\"AP8=\"}"
	result, err := deadletter.Import(r.Ctx(), r.conn, strings.NewReader(file), deadletter.ImportOptions{Queue: r.Queue})
	r.Must(err)
	testkit.Equal(t, "result", result, deadletter.ImportResult{Published: 3, LastLine: 5})
	got := r.Drain(r.Queue)
	testkit.Equal(t, "bodies", lo.Map(got, func(d amqp.Delivery, _ int) string { return string(d.Body) }), []string{"a", long, "\x00\xff"})
	testkit.Equal(t, "defaults", []any{got[0].DeliveryMode, got[0].MessageId != "", len(got[0].Headers)}, []any{amqp.Persistent, true, 0})
}

func TestImportReportsEachBadLineAndPublishesTheRest(t *testing.T) {
	t.Parallel()
	r := newRig(t, pubsub.QueueTypeClassic)
	bad := [][2]string{
		{`{"body":"x"`, "does not end"},
		{`{"body":x}`, "invalid character"},
		{`null`, "not a JSON object"},
		{`{"bdy":"x"}`, `unknown field "bdy"`},
		{`{} {}`, "more follows"},
		{"{\"body\":\"\xe9\"}", "not UTF-8"},
		{`{"version":2,"new":1}`, "version is 2"},
		{`{"timestamp":"yesterday"}`, "is not a time"},
		{`{"priority":300}`, `"priority"`},
		{`{"body":{"a":1}}`, "must be a JSON string"},
		{`{"body":"x"}`, "no destination"},
		{`{"routing_key":"q","body":"x","body_base64":"AA=="}`, "both"},
		{`{"routing_key":"q","expiration":"soon"}`, "Expiration"},
		{`{"routing_key":"q","dead":{"queue":"q"},"headers":{"n":{"$float64":"NaN"}}}`, "NaN"},
		{`{"routing_key":"nowhere"}`, `no queue "nowhere"`},
		{`{"exchange":"nowhere"}`, "nowhere"},
	}
	var file strings.Builder
	for _, b := range bad {
		fmt.Fprintf(&file, "%s\n{\"routing_key\":%q}\n", b[0], r.Queue)
	}
	var failures []*deadletter.LineError
	opts := deadletter.ImportOptions{OnFailure: func(err *deadletter.LineError) { failures = append(failures, err) }}
	result, err := deadletter.Import(r.Ctx(), r.conn, strings.NewReader(file.String()), opts)
	testkit.ErrorSays(t, err, "line 1:")
	testkit.Equal(t, "result", result, deadletter.ImportResult{Published: len(bad), Failed: len(bad), LastLine: 2 * len(bad)})
	for i, b := range bad {
		testkit.ErrorSays(t, failures[i], fmt.Sprintf("line %d:", 2*i+1), b[1])
	}
	r.AwaitCounts(r.Queue, len(bad), 0)
}

func TestImportRefusesUTF16(t *testing.T) {
	_, err := deadletter.Import(t.Context(), nil, strings.NewReader("\xff\xfe{\x00}\x00\n\x00"), deadletter.ImportOptions{DryRun: true})
	testkit.ErrorSays(t, err, "line 1", "UTF-16")
}

func TestSilentReaderOutlastsNoContext(t *testing.T) {
	t.Parallel()
	silent, w := io.Pipe()
	defer w.Close()
	endsWithContext(t, "Import", func(ctx context.Context) error {
		return lo.T2(deadletter.Import(ctx, nil, silent, deadletter.ImportOptions{DryRun: true})).B
	})
}
