package pubsubtest

import (
	"encoding/binary"
	"math/rand/v2"
	"testing"
)

func appendFrame(stream []byte, kind byte, payload []byte) []byte {
	stream = binary.BigEndian.AppendUint32(append(stream, kind, 0, 1), uint32(len(payload)))
	return append(append(stream, payload...), 0xCE)
}

func methodPayload(m Method, size int) []byte {
	return append(binary.BigEndian.AppendUint32(nil, uint32(m)), make([]byte, size)...)
}

func TestScannerCutsAtTheFrameHoweverTheStreamIsSplit(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for range 5000 {
		var stream []byte
		if rng.IntN(2) == 0 {
			stream = []byte("AMQP\x00\x00\x09\x01")
		}
		commit := appendFrame(nil, frameMethod, methodPayload(TxCommit, rng.IntN(20)))
		for range rng.IntN(8) {
			switch rng.IntN(3) {
			case 0:
				stream = appendFrame(stream, frameHeartbeat, nil)
			case 1:
				stream = appendFrame(stream, frameBody, commit) // content that looks like the method
			default:
				stream = appendFrame(stream, frameMethod, methodPayload(BasicAck, rng.IntN(20)))
			}
		}
		start, end := len(stream), len(stream)+len(commit)
		stream = appendFrame(append(stream, commit...), frameHeartbeat, nil)

		trigger := &armedTrigger{Trigger: Trigger{After: rng.IntN(2) == 0}}
		s := frameScanner{claim: func(m Method) *armedTrigger { return map[Method]*armedTrigger{TxCommit: trigger}[m] }}
		forwarded, cut := 0, false
		for limit := 1 + rng.IntN(100); !cut && forwarded < len(stream); {
			var n int
			n, cut = s.scan(stream[forwarded:min(len(stream), forwarded+1+rng.IntN(limit))])
			forwarded += n
		}
		low, high := start, start+methodPrefix-1
		if trigger.After {
			low, high = end, end
		}
		if !cut || forwarded < low || forwarded > high {
			t.Fatalf("%+v: cut=%t after %d bytes, want %d to %d, of %x", trigger.Trigger, cut, forwarded, low, high, stream)
		}
	}
}

func TestScannerIgnoresTLS(t *testing.T) {
	s := frameScanner{claim: func(Method) *armedTrigger { return &armedTrigger{} }}
	stream := appendFrame([]byte{0x16}, frameMethod, methodPayload(TxCommit, 0))
	if n, cut := s.scan(stream); cut || n != len(stream) {
		t.Fatalf("cut=%t after %d bytes", cut, n)
	}
}
