package testserver

import (
	"context"
	"crypto/rand"
	"os"
	"slices"
	"strconv"

	"github.com/pubsub/pubsub/internal/proc"
)

// StartMariaDB starts a MariaDB server. Its commits survive Kill, but are not synced to the disk one by one. The context
// bounds the start, not the server's life. The caller must Close it.
func StartMariaDB(ctx context.Context) (*Server, error) {
	return launch(ctx, "mariadb", 1, func(ctx context.Context, s *Server) error {
		places := []string{"/usr", "/opt/homebrew/opt/mariadb", "/usr/local/opt/mariadb"}
		installers, err := s.find(places, "mariadb-install-db")
		if err != nil {
			return err
		}
		servers, err := s.find(places, "mariadbd")
		if err != nil {
			return err
		}

		// Servers that share a tmpdir delete each other's temporary tables as they start.
		common := []string{
			"--no-defaults", "--datadir=" + s.path("data"), "--tmpdir=" + s.box.Dir,
			"--innodb-log-file-size=32M", "--innodb-flush-log-at-trx-commit=2",
		}
		if os.Geteuid() == 0 {
			common = append(common, "--user=root")
		}
		s.command.Path, s.command.Args = installers[0], slices.Concat(common, []string{"--skip-test-db", "--skip-name-resolve"})
		if err := proc.Run(ctx, s.command); err != nil {
			return err
		}

		password := rand.Text()
		setup := "CREATE DATABASE IF NOT EXISTS pubsub;\n" +
			"GRANT ALL ON *.* TO pubsub@'127.0.0.1' IDENTIFIED BY '" + password + "' WITH GRANT OPTION;\n"
		if err := os.WriteFile(s.path("init.sql"), []byte(setup), 0o600); err != nil {
			return err
		}
		s.command.Path = servers[0]
		s.command.Args = slices.Concat(common, []string{
			"--bind-address=127.0.0.1", "--port=" + strconv.Itoa(s.box.Ports[0]), "--skip-name-resolve",
			"--socket=mariadb.sock", // in the data folder: an absolute path could be too long for a socket
			"--init-file=" + s.path("init.sql"), "--character-set-server=utf8mb4", "--max-connections=300",
		})
		s.dsn = "pubsub:" + password + "@tcp(" + s.Addr() + ")/pubsub"
		// It greets clients, with protocol version 10 after a 4-byte header, only once the init file has run.
		s.ready = func(ctx context.Context) error { return s.expectByte(ctx, "", 4, 10) }
		return nil
	})
}
