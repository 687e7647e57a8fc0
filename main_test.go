package pubsub_test

import (
	"strings"
	"testing"

	"github.com/pubsub/pubsub/internal/testkit"
	"github.com/pubsub/pubsub/pubsubtest"
)

func TestMain(m *testing.M) { pubsubtest.Main(m) }

// rig starts a parallel test on the shared broker.
func rig(t *testing.T) *testkit.Rig {
	t.Parallel()
	return testkit.New(t)
}

// inspectedRig is rig for a test that looks inside the broker.
func inspectedRig(t *testing.T) *testkit.Rig {
	t.Parallel()
	return testkit.Shared(t)
}

func logged(r *testkit.Rig, phrase string) bool { return strings.Contains(r.Logs.String(), phrase) }
