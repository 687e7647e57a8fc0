module github.com/pubsub/pubsub/examples

go 1.26.0

require github.com/pubsub/pubsub v0.0.0

require (
	github.com/cenkalti/backoff/v4 v4.3.0 // indirect
	github.com/rabbitmq/amqp091-go v1.17.0 // indirect
	github.com/samber/lo v1.53.0 // indirect
	github.com/samber/mo v1.16.0 // indirect
	golang.org/x/text v0.22.0 // indirect
)

replace github.com/pubsub/pubsub => ../
