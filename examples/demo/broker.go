package main

import (
	"context"
	"fmt"
	"os"

	"github.com/pubsub/pubsub/pubsubtest"
)

// broker is a RabbitMQ that the demo can take away and give back.
type broker struct {
	uri     string
	fail    func() error
	recover func(context.Context) error
	close   func()
}

func startBroker(ctx context.Context) (*broker, error) {
	if uri := os.Getenv("PUBSUB_TEST_URI"); uri != "" {
		return ownBroker(uri)
	}
	fmt.Println("Starting a throwaway RabbitMQ...")
	node, err := pubsubtest.StartBroker(ctx, pubsubtest.BrokerOptions{AdvancedConfig: pubsubtest.QuickDeadLettering})
	if err != nil {
		return nil, err
	}
	fmt.Printf("RabbitMQ %s is up at %s.\n", node.Version(), node.Addr())
	return &broker{
		uri: node.URI(), close: func() { _ = node.Close() },
		fail:    func() error { say("kill -9 %d", node.PID()); return node.Kill() },
		recover: func(ctx context.Context) error { say("starting the broker again"); return node.Start(ctx) },
	}, nil
}

// ownBroker is not the demo's to kill, so the demo cuts the way to it instead.
func ownBroker(uri string) (*broker, error) {
	fmt.Println("Using the broker in PUBSUB_TEST_URI. The demo's queues start with \"demo.\".")
	proxy, err := pubsubtest.StartProxy(uri)
	if err != nil {
		return nil, err
	}
	return &broker{
		uri: proxy.URI(), close: func() { _ = proxy.Close() },
		fail:    func() error { say("cutting the network"); proxy.Refuse(); return nil },
		recover: func(context.Context) error { say("restoring the network"); proxy.Restore(); return nil },
	}, nil
}
