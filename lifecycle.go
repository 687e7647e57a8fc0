package pubsub

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/samber/lo"
	"github.com/samber/lo/parallel"
)

const (
	// closeGrace is how long Close waits for the broker to confirm what was accepted.
	closeGrace = 3 * time.Second
	// setUpPatience is how long a constructor waits for a channel on a broker
	// that seems reachable, before it leaves the rest to the background.
	setUpPatience = 10 * time.Second
	// maxLabel leaves room for a suffix in a consumer tag.
	maxLabel = 200
)

// State is what a Connection, Producer or Consumer is doing.
type State string

// The states.
const (
	// StateConnecting is the state before the first set-up and during an outage.
	StateConnecting State = "connecting"
	// StateReady means that it is working.
	StateReady State = "ready"
	// StateBlocked means that a broker alarm is holding up publishing.
	StateBlocked State = "blocked"
	// StatePaused is the state of a Consumer between Pause and Resume.
	StatePaused State = "paused"
	// StateClosed means that it is closed or closing.
	StateClosed State = "closed"
)

func stateOf(closed, ready, blocked bool) State {
	return lo.If(closed, StateClosed).ElseIf(blocked, StateBlocked).ElseIf(ready, StateReady).Else(StateConnecting)
}

var errNoConnection = errors.New("the Connection is nil")

// checkLabel checks the name of a connection, producer or consumer.
func checkLabel(name string) error {
	if len(name) > maxLabel {
		return fmt.Errorf("the name is %d bytes long, over the limit of %d", len(name), maxLabel)
	}
	return nil
}

// together calls fn for all members at once, and waits for them.
func together[T *Consumer | *Producer](members []T, fn func(T) error) error {
	return errors.Join(parallel.Map(members, func(member T, _ int) error { return fn(member) })...)
}

// withinGrace runs a shutdown for as long as Close may take.
func withinGrace(shutdown func(context.Context) error) error {
	grace, cancel := context.WithTimeout(context.Background(), closeGrace)
	defer cancel()
	return shutdown(grace)
}
