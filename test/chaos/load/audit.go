package load

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/pubsub/pubsub/internal/wait"
	"github.com/pubsub/pubsub/pubsubtest"
	"github.com/pubsub/pubsub/test/chaos/ledger"
)

// BrokerOptions sets how long the broker waits before it repeats a failed move out of a waiting queue. As shipped that
// is three minutes, and a restart often causes such a failure: a waiting queue can be up before its target.
func BrokerOptions(repeatMove time.Duration) pubsubtest.BrokerOptions {
	return pubsubtest.BrokerOptions{
		AdvancedConfig: fmt.Sprintf("[{rabbit, [{dead_letter_worker_publisher_confirm_timeout, %d}]}].", repeatMove.Milliseconds()),
	}
}

// Audit waits for the consumers to empty the queues, collects the dead letters, and has the ledger checked. The
// producers must have stopped.
//
// A message can move between two queues as they are counted, so Audit goes on looking for missing messages
// until patience has run out.
func Audit(ctx context.Context, config Config, node *pubsubtest.Broker, slack, patience time.Duration) (ledger.Report, error) {
	var dead []string
	for _, lane := range config.Lanes {
		dead = append(dead, lane.Name+".deadLetter")
	}
	var giveUp time.Time
	for {
		if err := awaitEmpty(ctx, node, dead); err != nil {
			return ledger.Report{}, err
		}
		if giveUp.IsZero() {
			giveUp = time.Now().Add(patience)
		}
		last := !time.Now().Before(giveUp)
		if err := ledger.CollectDead(ctx, config.Dir, node.URI(), dead); err != nil {
			return ledger.Report{}, err
		}
		report, err := ledger.Check(config.Dir, slack)
		if err != nil || last || len(report.Violations[ledger.Lost]) == 0 {
			return report, err
		}
		if err := wait.Sleep(ctx, patience/100); err != nil {
			return report, err
		}
	}
}

// AwaitLadders waits until the producers have declared the queues that delayed messages wait in. Faults must not start
// before that: a quorum queue whose node is killed while creating it may never run again, and no client can mend that.
func AwaitLadders(ctx context.Context, config Config, node *pubsubtest.Broker) error {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	prefixes := []string{exchange.Name + ".exchangeDelay."}
	for _, lane := range config.Lanes {
		prefixes = append(prefixes, lane.Name+".delay.")
	}
	for _, prefix := range prefixes {
		for _, queue := range []string{prefix + "100ms", prefix + "2s"} {
			for _, err := node.Queue(ctx, queue); err != nil; _, err = node.Queue(ctx, queue) {
				if wait.Sleep(ctx, 50*time.Millisecond) != nil {
					return err
				}
			}
		}
	}
	return wait.Sleep(ctx, time.Second) // the node does not say when a new queue is wholly on disk
}

// awaitEmpty waits until one pass finds every queue empty, other than those to skip.
func awaitEmpty(ctx context.Context, node *pubsubtest.Broker, skip []string) error {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	queues, err := node.Queues(ctx)
	if err != nil {
		return err
	}
	queues = slices.DeleteFunc(queues, func(name string) bool { return slices.Contains(skip, name) })
	for i, empty := 0, 0; empty < len(queues); {
		name := queues[i%len(queues)]
		info, err := node.Queue(ctx, name)
		if err != nil {
			return err
		}
		if info.Ready+info.Unacked+info.Moving == 0 {
			i, empty = i+1, empty+1
			continue
		}
		empty = 0
		if err := wait.Sleep(ctx, 200*time.Millisecond); err != nil {
			return fmt.Errorf("queue %s is still not empty, %+v: %w", name, info, err)
		}
	}
	return nil
}
