//go:build unix

package payments

import (
	"bytes"
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/dedupe"
	"github.com/pubsub/pubsub/internal/sqltable"
	"github.com/pubsub/pubsub/outbox"
	"github.com/pubsub/pubsub/test/internal/testdb"
)

// Relays and consumers are copies of the test binary, so that they can really be killed.
const (
	roleVariable   = "PAYMENTS_ROLE"
	configVariable = "PAYMENTS_CONFIG"
)

func TestMain(m *testing.M) {
	role := os.Getenv(roleVariable)
	if role == "" {
		testdb.Main(m)
		return
	}
	go func() { // the test's end closes the pipe, however it ends
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(0)
	}()
	fmt.Fprintln(os.Stderr, "stopped:", work(context.Background(), role))
	os.Exit(1)
}

type config struct {
	Name             string // of the queue, and the start of each table's
	URI, Driver, DSN string
	Dialect          outbox.Dialect
	Inbox            bool
}

func (c config) outbox() outbox.Options {
	return outbox.Options{Dialect: c.Dialect, Table: c.Name + "_outbox"}
}

func (c config) inbox() dedupe.InboxOptions {
	return dedupe.InboxOptions{Dialect: c.Dialect, Table: c.Name + "_inbox"}
}

func work(ctx context.Context, role string) error {
	var c config
	if err := json.Unmarshal([]byte(os.Getenv(configVariable)), &c); err != nil {
		return err
	}
	db, err := sql.Open(c.Driver, c.DSN)
	if err != nil {
		return err
	}
	db.SetMaxIdleConns(8)
	conn, err := pubsub.NewConnection(role, pubsub.ConnectionOptions{URI: c.URI, LazyConnection: true})
	if err != nil {
		return err
	}
	if role == "consumer" {
		return consume(ctx, c, db, conn)
	}
	var publisher pubsub.Publisher
	if publisher, err = pubsub.NewProducer(conn, role, pubsub.ProducerOptions{}); err != nil {
		return err
	}
	if role == "doomed relay" {
		publisher = dieOnceConfirmed{publisher}
	}
	box, err := outbox.New(db, c.outbox())
	if err != nil {
		return err
	}
	relay, err := box.NewRelay(publisher, outbox.RelayOptions{})
	if err != nil {
		return err
	}
	return relay.Run(ctx)
}

type dieOnceConfirmed struct{ pubsub.Publisher }

func (d dieOnceConfirmed) PublishBatch(ctx context.Context, msgs []pubsub.Message) error {
	if err := d.Publisher.PublishBatch(ctx, msgs); err != nil || len(msgs) < extraPayments {
		return err
	}
	_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
	select {}
}

// consume credits payments. With the inbox there is no retry strategy, so a failure of the
// database that was blamed on a message would dead-letter it and fail the test.
func consume(ctx context.Context, c config, db *sql.DB, conn *pubsub.Connection) error {
	queue := pubsub.ConsumerOptions{Queue: pubsub.Queue{Name: c.Name}}
	opts := pubsub.HandleOptions{Concurrency: 4}
	credit := func(ctx context.Context, p payment, _ pubsub.Delivery) error {
		return c.book(ctx, db, p)
	}
	if c.Inbox {
		inbox, err := dedupe.NewInbox(db, c.inbox())
		if err != nil {
			return err
		}
		opts.Middleware = []pubsub.Middleware{inbox.Middleware(nil)}
		credit = func(ctx context.Context, p payment, _ pubsub.Delivery) error {
			return c.book(ctx, dedupe.Tx(ctx), p)
		}
	} else {
		queue.RetryStrategy = pubsub.NewConstantRetryStrategy(100, 100*time.Millisecond)
	}
	consumer, err := pubsub.NewConsumer(conn, "credits", queue)
	if err != nil {
		return err
	}
	return consumer.Handle(ctx, pubsub.JSON(credit), opts)
}

func (c config) book(ctx context.Context, q sqltable.Querier, p payment) error {
	query := "UPDATE " + c.Name + "_credits SET entries = entries + 1, balance = balance + "
	if c.Dialect == outbox.Postgres {
		query += "$1 WHERE account = $2"
	} else {
		query += "? WHERE account = ?"
	}
	_, err := q.ExecContext(ctx, query, p.Amount, p.Account)
	return err
}

// process is a relay or a consumer that the test can kill and start again.
type process struct {
	role   string
	config config
	cmd    *exec.Cmd
	exited chan struct{}
	log    bytes.Buffer // of all its lives; read only once it has exited
}

func startProcess(t *testing.T, role string, c config) *process {
	p := &process{role: role, config: c}
	check(t, p.start(role))
	t.Cleanup(func() {
		p.kill()
		if raced := bytes.Contains(p.log.Bytes(), []byte("DATA RACE")); raced || t.Failed() {
			t.Errorf("log of a %s of %s:\n%s", role, c.Name, &p.log)
		}
	})
	return p
}

func (p *process) start(role string) error {
	settings, err := json.Marshal(p.config)
	if err != nil {
		return err
	}
	cmd, exited := exec.Command(os.Args[0]), make(chan struct{})
	cmd.Env = append(os.Environ(), roleVariable+"="+role, configVariable+"="+string(settings), "GOMAXPROCS=2")
	cmd.Stderr = &p.log
	if _, err := cmd.StdinPipe(); err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	p.cmd, p.exited = cmd, exited
	go func() {
		_ = cmd.Wait()
		close(exited)
	}()
	return nil
}

func (p *process) kill() {
	_ = p.cmd.Process.Kill()
	<-p.exited
}

// died reports a process that has ended by itself.
func (p *process) died() error {
	select {
	case <-p.exited:
		return fmt.Errorf("a %s ended: %v", p.role, p.cmd.ProcessState)
	default:
		return nil
	}
}

// runToItsDeath runs the process once in another role, in which it kills itself.
func (p *process) runToItsDeath(ctx context.Context, role string) error {
	if err := p.start(role); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	select {
	case <-p.exited:
		if p.cmd.ProcessState.Exited() {
			return p.died()
		}
		return nil
	case <-ctx.Done():
		return errors.New("the doomed relay published nothing")
	}
}

func restart(processes ...*process) error {
	for _, p := range processes {
		if err := p.died(); err != nil && p.cmd.ProcessState.Exited() {
			return err
		}
		p.kill()
		if err := p.start(p.role); err != nil {
			return err
		}
	}
	return nil
}
