package main

import (
	"bytes"
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync"
	"time"
	"unicode"
	"unicode/utf8"
)

const (
	progressDelay = 400 * time.Millisecond // shorter work shows none
	progressEvery = 100 * time.Millisecond
)

// screen is standard error: messages, and on a terminal a line of progress. It is
// safe for concurrent use.
type screen struct {
	w    io.Writer
	live bool

	mu    sync.Mutex // guards the rest, and w
	next  time.Time  // when progress may be drawn again
	drawn int        // the length of the progress line
}

// say prints one line.
func (s *screen) say(format string, args ...any) { s.write(fmt.Sprintf(format, args...), "\n") }

func (s *screen) write(text, end string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.erase()
	fmt.Fprint(s.w, safe(text), end)
}

// progress shows how far work has got. A total of 0 is unknown.
func (s *screen) progress(verb string, done, total int) {
	if !s.live {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	if s.next.IsZero() {
		s.next = now.Add(progressDelay)
	}
	if now.Before(s.next) {
		return
	}
	text := fmt.Sprintf("%s %s", verb, number(done))
	if total > 0 {
		text += fmt.Sprintf(" of %s (%d%%)", number(total), int64(done)*100/int64(total))
	}
	fmt.Fprintf(s.w, "\r%-*s", s.drawn, text)
	s.next, s.drawn = now.Add(progressEvery), max(s.drawn, len(text))
}

// clear removes the progress line.
func (s *screen) clear() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.erase()
}

func (s *screen) erase() {
	if s.drawn > 0 {
		fmt.Fprintf(s.w, "\r%*s\r", s.drawn, "")
		s.drawn = 0
	}
}

// isUnsafe reports whether a terminal would act on r and not show it.
func isUnsafe(r rune) bool {
	return unicode.IsControl(r) || r >= utf8.RuneSelf && unicode.In(r, unicode.Bidi_Control, unicode.Zl, unicode.Zp)
}

// safe spells out control characters and invalid bytes, as Go does.
func safe(text string) string {
	var b strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if isUnsafe(r) || r == utf8.RuneError && size == 1 {
			b.WriteString(strings.Trim(strconv.QuoteToASCII(text[:size]), `"`))
		} else {
			b.WriteString(text[:size])
		}
		text = text[size:]
	}
	return b.String()
}

// safeJSON escapes the control characters that JSON allows in a string. Each Write
// must be whole lines of compact JSON.
type safeJSON struct{ w io.Writer }

func (s safeJSON) Write(lines []byte) (int, error) {
	for rest := lines; ; {
		at := bytes.IndexFunc(rest, func(r rune) bool { return r > '~' && isUnsafe(r) })
		if at < 0 {
			_, err := s.w.Write(rest)
			return len(lines), err
		}
		r, size := utf8.DecodeRune(rest[at:])
		if _, err := fmt.Fprintf(s.w, `%s\u%04x`, rest[:at], r); err != nil {
			return 0, err
		}
		rest = rest[at+size:]
	}
}

// shorten cuts text to at most width characters.
func shorten(text string, width int) string {
	if runes := []rune(text); len(runes) > width {
		return string(runes[:width-1]) + "…"
	}
	return text
}

// number writes n, which is not negative, as 1,234,567.
func number(n int) string {
	text := strconv.Itoa(n)
	for i := len(text) - 3; i > 0; i -= 3 {
		text = text[:i] + "," + text[i:]
	}
	return text
}

// counted writes "1 line" or "2 lines".
func counted(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return number(n) + " " + noun
}
