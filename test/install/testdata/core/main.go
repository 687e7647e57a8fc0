// Core uses the root package alone, to show what that compiles in.
package main

import "github.com/pubsub/pubsub"

func main() { println(pubsub.MaxDelay) }
