package topology

import (
	"sync"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/errs"
	"github.com/pubsub/pubsub/internal/socket"
)

// duds are the bindings that were made in the instant in which their exchange was deleted.
// RabbitMQ 4.2 keeps such a binding. When the exchange is back it lists it, and takes binding
// again for a repeat, but routes nothing by it. Audits would walk into that sooner or later.
type duds struct {
	ids sync.Map
}

// avoid returns the step that adds b. It notes b if the exchange is gone right afterwards, and
// replaces it next time. Replacing it without cause would leave a gap in the routing.
func (d *duds) avoid(b Binding) Step {
	return stepFunc(func(link *socket.Link) error {
		if err := b.Apply(link); err != nil {
			return err
		}
		id := b.ID()
		if _, dud := d.ids.Load(id); dud { // only now, as unbinding does nothing without the exchange
			if err := unbinding(b).Apply(link); err != nil {
				return err
			}
			d.ids.Delete(id)
			return d.avoid(b).Apply(link)
		}
		if err := ExistingExchange(b.Source).Apply(link); errs.HasCode(err, amqp.NotFound) {
			d.ids.Store(id, struct{}{})
			return b.explain("bind", err)
		}
		return nil
	})
}
