package dedupe_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/dedupe"
)

// The application's own.
var (
	db       *sql.DB
	consumer *pubsub.Consumer
)

// Only success marks a key done.
func ExampleGuard_Do() {
	guard, err := dedupe.New(dedupe.Options{})
	if err != nil {
		log.Fatal(err)
	}
	for delivery := range 3 {
		err := guard.Do(context.Background(), "welcome:42", func(context.Context) error {
			if delivery == 0 {
				return errors.New("the mail server is down")
			}
			fmt.Println("mail sent")
			return nil
		})
		fmt.Println(delivery, err)
	}
	// Output:
	// 0 the mail server is down
	// mail sent
	// 1 <nil>
	// 2 <nil>
}

func ExampleGuard_Middleware() {
	guard, err := dedupe.New(dedupe.Options{})
	if err != nil {
		log.Fatal(err)
	}
	err = consumer.Handle(context.Background(), func(_ context.Context, msg pubsub.Delivery) error {
		fmt.Println("first sight of", msg.MessageId)
		return nil
	}, pubsub.HandleOptions{Middleware: []pubsub.Middleware{guard.Middleware(nil)}})
	if err != nil {
		log.Fatal(err)
	}
}

func ExampleInbox_Middleware() {
	inbox, err := dedupe.NewInbox(db, dedupe.InboxOptions{Dialect: dedupe.Postgres})
	if err != nil {
		log.Fatal(err)
	}
	type payment struct{ Account, Amount int64 }
	credit := pubsub.JSON(func(ctx context.Context, p payment, _ pubsub.Delivery) error {
		_, err := dedupe.Tx(ctx).ExecContext(ctx, "UPDATE accounts SET balance = balance + $1 WHERE id = $2", p.Amount, p.Account)
		return err
	})
	err = consumer.Handle(context.Background(), credit, pubsub.HandleOptions{Middleware: []pubsub.Middleware{inbox.Middleware(nil)}})
	if err != nil {
		log.Fatal(err)
	}
}
