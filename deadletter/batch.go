package deadletter

import (
	"fmt"
	"os"

	amqp "github.com/rabbitmq/amqp091-go"
)

// batchBytes is the most body bytes that a batch keeps in memory.
const batchBytes = 2 * windowBytes

// batch is the deliveries of one lane.
//
// Its length was chosen from the sizes of earlier messages. If these turn out far
// larger, the broker cannot be told to stop, so their bodies go to a file.
type batch struct {
	lane       *lane
	deliveries []amqp.Delivery
	largest    int
	inMemory   int

	file     *os.File
	fileSize int64
	spilled  map[int]extent // by index into deliveries
}

type extent struct {
	offset int64
	length int
}

func (b *batch) add(d amqp.Delivery) error {
	size := len(d.Body)
	b.largest = max(b.largest, size)
	if b.inMemory == 0 || b.inMemory+size <= batchBytes {
		b.inMemory += size
	} else {
		if err := b.spill(d.Body); err != nil {
			return fmt.Errorf("large bodies need a temporary file: %w", err)
		}
		d.Body = nil
	}
	b.deliveries = append(b.deliveries, d)
	return nil
}

func (b *batch) spill(body []byte) (err error) {
	if b.file == nil {
		if b.file, err = os.CreateTemp("", "deadletter-"); err != nil {
			return err
		}
		_ = os.Remove(b.file.Name()) // where this works, not even a kill leaves the file behind
		b.spilled = map[int]extent{}
	}
	b.spilled[len(b.deliveries)] = extent{b.fileSize, len(body)}
	b.fileSize += int64(len(body))
	_, err = b.file.Write(body)
	return err
}

// load returns a delivery with its body.
func (b *batch) load(i int) (d amqp.Delivery, err error) {
	d = b.deliveries[i]
	if at, ok := b.spilled[i]; ok {
		d.Body = make([]byte, at.length)
		_, err = b.file.ReadAt(d.Body, at.offset)
	}
	return d, err
}

func (b *batch) close() {
	if b.file != nil {
		_ = b.file.Close()
		_ = os.Remove(b.file.Name())
	}
}
