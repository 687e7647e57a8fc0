package main

import "github.com/pubsub/pubsub"

// tableScenarios is the main table.
func tableScenarios() []scenario {
	confirmed := retrying(pubsub.EventuallyConsistentRetry)
	likeDriver := []target{goal(p50, 1.05, driver), goal(p99, 1.10, driver)}
	return []scenario{{
		name: "table/consume", title: "Consume and ack each message", job: consuming,
		targets: []target{goal(rate, 2), goal(cpu, 0.5)},
		contenders: []contender{
			entry(ours, "range", ourRange(nil, ourAck)),
			entry(ours, "Handle", ourHandle(pubsub.HandleOptions{}, nothing)),
			entry(driver, "one loop", driverConsume(1, acking(nothing))),
			entry(driver, "8 workers", driverConsume(8, acking(nothing))),
			entry(grmqLib, "1 worker", grmqConsume(1)),
			entry(grmqLib, "8 workers", grmqConsume(8)),
			entry(watermill, "1 subscription", watermillConsume(1)),
			entry(watermill, "4 subscriptions", watermillConsume(4)),
			reference("one ack for 128", driverConsume(1, ackingEvery(128))),
		},
	}, {
		name: "table/retry-loop", title: "Confirmed retry, one loop", job: moving(".retry."),
		targets: []target{goal(rate, 15), goal(rate, 15, grmqLib)},
		contenders: []contender{
			entry(ours, "range", ourRange(confirmed, ourReject)),
			entry(driver, "one loop", driverConsume(1, copying(retryCopy))),
			entry(grmqLib, "1 worker", grmqRetry(1)),
			entry(watermill, "1 subscription", watermillRetry(1)),
			reference("pipelined", driverConsume(1, pipelining(retryCopy))),
		},
	}, {
		name: "table/retry-workers", title: "Confirmed retry, peers with 64 workers", job: moving(".retry."),
		targets: []target{goal(rate, 2), goal(cpu, 0.5), goal(rate, 2, grmqLib), goal(cpu, 0.5, grmqLib)},
		contenders: []contender{
			entry(ours, "range", ourRange(confirmed, ourReject)),
			entry(driver, "64 workers", driverConsume(64, copying(retryCopy))),
			entry(grmqLib, "64 workers", grmqRetry(64)),
			entry(watermill, "64 subscriptions", watermillRetry(64)),
		},
	}, {
		name: "table/retry-transaction", title: "Transactional retry", job: moving(".retry."),
		targets: []target{goal(rate, 12)},
		contenders: []contender{
			entry(ours, "range", ourRange(retrying(pubsub.ConsistentRetry), ourReject)),
			entry(driver, "a commit a message", driverConsume(1, committingEvery(1))),
			reference("one commit for 128", driverConsume(1, committingEvery(128))),
		},
	}, {
		name: "table/publish", title: "Confirmed publish, 64 goroutines", job: publishing,
		targets: []target{goal(rate, 1.2, driver), goal(cpu, 0.6, driver), goal(rate, 1.5, watermill)},
		contenders: []contender{
			entry(ours, "Publish", publishers(64, ourSender)),
			entry(driver, "one channel", publishers(64, driverSender(1))),
			entry(driver, "4 channels", publishers(64, driverSender(4))),
			entry(driver, "64 channels", publishers(64, driverSender(64))),
			entry(grmqLib, "one channel", publishers(64, grmqSender)),
			entry(watermill, "pool of 64", publishers(64, watermillSender(64))),
		},
	}, {
		name: "table/publish-async", title: "Confirmed publish, many in flight", job: publishing,
		targets: []target{goal(rate, 1.2, driver), goal(cpu, 0.5, driver)},
		contenders: []contender{
			entry(ours, "PublishAsync", ourAsync()),
			entry(ours, "PublishBatch", ourBatches),
			entry(driver, "256 in flight", driverAsync(256)),
			entry(driver, "2,048 in flight", driverAsync(window)),
		},
	}, {
		name: "table/publish-one", title: "One publish at a time", job: publishing, longer: 2,
		targets: likeDriver,
		contenders: []contender{
			entry(ours, "Publish", publishers(1, ourSender)),
			entry(driver, "one channel", publishers(1, driverSender(1))),
			entry(grmqLib, "one channel", publishers(1, grmqSender)),
			entry(watermill, "pool of 1", publishers(1, watermillSender(1))),
		},
	}, {
		name: "table/idle", title: "Publish to delivery when idle", job: passing, longer: 2, paced: true, most: 20_000,
		targets: likeDriver,
		contenders: []contender{
			entry(ours, "Publish, range", idle(ourSender, ourListener)),
			entry(driver, "one loop", idle(driverSender(1), driverListener)),
			entry(grmqLib, "1 worker", idle(grmqSender, grmqListener)),
			entry(watermill, "1 subscription", idle(watermillSender(1), watermillListener)),
		},
	}}
}
