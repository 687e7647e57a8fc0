// Package pubsub is a RabbitMQ client that keeps one promise with its default
// options: a message that it has accepted is never lost, and no call outlives its
// context.
//
// A [Connection] redials for ever. A [Producer] on it publishes with confirms,
// and resends what an outage left unconfirmed. A [Consumer] yields one Go channel
// across every reconnect, or runs a [Handler]. A rejected [Delivery] waits on the
// broker for as long as its [RetryStrategy] says, and ends in a dead-letter queue.
//
// Delivery is at least once. A resent message keeps its MessageId, so that package
// dedupe can make its effect happen once.
//
// All three types are safe for concurrent use, and close in the same two ways.
// Shutdown takes no new work and waits for the work in hand. Close does not wait
// for the application, but still sends what was accepted or settled, for a few
// seconds at most.
package pubsub
