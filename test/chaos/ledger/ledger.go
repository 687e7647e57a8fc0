// Package ledger records what producers and consumers saw, and checks that against the library's promise. It does not
// import the library, so a fault there cannot hide itself here.
//
// A ledger is a folder of text files, one for each writer, with a record on each line.
package ledger

import (
	"bufio"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"
)

// Kind says what a Record is about.
type Kind string

// The results of a publish.
const (
	Confirmed   Kind = "confirmed"
	NotSent     Kind = "not-sent"
	Unconfirmed Kind = "unconfirmed"
	Unroutable  Kind = "unroutable"
	Refused     Kind = "refused"
	Unexplained Kind = "unexplained" // an error that does not say what became of the message
)

// What a consumer is about to do with a delivery.
const (
	Handled  Kind = "handled"
	Retried  Kind = "retried"
	Requeued Kind = "requeued"
	GivenUp  Kind = "given-up"
)

// What was found in a dead-letter queue.
const (
	DeadLetter Kind = "dead-letter"
	OverLimit  Kind = "over-limit" // moved there by the broker, after too many requeues
)

// Call is the return of a call that had a deadline.
const Call Kind = "call"

// Record is one line of a ledger.
type Record struct {
	Kind Kind
	// ID is the message's, or the name of a Call. It has no spaces.
	ID string
	// At is when a publish began, a delivery arrived, or a Call returned.
	At time.Time
	// Wait is the delay that a publish or a retry asked for, or how long after its deadline a Call returned.
	Wait time.Duration
	// Attempt is how often a delivery had been retried.
	Attempt int
	// Sum is the Checksum of the message.
	Sum uint32
}

// Checksum stands for a message's body.
func Checksum(body []byte) uint32 { return crc32.ChecksumIEEE(body) }

const suffix = ".ledger"

// Writer appends to a file of its own. It is safe for concurrent use.
type Writer struct {
	file *os.File

	mu  sync.Mutex // guards err
	err error
}

// NewWriter starts a new file in the ledger.
func NewWriter(dir, name string) (*Writer, error) {
	file, err := os.CreateTemp(dir, name+"-*"+suffix)
	if err != nil {
		return nil, err
	}
	return &Writer{file: file}, nil
}

// Add hands records to the kernel before it returns, so that they outlive a killed process. Close reports a failure.
func (w *Writer) Add(records ...Record) {
	var lines []byte
	for _, r := range records {
		lines = fmt.Appendln(lines, r.Kind, r.ID, r.At.UnixNano(), int64(r.Wait), r.Attempt, r.Sum)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.err == nil {
		_, w.err = w.file.Write(lines)
	}
}

// Close closes the file, and returns the first error in writing it.
func (w *Writer) Close() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return errors.Join(w.err, w.file.Close())
}

// Read passes each record of a ledger to visit.
func Read(dir string, visit func(Record)) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if strings.HasSuffix(entry.Name(), suffix) {
			if err := readFile(filepath.Join(dir, entry.Name()), visit); err != nil {
				return err
			}
		}
	}
	return nil
}

func readFile(path string, visit func(Record)) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	lines := bufio.NewReader(file)
	for n := 1; ; n++ {
		line, err := lines.ReadString('\n')
		if errors.Is(err, io.EOF) {
			return nil // a writer killed in mid-line had not yet acted on it
		} else if err != nil {
			return err
		}
		record, err := parse(line)
		if err != nil {
			return fmt.Errorf("%s:%d: %w", path, n, err)
		}
		visit(record)
	}
}

func parse(line string) (Record, error) {
	var numbers [4]int64
	fields := strings.Fields(line)
	if len(fields) != 2+len(numbers) {
		return Record{}, fmt.Errorf("%q is not a record", line)
	}
	for i := range numbers {
		var err error
		if numbers[i], err = strconv.ParseInt(fields[2+i], 10, 64); err != nil {
			return Record{}, err
		}
	}
	return Record{
		Kind: Kind(fields[0]), ID: fields[1], At: time.Unix(0, numbers[0]),
		Wait: time.Duration(numbers[1]), Attempt: int(numbers[2]), Sum: uint32(numbers[3]),
	}, nil
}
