module github.com/pubsub/pubsub/dedupe/redisstore

go 1.26.0

require (
	github.com/redis/go-redis/v9 v9.24.1
	github.com/pubsub/pubsub v0.0.0-20270102144953-d05878f2a7d9
)

require (
	github.com/cenkalti/backoff/v4 v4.3.0 // indirect
	github.com/cespare/xxhash/v2 v2.3.0 // indirect
	github.com/rabbitmq/amqp091-go v1.17.0 // indirect
	github.com/samber/lo v1.53.0 // indirect
	github.com/samber/mo v1.16.0 // indirect
	go.uber.org/atomic v1.12.0 // indirect
	golang.org/x/sys v0.50.0 // indirect
	golang.org/x/text v0.22.0 // indirect
)

replace github.com/pubsub/pubsub => ../..
