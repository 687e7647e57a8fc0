package main

import (
	"bufio"
	"io"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/pubsubtest"
)

// asProgram makes the test binary run the example.
const asProgram = "TELEMETRY_EXAMPLE_AS_PROGRAM"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	pubsubtest.Main(m)
}

type program struct {
	*testkit.Rig
	cmd *exec.Cmd
	url string
}

func start(r *testkit.Rig, uri string) program {
	cmd := exec.CommandContext(r.Ctx(), os.Args[0])
	cmd.Env = append(os.Environ(), asProgram+"=1", "PUBSUB_URI="+uri, "PORT=0")
	cmd.Stderr = r.Logs
	stdout, err := cmd.StdoutPipe()
	r.Must(err)
	r.Must(cmd.Start())
	line, err := bufio.NewReader(stdout).ReadString('\n')
	r.Must(err)
	_, url, _ := strings.Cut(strings.TrimSpace(line), " at ")
	return program{r, cmd, url}
}

func (p program) get(path string) (int, string) {
	response, err := http.Get(p.url + path)
	p.Must(err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	p.Must(err)
	return response.StatusCode, string(body)
}

func (p program) awaitHealth(want int) {
	testkit.Eventually(p.T, http.StatusText(want), func() bool { status, _ := p.get("/healthz"); return status == want })
}

// awaitSample waits for a sample whose whole line matches a pattern.
func (p program) awaitSample(pattern string) {
	line := regexp.MustCompile("(?m)^" + pattern + "$")
	testkit.Eventually(p.T, pattern, func() bool { _, body := p.get("/metrics"); return line.MatchString(body) })
}

func TestMetricsAndHealthFollowAnOutage(t *testing.T) {
	r := testkit.New(t)
	proxy := pubsubtest.NewProxy(t, r.URI)
	p := start(r, proxy.URI())
	p.awaitHealth(http.StatusOK)
	for _, pattern := range []string{
		`messaging_client_sent_messages_total\{.*pubsub_producer_name="shop".*\} [1-9]\d*`,
		`messaging_client_consumed_messages_total\{.*messaging_destination_template="example.telemetry".*\} [1-9]\d*`,
		`messaging_client_operation_duration_seconds_count\{.*\} [1-9]\d*`,
		`messaging_process_duration_seconds_bucket\{.*pubsub_outcome="ack".*le="7.5"\} [1-9]\d*`,
		`pubsub_consumer_retries_total\{.*\} [1-9]\d*`,
		`pubsub_consumer_dead_letters_total\{.*\} [1-9]\d*`,
		`pubsub_consumer_unsettled\{.*\} 0`,
		`pubsub_producer_in_flight\{.*\} 0`,
		`pubsub_connection_up\{.*\} 1`,
		`pubsub_connection_blocked\{.*\} 0`,
		`pubsub_connection_blocked_time_seconds_total\{.*\} 0`,
	} {
		p.awaitSample(pattern)
	}

	proxy.Refuse()
	p.awaitHealth(http.StatusServiceUnavailable)
	p.awaitSample(`pubsub_connection_up\{.*\} 0`)
	proxy.Restore()
	p.awaitHealth(http.StatusOK)
	p.awaitSample(`pubsub_connection_reconnects_total\{.*\} [1-9]\d*`)

	r.Must(p.cmd.Process.Signal(syscall.SIGTERM))
	r.Must(p.cmd.Wait())
}

func TestAnInterruptStopsItCleanly(t *testing.T) {
	r := testkit.New(t)
	p := start(r, r.URI)
	p.awaitHealth(http.StatusOK)
	r.Must(p.cmd.Process.Signal(os.Interrupt))
	r.Must(p.cmd.Wait())
	testkit.Equal(t, "its log", r.Logs.String(), "")
}
