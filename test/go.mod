module github.com/pubsub/pubsub/test

go 1.26.0

require github.com/pubsub/pubsub v0.0.0

replace github.com/pubsub/pubsub => ../
