package deadletter

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/msgjson"
)

// formatVersion is the version of the lines that Export writes and Import reads.
const formatVersion = 1

// line is one message in JSON Lines. One that was written by hand has no Version.
type line struct {
	Version int   `json:"version,omitempty"`
	Dead    *fate `json:"dead,omitempty"`
	msgjson.Record
}

type fate struct {
	Queue    msgjson.Text `json:"queue"`
	Cause    msgjson.Text `json:"cause"`
	Attempts int          `json:"attempts"`
	At       msgjson.Time `json:"at,omitzero"`
}

// Export writes the selected dead letters to w as JSON Lines, and leaves them all
// where they are. It calls Write once for each line. The format is described in
// doc/pubsubctl.md.
func Export(ctx context.Context, conn *pubsub.Connection, queue string, w io.Writer, opts Options) (Result, error) {
	encoder := json.NewEncoder(w)
	encoder.SetEscapeHTML(false)
	return List(ctx, conn, queue, opts, func(l Letter) error {
		return encoder.Encode(line{
			Version: formatVersion,
			Dead:    &fate{msgjson.Text(queue), msgjson.Text(l.Cause), l.Attempts, msgjson.Time(l.DiedAt)},
			Record:  msgjson.NewRecord(l.Exchange, l.RoutingKey, l.Publishing),
		})
	})
}

// parseLine reads a line that is not blank. It refuses unknown fields, since a
// misspelt one would be lost without a word.
func parseLine(text []byte) (l line, err error) {
	switch {
	case !utf8.Valid(text):
		return l, errors.New("not UTF-8: save the file as UTF-8, and put a binary body into body_base64")
	case text[0] != '{':
		return l, errors.New(`not a JSON object: each line must be one, such as {"routing_key":"orders","body":"hello"}`)
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	err = decoder.Decode(&l)
	mismatch, isMismatch := errors.AsType[*json.UnmarshalTypeError](err)
	badTime, isBadTime := errors.AsType[*time.ParseError](err)
	switch {
	case l.Version > formatVersion || l.Version < 0:
		return l, fmt.Errorf("the format's version is %d, and this program reads version %d", l.Version, formatVersion)
	case errors.Is(err, io.ErrUnexpectedEOF):
		return l, errors.New("the JSON object does not end on this line: the file is cut short, or indented (jq -c mends that)")
	case isMismatch:
		return l, fmt.Errorf("field %q cannot be this %s", strings.TrimPrefix(mismatch.Field, "Record."), mismatch.Value)
	case isBadTime:
		return l, fmt.Errorf("%q is not a time: write it as 2026-01-02T15:04:05Z, or as Unix seconds", badTime.Value)
	case err != nil:
		return l, errors.New(strings.TrimPrefix(err.Error(), "json: "))
	case decoder.InputOffset() < int64(len(text)):
		return l, errors.New("more follows the JSON object: a line holds exactly one")
	}
	return l, nil
}
