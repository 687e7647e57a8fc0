package main

import (
	"slices"

	"github.com/pubsub/pubsub"
)

// duel is a scenario in which this library must be no slower than hand-written code.
func duel(name, title string, j job, l load, contenders ...contender) scenario {
	return scenario{
		name: "wide/" + name, title: title, job: j, load: l, contenders: contenders,
		targets: []target{goal(rate, 1, driver)},
	}
}

func (s scenario) upTo(most int) scenario {
	s.most = most
	return s
}

// wideScenarios is every feature, and the main ones under other loads.
func wideScenarios() []scenario {
	return slices.Concat(handlerScenarios(), featureScenarios(), telemetryScenarios(), loadScenarios(), storeScenarios())
}

func handlerScenarios() []scenario {
	const workers = 64
	slow := func(s scenario) scenario {
		s.ideal, s.longer = workers/handlerTime.Seconds(), 2
		return s
	}
	withKeys := load{keys: 1000}
	layers := slices.Repeat([]pubsub.Middleware{passHandler}, 3)
	return []scenario{
		duel("handle/workers", "8 workers, and 3 layers of middleware", consuming, load{},
			entry(ours, "8 workers", ourHandle(pubsub.HandleOptions{Concurrency: 8}, nothing)),
			entry(ours, "with middleware", ourHandle(pubsub.HandleOptions{Concurrency: 8, Middleware: layers}, nothing)),
			entry(driver, "8 workers", driverConsume(8, acking(nothing)))),
		duel("handle/keyed", "8 workers, in order for each of 1,000 keys", consuming, withKeys,
			entry(ours, "OrderingKey", ourHandle(keyed(8), nothing)),
			entry(driver, "hashed to workers", driverKeyed(8, nothing))),
		duel("handle/batch", "Batches of 100", consuming, load{},
			entry(ours, "HandleBatch", ourHandleBatch),
			entry(driver, "one ack for 100", driverConsume(1, ackingEvery(handlerBatch)))),
		duel("handle/json", "Decode JSON", consuming, load{json: true},
			entry(ours, "JSON", ourJSONHandle),
			entry(driver, "one loop", driverConsume(1, acking(decoding)))),
		duel("handle/out-of-order", "Ack each 64 in reverse", consuming, load{},
			entry(ours, "range", ourReversed),
			entry(driver, "one loop", driverConsume(1, ackingReversed))),
		slow(duel("handle/slow", "64 workers, 10 ms handler", consuming, load{},
			entry(ours, "Handle", ourHandle(pubsub.HandleOptions{Concurrency: workers}, sleeping)),
			entry(driver, "64 workers", driverConsume(workers, acking(sleeping))))),
		slow(duel("handle/slow-keyed", "64 workers, 10 ms handler, 1,000 keys", consuming, withKeys,
			entry(ours, "OrderingKey", ourHandle(keyed(workers), sleeping)),
			entry(driver, "hashed to workers", driverKeyed(workers, sleeping)))),
	}
}

func featureScenarios() []scenario {
	layers := slices.Repeat([]pubsub.ProducerMiddleware{passPublish}, 3)
	return []scenario{
		duel("publish/json", "Publish JSON, 64 goroutines", publishing, load{},
			entry(ours, "PublishJSON", publishers(64, ourJSONSender)),
			entry(driver, "one channel", publishers(64, driverJSONSender))),
		duel("publish/middleware", "Publish through 3 layers of middleware, 64 goroutines", publishing, load{},
			entry(ours, "Publish", publishers(64, ourSenderWith(pubsub.ProducerOptions{Middleware: layers}))),
			entry(driver, "one channel", publishers(64, driverSender(1)))),
		duel("publish/middleware-async", "Publish through 3 layers of middleware, many in flight", publishing, load{},
			entry(ours, "PublishAsync", ourAsync(layers...)),
			entry(driver, "2,048 in flight", driverAsync(window))),
		duel("delay", "Delayed publish", storing(".delay."), load{},
			entry(ours, "PublishAsync", ourDelayed),
			entry(driver, "one fixed delay", driverDelayed)),
		duel("defer", "Publish, defer by 20 ms, and consume", passing, load{},
			entry(ours, "Defer", ourDeferred),
			entry(driver, "a queue with a TTL", driverDeferred)),
		duel("dead-letter", "Dead-letter with a cause", moving(".deadLetter"), load{},
			entry(ours, "DeadLetter", ourRange(nil, ourDeadLetter)),
			entry(driver, "pipelined", driverConsume(1, pipelining(deadCopy)))),
		duel("bindings/add", "Add a binding", bound, load{},
			entry(ours, "AddBinding", ourBind),
			entry(ours, "SetBindings", ourSetBindings),
			entry(driver, "QueueBind", driverBind)).upTo(5000),
		duel("bindings/remove", "Remove a binding", unbound, load{},
			entry(ours, "RemoveBinding", ourUnbind),
			entry(driver, "QueueUnbind", driverUnbind)).upTo(5000),
		duel("start-up", "Connect, declare, subscribe, publish once and close", storing(".out"), load{},
			entry(ours, "default options", restarts(ourLife)),
			entry(driver, "two connections", restarts(driverLife))).upTo(1000),
		duel("defaults/consume", "Consume with default options", consuming, load{prefetch: 128},
			entry(ours, "range", ourRange(defaultPrefetch, ourAck)),
			entry(driver, "prefetch 128", driverConsume(1, acking(nothing)))),
	}
}

func loadScenarios() []scenario {
	var scenarios []scenario
	for _, l := range []struct {
		name, title string
		load
	}{
		{"16B", "16 B bodies", load{bodySize: 16}},
		{"4KiB", "4 KiB bodies", load{bodySize: 4 << 10}},
		{"64KiB", "64 KiB bodies", load{bodySize: 64 << 10}},
		{"1MiB", "1 MiB bodies", load{bodySize: 1 << 20}},
		{"headers", "32 headers", load{headers: 32}},
		{"classic", "a classic queue", load{classic: true}},
		{"tls", "TLS", load{route: overTLS}},
		{"2ms", "a 2 ms round trip", load{route: throughProxy}},
	} {
		scenarios = append(scenarios,
			duel(l.name+"/consume", "Consume with "+l.title, consuming, l.load,
				entry(ours, "range", ourRange(nil, ourAck)),
				entry(driver, "one loop", driverConsume(1, acking(nothing)))),
			duel(l.name+"/publish", "Publish with "+l.title, publishing, l.load,
				entry(ours, "PublishAsync", ourAsync()),
				entry(driver, "2,048 in flight", driverAsync(window))))
	}
	return append(scenarios,
		duel("2ms/retry", "Confirmed retry with a 2 ms round trip", moving(".retry."), load{route: throughProxy},
			entry(ours, "range", ourRange(retrying(pubsub.EventuallyConsistentRetry), ourReject)),
			entry(driver, "pipelined", driverConsume(1, pipelining(retryCopy)))))
}
