// Package bridge lets the module's other packages use the inside of a
// pubsub.Connection without making it public.
package bridge

import (
	"log/slog"

	"github.com/pubsub/pubsub/internal/socket"
)

// Inside returns the sockets and the logger of a *pubsub.Connection, which this
// package cannot import. Package pubsub sets it.
var Inside func(conn interface{ Name() string }) (*socket.Group, *slog.Logger)
