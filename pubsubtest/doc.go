// Package pubsubtest tests programs against a real RabbitMQ, and against the ways in which it fails.
//
// A [Broker] is a throwaway node with its own data folder and loopback ports, which can be stopped, killed, restarted,
// put under an alarm and inspected. A [Cluster] is several of them. A [Proxy] stands between a client and a broker and
// cuts, drops, stalls or delays their traffic. [Main] and [SharedURI] share one node among a package's tests.
//
// Unit tests need no broker: [NewDelivery] and [Handle] record how a delivery is settled, and a [Producer] records what
// is published.
//
// No process or folder outlives the program that started it, even if that program is killed.
//
// # Finding RabbitMQ
//
// RabbitMQ 3.10 or later must be installed, on Linux or macOS; it need not be running. The first of these is used:
//
//  1. the folder named by PUBSUB_RABBITMQ_HOME: a conda environment, or the folder that holds sbin/rabbitmq-server;
//  2. .tools/rabbitmq, in the working directory or any above it;
//  3. PATH, then the places where Debian, Fedora and Homebrew put it.
//
// The proxy, and a broker of your own named by PUBSUB_TEST_URI, need no installation and work on every system.
package pubsubtest
