package pubsubtest

import "encoding/binary"

// An AMQP frame is a type (1 byte), a channel (2), a size (4), a payload and an end mark (1). A method's payload starts
// with its class and method ids (4). A client sends an 8-byte greeting first.
const (
	frameMethod    = 1
	frameHeader    = 2
	frameBody      = 3
	frameHeartbeat = 8
	greetingStart  = 'A'

	framePrefix  = 7
	methodPrefix = framePrefix + 4
	greetingSize = 8
)

// frameScanner follows the frames in one direction of a stream, however it is split into reads. It skips payloads and
// holds nothing back.
type frameScanner struct {
	claim   func(Method) *armedTrigger
	trigger *armedTrigger // the one claimed, if any

	prefix [methodPrefix]byte
	have   int   // bytes of prefix read
	skip   int64 // bytes left of the current frame
	opaque bool  // the stream is not AMQP, so probably TLS
}

// scan returns how much of data to forward, and whether to cut after that. When a frame's prefix spans two reads, a cut
// before it lets the first part through, which its receiver cannot act on.
func (s *frameScanner) scan(data []byte) (n int, cut bool) {
	for n < len(data) && !s.opaque {
		if s.skip > 0 {
			step := min(s.skip, int64(len(data)-n))
			n, s.skip = n+int(step), s.skip-step
			if s.skip == 0 && s.trigger != nil {
				return n, true
			}
			continue
		}

		s.prefix[s.have] = data[n]
		n, s.have = n+1, s.have+1
		switch s.prefix[0] {
		case greetingStart:
			s.have, s.skip = 0, greetingSize-1
		case frameHeader, frameBody, frameHeartbeat:
			if s.have == framePrefix {
				s.skipRest()
			}
		case frameMethod:
			if s.have == methodPrefix {
				s.skipRest()
				s.trigger = s.claim(Method(binary.BigEndian.Uint32(s.prefix[framePrefix:])))
				if s.trigger != nil && !s.trigger.After {
					return max(0, n-methodPrefix), true
				}
			}
		default:
			s.opaque = true
		}
	}
	return len(data), false
}

func (s *frameScanner) skipRest() {
	size := int64(binary.BigEndian.Uint32(s.prefix[3:]))
	s.skip, s.have = max(1, framePrefix+size+1-int64(s.have)), 0
}
