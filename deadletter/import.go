package deadletter

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/samber/lo"
	"github.com/samber/mo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/internal/message"
)

// maxLine is the longest line that Import reads, in bytes.
const maxLine = 256 << 20

// UserIDHeader holds the UserId of a message that Import sent through an exchange
// under another login. The broker would have refused it as a property.
const UserIDHeader = "x-original-user-id"

// ImportOptions configures Import. By default an exported dead letter goes back to
// the queue that it died in, and any other line to its exchange and routing key.
type ImportOptions struct {
	// Queue sends every line to this queue alone. Default none.
	Queue string
	// Reroute sends dead letters through their original exchange too, and so to
	// every queue that is bound to it. Default false.
	Reroute bool
	// Exchange and RoutingKey replace those of each line, and imply Reroute.
	// Default the line's.
	Exchange, RoutingKey mo.Option[string]
	// Login is the connection's user name. Through an exchange, any other UserId
	// moves to UserIDHeader. Default none, so that all move.
	Login string
	// DryRun checks the lines and publishes nothing. The Connection may then be
	// nil. Default false.
	DryRun bool
	// OnFailure is told of each line that is not published, on the caller's
	// goroutine, as is Progress of the counts so far. Default none.
	OnFailure func(*LineError)
	Progress  func(ImportResult)
	// Stop, once closed, makes Import wait for what it has sent, and return
	// ErrStopped. Default none.
	Stop <-chan struct{}
}

// ImportResult counts lines that are not blank. It is also valid beside an error.
type ImportResult struct {
	// Published is how many the broker confirmed, or in a dry run would be sent.
	Published int
	// Failed is how many were bad, refused or not confirmed.
	Failed int
	// LastLine is the number of the last line that is counted here.
	LastLine int
}

// LineError is what is wrong with one line.
type LineError struct {
	Line int // from 1
	Err  error
}

func (e *LineError) Error() string { return fmt.Sprintf("line %d: %v", e.Line, e.Err) }

// Unwrap returns Err.
func (e *LineError) Unwrap() error { return e.Err }

// Import publishes JSON Lines, in order and with confirms. A line that fails does
// not stop the others; the error at the end holds the first *LineError.
//
// A line from Export keeps its properties. Any other gets a Producer's defaults.
// If Import ends early, one Read of r may still be under way.
func Import(ctx context.Context, conn *pubsub.Connection, r io.Reader, opts ImportOptions) (ImportResult, error) {
	im := importer{opts: opts, out: &sender[int]{}}
	err := im.open(ctx, conn)
	if err == nil {
		err = im.run(ctx, r)
	}
	if im.out.socket != nil {
		im.out.close(ctx)
	}
	if err != nil {
		return im.result, fmt.Errorf("deadletter: import: %w", err)
	}
	return im.result, nil
}

type importer struct {
	opts    ImportOptions
	out     *sender[int] // by line number; in a dry run it only keeps the results
	result  ImportResult
	failure error // the first
	closed  error // the Connection is
}

func (im *importer) open(ctx context.Context, conn *pubsub.Connection) error {
	o := &im.opts
	o.Reroute = o.Reroute || o.Exchange.IsPresent() || o.RoutingKey.IsPresent()
	switch err := message.CheckLength("Queue", o.Queue); {
	case err != nil:
		return err
	case o.Queue != "" && o.Reroute:
		return errors.New("option Queue excludes Reroute, Exchange and RoutingKey")
	case o.DryRun:
		return nil
	case conn == nil:
		return errNoConnection
	case o.Queue != "":
		if _, err := inspect(ctx, conn, o.Queue); err != nil {
			return err
		}
	}
	out, err := newSender[int](ctx, conn)
	if err == nil {
		im.out = out
	}
	return err
}

func (im *importer) run(ctx context.Context, r io.Reader) error {
	reading, stopReading := context.WithCancel(ctx)
	defer stopReading()
	lines := make(chan numbered)
	var readErr error
	go func() {
		defer close(lines)
		readErr = readLines(reading, r, lines)
	}()
	var err error
	for more := true; more && err == nil; {
		select {
		case l, ok := <-lines:
			if more = ok; ok {
				im.publish(ctx, l)
			} else {
				err = readErr
			}
		case <-im.out.oldest():
		case <-im.opts.Stop:
			err = ErrStopped
		case <-ctx.Done():
		}
		im.out.collect(2*maxWindow, im.count)
		err = cmp.Or(err, ctx.Err(), im.closed)
	}
	if im.out.collect(0, im.count); im.failure != nil {
		err = cmp.Or(err, ctx.Err(), im.closed)
	}
	if err == nil && im.failure != nil {
		return fmt.Errorf("%d of %d lines failed; the first is %w", im.result.Failed, im.result.Failed+im.result.Published, im.failure)
	}
	return err
}

func (im *importer) count(number int, err error) {
	im.result.LastLine = number
	if err == nil {
		im.result.Published++
	} else {
		failure := &LineError{number, err}
		im.result.Failed++
		im.failure = cmp.Or[error](im.failure, failure)
		if errors.Is(err, pubsub.ErrClosed) {
			im.closed = err
		}
		if im.opts.OnFailure != nil {
			im.opts.OnFailure(failure)
		}
	}
	if im.opts.Progress != nil {
		im.opts.Progress(im.result)
	}
}

func (im *importer) publish(ctx context.Context, n numbered) {
	l, queue, err := im.prepare(n)
	switch {
	case err != nil || im.opts.DryRun:
		im.out.skip(n.number, err)
	case queue != "":
		im.out.revive(ctx, n.number, queue, &l)
	default:
		im.out.send(ctx, n.number, l.Exchange, l.RoutingKey, l.Publishing)
	}
}

// prepare returns a line's message, and the queue to revive it in, if any.
func (im *importer) prepare(n numbered) (l Letter, queue string, err error) {
	if n.err != nil {
		return l, "", n.err
	}
	o := &im.opts
	l.Exchange, l.RoutingKey = o.Exchange.OrElse(string(n.Exchange)), o.RoutingKey.OrElse(string(n.RoutingKey))
	if l.Publishing, err = n.Publishing(); err != nil {
		return l, "", err
	}
	if n.Version == 0 {
		message.Stamp(&l.Publishing, time.Now())
	}
	if queue = o.Queue; queue == "" && n.Dead != nil && !o.Reroute {
		queue = string(n.Dead.Queue)
	}
	if l.Exchange == amqp.DefaultExchange && l.RoutingKey == "" { // it has no route to show
		if l.RoutingKey, queue = queue, ""; l.RoutingKey == "" {
			return l, "", errors.New("no destination: set exchange or routing_key, or name a queue for all lines")
		}
	}
	checked := l.Publishing
	if queue != "" {
		checked.Headers = nil // a revived message has room for any
	} else if l.UserId != "" && l.UserId != o.Login {
		l.Headers, l.UserId = lo.Assign(l.Headers, amqp.Table{UserIDHeader: l.UserId}), ""
	}
	_, err = message.Check(l.Exchange, l.RoutingKey, &checked)
	_, _, headersErr := message.Table(lo.Ternary(queue != "", l.Headers, nil))
	return l, queue, cmp.Or(err, headersErr)
}

// numbered is a parsed line, or what is wrong with it.
type numbered struct {
	line
	number int
	err    error
}

func readLines(ctx context.Context, r io.Reader, lines chan<- numbered) error {
	scanner := bufio.NewScanner(r)
	scanner.Buffer(make([]byte, 64<<10), maxLine)
	scanner.Split(splitLines())
	number := 1
	for ; scanner.Scan(); number++ {
		// Joined files have a byte-order mark in the middle.
		text := bytes.Trim(scanner.Bytes(), " \t\r\ufeff")
		if len(text) == 0 {
			continue
		}
		if number == 1 && bytes.IndexByte(text[:min(len(text), 4)], 0) >= 0 {
			return &LineError{number, errors.New("the input is UTF-16 or binary: save it as UTF-8")}
		}
		l, err := parseLine(text)
		select {
		case lines <- numbered{l, number, err}:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	switch err := scanner.Err(); {
	case errors.Is(err, bufio.ErrTooLong):
		return &LineError{number, fmt.Errorf("longer than %d MiB, so reading stops here", maxLine>>20)}
	case err != nil:
		return &LineError{number, err}
	}
	return nil
}

// splitLines is bufio.ScanLines, except that it does not search a long line from
// its start each time that a pipe yields a little more.
func splitLines() bufio.SplitFunc {
	searched := 0
	return func(data []byte, atEOF bool) (int, []byte, error) {
		if !atEOF && bytes.IndexByte(data[searched:], '\n') < 0 {
			searched = len(data)
			return 0, nil, nil
		}
		searched = 0
		return bufio.ScanLines(data, atEOF)
	}
}
