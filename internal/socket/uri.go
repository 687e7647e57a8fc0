package socket

import (
	"errors"
	"fmt"
	"net"
	"net/url"
	"strconv"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/mo"
)

// errMalformed stands in for the parsers' errors, which quote the password.
var errMalformed = errors.New("not a valid AMQP URI: write amqp://user:password@host:port/vhost, " +
	"and percent-encode any of : / ? # @ % or space in the user, password and vhost")

// Endpoint is a parsed URI.
type Endpoint struct {
	uri       amqp.URI
	heartbeat mo.Option[time.Duration]
}

// ParseURI checks an AMQP URI. Its errors never quote any part of the input.
func ParseURI(text string) (Endpoint, error) {
	// Secret files and environment variables often end in a newline.
	text = strings.TrimSpace(text)
	scheme, rest, _ := strings.Cut(text, "://")
	if !strings.EqualFold(scheme, "amqp") && !strings.EqualFold(scheme, "amqps") {
		return Endpoint{}, errors.New("not an AMQP URI: it must start with amqp:// or amqps://")
	}
	// A raw separator in the password can still parse, and would turn the
	// password into a host or vhost, which errors do show.
	if end := strings.IndexAny(rest, "/?#"); end >= 0 && strings.Contains(rest[end:], "@") {
		return Endpoint{}, errMalformed
	}
	parsed, err := url.Parse(text)
	if err != nil {
		return Endpoint{}, errMalformed
	}
	uri, err := amqp.ParseURI(text)
	if err != nil || uri.Port < 1 || uri.Port > 65535 || len(uri.Vhost) > 255 {
		return Endpoint{}, errMalformed
	}
	endpoint := Endpoint{uri: uri}
	// The driver parses this one, but keeps it to itself.
	if seconds, err := strconv.Atoi(parsed.Query().Get("heartbeat")); err == nil {
		endpoint.heartbeat = mo.Some(time.Duration(seconds) * time.Second)
	}
	return endpoint, nil
}

// Addr returns the host and port.
func (e Endpoint) Addr() string { return net.JoinHostPort(e.uri.Host, strconv.Itoa(e.uri.Port)) }

// Redact returns a URI in a form that is safe to show.
func Redact(text string) string {
	e, err := ParseURI(text)
	if err != nil {
		return "(invalid URI)"
	}
	return fmt.Sprintf("%s://%s@%s/%s", e.uri.Scheme, url.User(e.uri.Username), e.Addr(), url.PathEscape(e.uri.Vhost))
}
