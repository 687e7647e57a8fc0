// Telemetry sends and handles a steady stream of orders, some of which fail, and
// serves Prometheus metrics at /metrics and its health at /healthz.
//
// PUBSUB_URI names the broker (default amqp://guest:guest@localhost:5672/), and
// PORT the port on loopback (default 9464). It stops on SIGINT or SIGTERM.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.opentelemetry.io/otel/exporters/prometheus"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/otelpubsub"
)

const queue = "example.telemetry"

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the program at once
	if err := run(ctx); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	exporter, err := prometheus.New()
	if err != nil {
		return err
	}
	// For traces, also set TracerProvider and Propagator.
	telemetry, err := otelpubsub.New(otelpubsub.Options{
		MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(exporter)),
	})
	if err != nil {
		return err
	}
	conn, err := pubsub.NewConnection("telemetry-example", pubsub.ConnectionOptions{
		URI:             cmp.Or(os.Getenv("PUBSUB_URI"), "amqp://guest:guest@localhost:5672/"),
		Instrumentation: telemetry,
	})
	if err != nil {
		return err
	}
	defer conn.Close()
	consumer, err := pubsub.NewConsumer(conn, "billing", pubsub.ConsumerOptions{
		Queue:         pubsub.Queue{Name: queue},
		RetryStrategy: pubsub.NewConstantRetryStrategy(1, 200*time.Millisecond),
	})
	if err != nil {
		return err
	}
	producer, err := pubsub.NewProducer(conn, "shop", pubsub.ProducerOptions{})
	if err != nil {
		return err
	}

	listener, err := net.Listen("tcp", net.JoinHostPort("127.0.0.1", cmp.Or(os.Getenv("PORT"), "9464")))
	if err != nil {
		return err
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.Handler())
	mux.Handle("GET /healthz", health(producer, consumer))
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 5 * time.Second}
	defer server.Close()
	go func() {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			log.Print(err)
		}
	}()
	fmt.Printf("serving /metrics and /healthz at http://%s\n", listener.Addr())

	ctx, stop := context.WithCancel(ctx)
	var shop sync.WaitGroup
	shop.Go(func() { sendOrders(ctx, producer) })
	err = consumer.Handle(ctx, pubsub.JSON(bill), pubsub.HandleOptions{})
	stop()
	shop.Wait()

	grace, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	return errors.Join(err, conn.Shutdown(grace))
}

// health answers 200 while messages can flow both ways, and otherwise 503. Use it
// for readiness: the library mends an outage itself, and a restart would not help.
func health(producer *pubsub.Producer, consumer *pubsub.Consumer) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		sending, receiving := producer.Stats().State, consumer.Stats().State
		if sending != pubsub.StateReady || receiving != pubsub.StateReady {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		fmt.Fprintf(w, "producer: %s\nconsumer: %s\n", sending, receiving)
	}
}

type order struct{ Number int }

func sendOrders(ctx context.Context, producer *pubsub.Producer) {
	tick := time.Tick(200 * time.Millisecond)
	for number := 0; ; number++ {
		if err := pubsub.PublishJSON(ctx, producer, queue, order{number}); err != nil && ctx.Err() == nil {
			log.Print(err)
		}
		select {
		case <-tick:
		case <-ctx.Done():
			return
		}
	}
}

// bill fails for one order in twenty, so that there are retries and dead letters to see.
func bill(_ context.Context, o order, _ pubsub.Delivery) error {
	if o.Number%20 == 0 {
		return errors.New("the card was declined")
	}
	return nil
}
