module github.com/pubsub/pubsub

go 1.26.0

require (
	github.com/cenkalti/backoff/v4 v4.3.0
	github.com/rabbitmq/amqp091-go v1.17.0
	github.com/samber/lo v1.53.0
	github.com/samber/mo v1.16.0
)

require golang.org/x/text v0.22.0 // indirect
