package pubsub

import (
	"log/slog"

	"github.com/pubsub/pubsub/internal/bridge"
	"github.com/pubsub/pubsub/internal/socket"
)

func init() {
	bridge.Inside = func(conn interface{ Name() string }) (*socket.Group, *slog.Logger) {
		c := conn.(*Connection)
		return c.sockets, c.log
	}
}
