package testserver

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/pubsub/pubsub/internal/proc"
)

// nobody is the account that PostgreSQL runs under in place of root, which it refuses.
const nobody = 65534

// StartPostgres starts a PostgreSQL server. Its commits survive Kill, but are not synced to the disk. The context bounds
// the start, not the server's life. The caller must Close it.
func StartPostgres(ctx context.Context) (*Server, error) {
	return launch(ctx, "postgres", 1, func(ctx context.Context, s *Server) error {
		found, err := s.find([]string{
			"/usr/lib/postgresql/*", "/usr/pgsql-*", "/opt/homebrew/opt/postgresql*", "/usr/local/opt/postgresql*",
		}, "initdb")
		if err != nil {
			return err
		}
		homes := proc.Homes(found)
		bin := homes[0]
		if os.Geteuid() == 0 {
			i := slices.IndexFunc(homes, openToAll)
			if i < 0 {
				return fmt.Errorf("root must run it as nobody, who cannot reach %s: install the system's package", bin)
			}
			bin, s.command.User = homes[i], &proc.User{UID: nobody, GID: nobody}
			if err := os.Chown(s.box.Dir, nobody, nobody); err != nil {
				return err
			}
		}
		// The user's PG variables are meant for another server. Without a valid locale it will not start on macOS.
		s.command.Env = append(slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "PG") }), "LC_ALL=C")
		s.command.QuitFirst = true

		// Any local user can reach the port, and a superuser can run programs, so the login has a password.
		password := rand.Text()
		if err := os.WriteFile(s.path("password"), []byte(password), 0o644); err != nil { // the folder is private
			return err
		}
		s.command.Path = filepath.Join(bin, "initdb")
		s.command.Args = []string{
			"-D", s.path("data"), "-U", "postgres", "--auth=password", "--pwfile=" + s.path("password"), "--encoding=UTF8", "--no-sync",
		}
		if err := proc.Run(ctx, s.command); err != nil {
			return err
		}

		s.command.Path = filepath.Join(bin, "postgres")
		s.command.Args = []string{
			"-D", s.path("data"), "-h", "127.0.0.1", "-p", strconv.Itoa(s.box.Ports[0]),
			"-c", "unix_socket_directories=", "-c", "fsync=off", "-c", "max_connections=300",
		}
		s.dsn = "postgres://postgres:" + password + "@" + s.Addr() + "/postgres?sslmode=disable"
		// A ready server answers a start-up message with an authentication request; one in recovery, with an error.
		s.ready = func(ctx context.Context) error { return s.expectByte(ctx, postgresStartup(), 0, 'R') }
		return nil
	})
}

func postgresStartup() string {
	const body = "\x00\x03\x00\x00user\x00postgres\x00\x00" // protocol 3.0
	return string(binary.BigEndian.AppendUint32(nil, uint32(4+len(body)))) + body
}

// openToAll reports whether any user may enter the folder at the absolute path.
func openToAll(path string) bool {
	info, err := os.Stat(path)
	if err != nil || info.Mode()&0o001 == 0 {
		return false
	}
	parent := filepath.Dir(path)
	return parent == path || openToAll(parent)
}
