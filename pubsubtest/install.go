package pubsubtest

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/pubsub/pubsub/internal/proc"
)

const homeEnv = "PUBSUB_RABBITMQ_HOME"

// ErrNotInstalled means that no RabbitMQ installation was found.
var ErrNotInstalled = errors.New("RabbitMQ is not installed")

// installation is where RabbitMQ and its Erlang are.
type installation struct {
	sbin   string // holds rabbitmq-server and rabbitmqctl
	erlang string // holds erl, epmd and erl_call
}

func findInstallation() (installation, error) {
	roots := slices.Concat(proc.Tools("rabbitmq"), proc.Path(), proc.Glob(
		"/usr/lib/rabbitmq", "/usr/lib/rabbitmq/lib/rabbitmq_server-*", "/opt/homebrew/opt/rabbitmq", "/usr/local/opt/rabbitmq"))
	cure := "run `make setup` in a pubsub checkout, or install the rabbitmq-server package (apt, dnf, conda-forge; " +
		"rabbitmq in Homebrew), or set " + homeEnv
	if home := os.Getenv(homeEnv); home != "" {
		roots, cure = []string{home}, fmt.Sprintf("%s=%q holds no sbin/rabbitmq-server", homeEnv, home)
	}

	// Packages put a wrapper on PATH that switches to the system's user and folders. The real scripts are those beside
	// rabbitmq-env; conda's wrapper is a link into that folder.
	for _, sbin := range proc.Homes(proc.Find(roots, "sbin/rabbitmq-server", "bin/rabbitmq-server", "rabbitmq-server")) {
		if _, err := os.Stat(filepath.Join(sbin, "rabbitmq-env")); err == nil {
			return withErlang(sbin)
		}
	}
	return installation{}, fmt.Errorf("%w: %s", ErrNotInstalled, cure)
}

// withErlang prefers the Erlang installed beside RabbitMQ, since each RabbitMQ runs on only a few Erlang versions.
func withErlang(sbin string) (installation, error) {
	roots := slices.Concat([]string{filepath.Join(sbin, "..", "..", "erlang", "bin")}, proc.Path(),
		proc.Glob("/opt/homebrew/opt/erlang*/bin", "/usr/local/opt/erlang*/bin"))
	for _, dir := range proc.Homes(proc.Find(roots, "erl")) {
		if len(proc.Find([]string{dir}, "epmd", "erl_call")) == 2 {
			return installation{sbin: sbin, erlang: dir}, nil
		}
	}
	return installation{}, fmt.Errorf("%w: found %s, but no Erlang with erl, epmd and erl_call: put one on PATH", ErrNotInstalled, sbin)
}
