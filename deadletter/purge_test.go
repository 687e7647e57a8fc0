package deadletter_test

import (
	"testing"

	"github.com/samber/lo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/deadletter"
	"github.com/pubsub/pubsub/internal/testkit"
)

func TestAPurgeThatIsStoppedOrSelectsNoIDDeletesNothing(t *testing.T) {
	t.Parallel()
	r := testkit.Shared(t)
	conn := r.Connect()
	p, c := r.Pair(conn, pubsub.ConsumerOptions{})
	r.Send(p, "k", "body")
	r.Must(r.Next(c).Reject(false))
	r.AwaitCounts(r.Queue+".deadLetter", 1, 0)
	stopped := make(chan struct{})
	close(stopped)
	testkit.ErrorIs(t, lo.T2(deadletter.Purge(r.Ctx(), conn, r.Queue, deadletter.Options{Stop: stopped})).B, deadletter.ErrStopped)
	noIDs := deadletter.Options{Filter: deadletter.Filter{IDs: []string{}}}
	testkit.ErrorSays(t, lo.T2(deadletter.Purge(r.Ctx(), conn, r.Queue, noIDs)).B, "Filter.IDs is empty")
	r.AwaitCounts(r.Queue+".deadLetter", 1, 0)
}
