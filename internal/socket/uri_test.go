package socket

import (
	"fmt"
	"net/url"
	"strings"
	"testing"
	"time"
)

func TestURIsAsPeopleWriteThem(t *testing.T) {
	for given, want := range map[string]string{
		"amqp://localhost":                   "amqp://guest@localhost:5672/%2F",
		"amqps://u:p%2F@broker/shop\r\n":     "amqps://u@broker:5671/shop",
		"amqp://u:p@ss@[::1]:5673/%2f":       "amqp://u@[::1]:5673/%2F",
		"AMQP://u:p@broker/?heartbeat=3&x=y": "amqp://u@broker:5672/%2F",
	} {
		if got := Redact(given); got != want {
			t.Errorf("%q reads as %q, want %q", given, got, want)
		}
	}
	if e, _ := ParseURI("amqp://broker?heartbeat=0"); e.heartbeat.OrElse(time.Hour) != 0 {
		t.Errorf("the heartbeat is %v", e.heartbeat)
	}
}

func FuzzAPasswordNeverShows(f *testing.F) {
	for _, seed := range []string{"", "/", "1/", "?", "1#", "@", "@x/", "%", "%zz", " ", "\n", ":", "[", "@[::1]/"} {
		f.Add(seed, seed, "broker:5672/shop")
	}
	f.Fuzz(func(t *testing.T, before, after, rest string) {
		const secret = "hunter2"
		if unescaped, _ := url.PathUnescape(rest); strings.Contains(rest+unescaped, secret) {
			return
		}
		uri := "amqp://user:" + before + secret + after + "@" + rest
		endpoint, err := ParseURI(uri)
		if shown := fmt.Sprint(err, endpoint.Addr(), endpoint.uri.Vhost, Redact(uri)); strings.Contains(shown, secret) {
			t.Fatalf("%q shows as %q", uri, shown)
		}
	})
}
