package deadletter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"
	"github.com/samber/lo/parallel"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/bridge"
	"github.com/pubsub/pubsub/internal/errs"
	"github.com/pubsub/pubsub/internal/ladder"
	"github.com/pubsub/pubsub/internal/message"
	"github.com/pubsub/pubsub/internal/socket"
	"github.com/pubsub/pubsub/internal/topology"
	"github.com/pubsub/pubsub/internal/wait"
)

// Counts says where a queue's messages are. Those that a consumer holds are not
// counted, since AMQP does not tell.
type Counts struct {
	// Ready is how many wait for a consumer.
	Ready int `json:"ready"`
	// Consumers is how many are subscribed.
	Consumers int `json:"consumers"`
	// Deferred is how many wait for their first delivery: by the consumer's Defer,
	// or by a Delay on a message that was published straight to the queue.
	Deferred int `json:"deferred"`
	// Retrying is how many wait for a retry, or were postponed.
	Retrying int `json:"retrying"`
	// Dead is how many are in the dead-letter queue, if there is one.
	Dead int `json:"dead"`
}

// Status counts a queue's messages. It asks one queue after another, so a message
// that moves meanwhile can be missed or counted twice.
//
// The broker logs an error for each waiting queue that Status asks about in vain,
// so it suits a person better than a monitor.
func Status(ctx context.Context, conn *pubsub.Connection, queue string) (Counts, error) {
	if err := check(conn, queue); err != nil {
		return Counts{}, wrap(queue, err)
	}
	state, err := inspect(ctx, conn, queue)
	if err != nil {
		return Counts{}, wrap(queue, err)
	}
	dead, deadErr := countReady(ctx, conn, topology.DeadLetterName(queue))
	deferred, deferErr := countReady(ctx, conn, topology.DeferName(queue))
	delayed, delayErr := countWaiting(ctx, conn, ladder.QueueDelay, queue)
	retrying, retryErr := countWaiting(ctx, conn, ladder.Retry, queue)
	if err := cmp.Or(deadErr, deferErr, delayErr, retryErr); err != nil {
		return Counts{}, wrap(queue, err)
	}
	return Counts{Ready: state.Messages, Consumers: state.Consumers, Deferred: deferred + delayed, Retrying: retrying, Dead: dead}, nil
}

// Count returns the number of dead letters, without reading them.
func Count(ctx context.Context, conn *pubsub.Connection, queue string) (int, error) {
	if err := check(conn, queue); err != nil {
		return 0, wrap(queue, err)
	}
	state, err := inspect(ctx, conn, topology.DeadLetterName(queue))
	return state.Messages, wrap(queue, err)
}

// countWaiting adds up the rungs of a ladder, as far up as its exchanges go.
func countWaiting(ctx context.Context, conn *pubsub.Connection, kind ladder.Kind, queue string) (int, error) {
	var rungs []string
	for _, decade := range ladder.Decades(kind, queue) {
		if len(decade.Exchange) > message.MaxName {
			break
		}
		_, err := ask(ctx, conn, func(ch *amqp.Channel) (struct{}, error) {
			return struct{}{}, ch.ExchangeDeclarePassive(decade.Exchange, amqp.ExchangeHeaders, true, false, false, false, nil)
		})
		if errs.HasCode(err, amqp.NotFound) {
			break
		}
		if err != nil {
			return 0, err
		}
		rungs = append(rungs, decade.Rungs...)
	}
	counts, failures := lo.Unzip2(parallel.Map(rungs, func(rung string, _ int) lo.Tuple2[int, error] {
		return lo.T2(countReady(ctx, conn, rung))
	}))
	return lo.Sum(counts), cmp.Or(failures...)
}

// countReady counts a queue that need not exist.
func countReady(ctx context.Context, conn *pubsub.Connection, name string) (int, error) {
	state, err := inspect(ctx, conn, name)
	if errors.Is(err, ErrNoQueue) {
		return 0, nil
	}
	return state.Messages, err
}

func inspect(ctx context.Context, conn *pubsub.Connection, name string) (amqp.Queue, error) {
	state, err := ask(ctx, conn, func(ch *amqp.Channel) (amqp.Queue, error) { return inspectOn(ch, name) })
	return state, explain(name, err)
}

func inspectOn(ch *amqp.Channel, name string) (amqp.Queue, error) {
	return ch.QueueDeclarePassive(name, true, false, false, false, nil)
}

// ask makes one call on the connection's main socket.
func ask[T any](ctx context.Context, conn *pubsub.Connection, call func(*amqp.Channel) (T, error)) (none T, err error) {
	link, err := mainLink(ctx, conn)
	if err != nil {
		return none, err
	}
	return askOn(ctx, link, call)
}

func mainLink(ctx context.Context, conn *pubsub.Connection) (*socket.Link, error) {
	sockets, _ := bridge.Inside(conn)
	return sockets.Main().Link(ctx)
}

func askOn[T any](ctx context.Context, link *socket.Link, call func(*amqp.Channel) (T, error)) (T, error) {
	return wait.Acquire(ctx, func() (answer T, err error) {
		err = link.Call(func(ch *amqp.Channel) (err error) {
			answer, err = call(ch)
			return err
		})
		return answer, err
	}, func(T) {})
}

// explain turns the broker's "not found" into ErrNoQueue. The broker gives the
// same code for a queue whose node is down, which must not count as empty.
func explain(name string, err error) error {
	if errs.HasCode(err, amqp.NotFound) && strings.HasPrefix(errs.ChannelException(err).Reason, "NOT_FOUND - no queue") {
		return fmt.Errorf("%w: %q", ErrNoQueue, name)
	}
	return err
}
