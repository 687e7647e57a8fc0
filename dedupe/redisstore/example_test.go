package redisstore_test

import (
	"context"
	"log"

	"github.com/redis/go-redis/v9"

	"github.com/pubsub/pubsub/dedupe"
	"github.com/pubsub/pubsub/dedupe/redisstore"
)

func ExampleNew() {
	client := redis.NewClient(&redis.Options{Addr: "localhost:6379"})
	guard, err := dedupe.New(dedupe.Options{Store: redisstore.New(client)})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	err = guard.Do(context.Background(), "welcome:42", func(context.Context) error {
		log.Print("one worker in the fleet gets here")
		return nil
	})
	if err != nil {
		log.Print(err)
	}
}
