package pubsubtest

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/pubsub/pubsub/internal/proc"
)

// evalScript prints a verdict and a payload, in base64 so that erl_call's own quoting and encodings play no part.
const evalScript = `
{Verdict, Payload} = try {"ok", rabbit_json:encode(begin %s end)}
catch throw:not_found -> {"not_found", ""}; _:Reason -> {"error", unicode:characters_to_binary(io_lib:format("~0tp", [Reason]))}
end,
io:put_chars([Verdict, " ", base64:encode(iolist_to_binary(Payload))]).
`

// eval runs Erlang expressions in the node and decodes their value, by way of JSON, into result unless that is nil.
// Each %s in code stands for one of args, as a binary: never as code. It takes milliseconds, as erl_call starts no VM.
func (b *Broker) eval(ctx context.Context, result any, code string, args ...string) error {
	binaries := make([]any, len(args))
	for i, arg := range args {
		binaries[i] = `(base64:decode("` + base64.StdEncoding.EncodeToString([]byte(arg)) + `"))`
	}
	cmd := exec.CommandContext(ctx, filepath.Join(b.net.erlang, "erl_call"),
		"-address", proc.Addr(b.box.Ports[distPort]), "-h", "call"+rand.Text(), "-e", "-fetch_stdout", "-no_result_term")
	cmd.Env = b.env()
	cmd.Stdin = strings.NewReader(fmt.Sprintf(evalScript, fmt.Sprintf(code, binaries...)))
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return fmt.Errorf("erl_call: %w: %s", errors.Join(ctx.Err(), err), bytes.TrimSpace(stderr.Bytes()))
	}

	verdict, encoded, _ := strings.Cut(string(out), " ")
	payload, err := base64.StdEncoding.DecodeString(encoded)
	switch {
	case verdict == "not_found":
		return ErrNotFound
	case verdict == "error":
		return errors.New(string(payload))
	case verdict != "ok" || err != nil:
		return fmt.Errorf("erl_call printed %q", out)
	case result == nil:
		return nil
	}
	return json.Unmarshal(payload, result)
}
