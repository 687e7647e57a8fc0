package topology

import (
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/errs"
	"github.com/pubsub/pubsub/internal/socket"
)

// inlet is the way from a consumer's bindings into its queue: direct, or
// through the defer queue.
//
// AMQP cannot move a binding in one step, and in two steps a message is doubled
// or dropped. So with a delay, bindings lead to a fanout exchange that acts as
// a switch:
//
//	binding ─▶ exchange q.defer ─▶ queue q.defer ─(TTL)─▶ queue q
//	                 └─(alternate)─▶ exchange q.direct ─▶ queue q
//
// While the defer queue is not bound to the switch, the old and the new binding
// both lead to q, which takes a message once however many routes reach it.
// Binding or unbinding the defer queue then moves all traffic at once.
type inlet struct {
	queue     string
	delay     time.Duration
	deferable bool        // the queue is one that another deployment may have deferred
	forbidden atomic.Bool // this user may not touch the switch, and so never made it
	noSwitch  atomic.Bool // it was looked for, and is not there
	duds      duds
}

// direct returns b as a binding straight to the queue.
func (in *inlet) direct(b Binding) Binding {
	b.Destination = in.queue
	return b
}

// switched returns b as a binding to the switch.
func (in *inlet) switched(b Binding) Binding {
	b.Destination, b.ToExchange = DeferName(in.queue), true
	return b
}

func (in *inlet) deferral() Binding {
	return Binding{Source: DeferName(in.queue), Destination: DeferName(in.queue)}
}

// before returns the steps that come before the bindings.
func (in *inlet) before() []Step {
	if in.delay == 0 {
		return []Step{in.cleanUp(in.deferral())}
	}
	bypass := in.queue + ".direct"
	return []Step{
		WaitingQueue(DeferName(in.queue), in.delay, amqp.DefaultExchange, in.queue),
		Fanout(bypass),
		Binding{Source: bypass, Destination: in.queue},
		Fanout(DeferName(in.queue)).OrElse(bypass),
	}
}

// after returns the steps that come after the bindings.
func (in *inlet) after() []Step {
	if in.delay == 0 {
		return nil
	}
	return []Step{in.deferral()}
}

func (in *inlet) bind(b Binding) []Step {
	if in.delay == 0 {
		return []Step{in.duds.avoid(in.direct(b))}
	}
	return []Step{in.duds.avoid(in.switched(b)), unbinding(in.direct(b))}
}

func (in *inlet) unbind(b Binding) []Step {
	if in.delay == 0 {
		return []Step{unbinding(in.direct(b)), in.ifSwitchExists(in.cleanUp(in.switched(b)))}
	}
	return []Step{unbinding(in.direct(b)), unbinding(in.switched(b))}
}

// cleanUp removes a binding that a deployment with a delay may have left.
func (in *inlet) cleanUp(b Binding) Step {
	return stepFunc(func(link *socket.Link) error {
		if !in.deferable || in.forbidden.Load() {
			return nil
		}
		err := unbinding(b).Apply(link)
		if errs.HasCode(err, amqp.AccessRefused) {
			in.forbidden.Store(true)
			return nil
		}
		return err
	})
}

// ifSwitchExists saves most consumers a second request for each removal.
func (in *inlet) ifSwitchExists(step Step) Step {
	return stepFunc(func(link *socket.Link) error {
		if !in.deferable || in.noSwitch.Load() {
			return nil
		}
		if errs.HasCode(ExistingExchange(DeferName(in.queue)).Apply(link), amqp.NotFound) {
			in.noSwitch.Store(true)
			return nil
		}
		return step.Apply(link)
	})
}

type stepFunc func(*socket.Link) error

func (f stepFunc) Apply(link *socket.Link) error { return f(link) }
