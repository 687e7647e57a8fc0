// Withservers runs a command with a broker in PUBSUB_URI, and with -postgres a
// database in DATABASE_URL. It starts throwaway servers for those that are unset.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"syscall"

	"github.com/pubsub/pubsub/internal/testserver"
	"github.com/pubsub/pubsub/pubsubtest"
)

func main() {
	postgres := flag.Bool("postgres", false, "also provide PostgreSQL")
	flag.Parse()
	if err := run(*postgres, flag.Args()); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(postgres bool, command []string) error {
	if len(command) == 0 {
		return errors.New("usage: withservers [-postgres] COMMAND [ARGUMENT]")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	uri, database := cmp.Or(os.Getenv("PUBSUB_URI"), os.Getenv("PUBSUB_TEST_URI")), os.Getenv("DATABASE_URL")
	if uri == "" {
		fmt.Fprintln(os.Stderr, "Starting a throwaway RabbitMQ...")
		broker, err := pubsubtest.StartBroker(ctx, pubsubtest.BrokerOptions{})
		if err != nil {
			return err
		}
		defer broker.Close()
		uri = broker.URI()
	}
	if postgres && database == "" {
		fmt.Fprintln(os.Stderr, "Starting a throwaway PostgreSQL...")
		server, err := testserver.StartPostgres(ctx)
		if err != nil {
			return err
		}
		defer server.Close()
		database = server.DSN()
	}
	cmd := exec.CommandContext(ctx, command[0], command[1:]...)
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.Env = append(os.Environ(), "PUBSUB_URI="+uri, "DATABASE_URL="+database)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	if err := cmd.Run(); ctx.Err() == nil {
		return err
	}
	return nil
}
