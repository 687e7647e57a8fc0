package deadletter

import (
	"context"
	"errors"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/bridge"
	"github.com/pubsub/pubsub/internal/envelope"
	"github.com/pubsub/pubsub/internal/errs"
	"github.com/pubsub/pubsub/internal/message"
	"github.com/pubsub/pubsub/internal/pipeline"
	"github.com/pubsub/pubsub/internal/report"
	"github.com/pubsub/pubsub/internal/socket"
	"github.com/pubsub/pubsub/internal/wait"
)

// sender publishes with confirms. Unlike a Producer it fills in no property, and
// hands back the results in order, each with its T.
type sender[T any] struct {
	sockets   *socket.Group
	socket    *socket.Socket
	pipeline  *pipeline.Pipeline
	frameSize int
	flying    []*flight[T]
}

type flight[T any] struct {
	about T
	item  pipeline.Item
	done  chan struct{}
	err   error
}

func (f *flight[T]) Finished(err error) {
	f.err = err
	close(f.done)
}

func newSender[T any](ctx context.Context, conn *pubsub.Connection) (*sender[T], error) {
	sockets, log := bridge.Inside(conn)
	s := &sender[T]{sockets: sockets, socket: sockets.Apart("republish")}
	s.pipeline = pipeline.New(pipeline.Config{
		Socket: s.socket, Confirm: true, Mandatory: true, MaxCount: pipeline.DefaultMaxCount, MaxBytes: pipeline.DefaultMaxBytes,
		Health: report.New(log, "pubsub: not publishing, retrying", "pubsub: publishing"),
	})
	go func() { // nothing else ends the waiting when the Connection closes
		status, _ := s.socket.Status().Until(context.Background(), func(s socket.Status) bool { return s.Closed })
		s.pipeline.Close(errs.WithCause(pubsub.ErrClosed, status.Err))
	}()
	link, err := s.socket.Link(ctx)
	if err != nil {
		s.close(ctx)
		return nil, err
	}
	s.frameSize = link.FrameSize()
	return s, nil
}

func (s *sender[T]) close(ctx context.Context) {
	released := make(chan struct{})
	go func() {
		defer close(released)
		s.sockets.Release(s.socket)
	}()
	_ = wait.For(ctx, released)
}

// send returns once the message is in the window, or has its result.
func (s *sender[T]) send(ctx context.Context, about T, exchange, key string, msg amqp.Publishing) {
	size, err := message.Check(exchange, key, &msg)
	if err != nil {
		s.skip(about, err)
		return
	}
	f := s.enlist(about)
	f.item = pipeline.Item{Exchange: exchange, Key: key, Msg: msg, FrameSize: size, Ctx: ctx, Receiver: f}
	s.pipeline.Await(&f.item, s.pipeline.Submit(&f.item))
}

// revive sends a message to one queue, whose consumers see it as the original.
func (s *sender[T]) revive(ctx context.Context, about T, queue string, l *Letter) {
	s.send(ctx, about, amqp.DefaultExchange, queue, envelope.Revived(l.Exchange, l.RoutingKey, l.Publishing, queue, s.frameSize))
}

// skip gives a message that is not sent its turn among the results.
func (s *sender[T]) skip(about T, err error) { s.enlist(about).Finished(err) }

func (s *sender[T]) enlist(about T) *flight[T] {
	f := &flight[T]{about: about, done: make(chan struct{})}
	s.flying = append(s.flying, f)
	return f
}

// oldest is closed when collect has something to hand over. It may be nil.
func (s *sender[T]) oldest() <-chan struct{} {
	if len(s.flying) == 0 {
		return nil
	}
	return s.flying[0].done
}

// collect hands over the results that are in, and waits for more while over keep
// are outstanding. Each comes at the latest just after its context has ended.
func (s *sender[T]) collect(keep int, result func(T, error)) {
	for len(s.flying) > keep || wait.Closed(s.oldest()) {
		f := s.flying[0]
		<-f.done
		s.flying[0], s.flying = nil, s.flying[1:]
		if errors.Is(f.err, pubsub.ErrUnroutable) && !errors.Is(f.err, pubsub.ErrUnconfirmed) {
			// The pipeline's advice is for a Producer.
			f.err = fmt.Errorf("%w: %s", pubsub.ErrUnroutable, noRoute(f.item.Exchange, f.item.Key))
		}
		result(f.about, f.err)
	}
}

func noRoute(exchange, key string) string {
	if exchange == amqp.DefaultExchange {
		return fmt.Sprintf("there is no queue %q", key)
	}
	return fmt.Sprintf("exchange %q has no binding for key %q", exchange, key)
}
