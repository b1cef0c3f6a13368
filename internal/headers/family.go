package headers

import (
	"cmp"
	"net/http"
	"strings"
	"time"
)

// A family is a set of headers whose names differ in one word, which may stand
// anywhere: X-RateLimit-Reset-Tokens, Anthropic-RateLimit-Tokens-Reset.
type family struct {
	header        http.Header
	before, after string // the name on either side of that word
}

// get returns the value of the member with the given word, such as "-Reset".
func (f family) get(word string) string {
	// Indexing a map by string(bytes) does not allocate; a long concatenation does.
	var buf [2 * maxKey]byte
	key := append(append(append(buf[:0], f.before...), word...), f.after...)
	return value(f.header[string(key)])
}

// readFamily reads the family to which the "-Remaining" header key belongs.
func (s *scanner) readFamily(key string) {
	before, after, _ := strings.Cut(key, "-Remaining")
	if after != "" && after[0] != '-' {
		return
	}
	dim, ok := parseDimension(before + after)
	if !ok {
		return
	}
	remaining, remainingWindow, ok := parseAmount(value(s.header[key]))
	if !ok {
		return
	}
	f := family{s.header, before, after}
	limit, limitWindow, ok := parseAmount(f.limit())
	if ok && limit == 0 {
		return // how a refusal for concurrency is told
	}

	b := Budget{Name: dim.name, Unit: dim.unit, Limit: limit, Remaining: remaining}
	m, ok := f.reset(s.clock)
	if !ok {
		s.add(resetWithin(b, cmp.Or(remainingWindow, limitWindow, f.window(limit), dim.window)))
		return
	}
	s.add(resetAt(b, m))
}

func (f family) limit() string {
	for _, word := range [...]string{"-Limit", "-Max", ""} {
		if v := f.get(word); v != "" {
			return v
		}
	}
	return ""
}

func (f family) reset(c clock) (moment, bool) {
	// Reset-After comes first: an absolute time is only as exact as Date.
	for _, word := range [...]string{"-Reset-After", "-Reset"} {
		if m, ok := c.parse(f.get(word)); ok {
			return m, true
		}
	}
	// The reset alone has been seen with an extra hyphen. If that spelling has
	// a Remaining too, it is a family of its own.
	f.before = strings.Replace(f.before, "Ratelimit", "Rate-Limit", 1)
	if f.get("-Remaining") != "" {
		return moment{}, false
	}
	return c.parse(f.get("-Reset"))
}

// window returns the length of the window that a member tells, or 0.
func (f family) window(limit int64) time.Duration {
	for _, member := range [...]struct {
		word string
		unit time.Duration
	}{
		{"-Interval-Milliseconds", time.Millisecond},
		{"-Interval-Seconds", time.Second},
		{"-Period", time.Second},
	} {
		if d, ok := parseSpan(f.get(member.word), member.unit); ok {
			return d
		}
	}
	return windowOf(limit, parseItems(f.get("-Policy")))
}

// parseAmount reads a Limit or a Remaining. That is a number, or a list that
// opens with one and may tell its window: "76;w=21600", "10, 10;w=1, 50;w=60".
func parseAmount(s string) (n int64, window time.Duration, ok bool) {
	if n, ok := parseCount(s); ok {
		return n, 0, true
	}
	items := parseItems(s)
	if len(items) == 0 {
		return 0, 0, false
	}
	if n, ok = asCount(items[0].Value); !ok {
		return 0, 0, false
	}
	return n, windowOf(n, items), true
}
