package ledger

import (
	"context"
	"errors"
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

// CollectDead moves what is in the given dead-letter queues into the ledger, with the plain driver.
func CollectDead(ctx context.Context, dir, uri string, queues []string) (err error) {
	w, err := NewWriter(dir, "dead")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, w.Close()) }()
	conn, err := amqp.Dial(uri)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.CloseDeadline(time.Now()) })()
	for _, queue := range queues {
		if err := collect(w, conn, queue); err != nil {
			return fmt.Errorf("read %s: %w", queue, err)
		}
	}
	return nil
}

func collect(w *Writer, conn *amqp.Connection, queue string) error {
	ch, err := conn.Channel()
	if err != nil {
		return err
	}
	state, err := ch.QueueDeclarePassive(queue, false, false, false, false, nil)
	if err != nil || state.Messages == 0 {
		return err
	}
	deliveries, err := ch.Consume(queue, queue, true, false, false, false, nil)
	if err != nil {
		return err
	}
	seen := 0
	for d := range deliveries {
		w.Add(Record{Kind: deadKind(d.Headers), ID: d.MessageId, At: time.Now(), Sum: Checksum(d.Body)})
		// What has come since the count is still read: the Go channel closes once it is empty.
		if seen++; seen == state.Messages {
			if err := ch.Cancel(queue, false); err != nil {
				return err
			}
		}
	}
	return ch.Close()
}

func deadKind(headers amqp.Table) Kind {
	deaths, _ := headers["x-death"].([]any)
	for _, death := range deaths {
		if table, _ := death.(amqp.Table); table["reason"] == "delivery_limit" {
			return OverLimit
		}
	}
	return DeadLetter
}
