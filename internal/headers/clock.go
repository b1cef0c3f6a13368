package headers

import (
	"math"
	"net/http"
	"strings"
	"time"
)

// A bare number this large is an epoch time, not a delay. No standard sets
// these thresholds; both are September 2001.
const (
	epochSeconds = 1e9
	epochMillis  = 1e12
)

var (
	isoLayouts = []string{time.RFC3339, "2006-01-02T15:04Z07:00"}
	// The three of RFC 9110, then the two that servers often send instead.
	httpLayouts = []string{http.TimeFormat, "Monday, 02-Jan-06 15:04:05 GMT", time.ANSIC, "Mon, 02 Jan 2006 15:04:05 UTC", time.RFC1123Z}
)

// A moment is a time that a response names, within maxWait of its receipt.
type moment struct {
	in        time.Duration // from receipt; negative if past
	unixMilli int64         // on the API's clock; 0 if the time was relative
}

// A clock measures the times in one response.
type clock struct {
	header  http.Header
	receipt time.Time // on the client's clock
}

// parse reads a time in any notation.
func (c clock) parse(s string) (moment, bool) {
	if n, ok := parseNumber(s); ok {
		return c.fromNumber(n)
	}
	switch {
	case s == "":
		return moment{}, false
	case !isDigit(s[0]):
		return c.fromDate(s, httpLayouts)
	case strings.Contains(s, "T"):
		return c.fromDate(s, isoLayouts)
	}
	d, err := time.ParseDuration(s)
	if err != nil || d > maxWait {
		return moment{}, false
	}
	return moment{in: d}, true
}

func (c clock) fromNumber(n float64) (moment, bool) {
	switch {
	case n < epochSeconds:
		d, ok := span(n, time.Second)
		return moment{in: d}, ok
	case n < epochMillis:
		n *= 1000
	}
	return c.at(time.UnixMilli(int64(math.Round(min(n, maxCount)))))
}

func (c clock) fromDate(s string, layouts []string) (moment, bool) {
	t, ok := parseDate(s, layouts)
	if !ok {
		return moment{}, false
	}
	return c.at(t)
}

// at measures t on the API's own clock where it can, so that skew cancels out.
func (c clock) at(t time.Time) (moment, bool) {
	now := c.receipt
	if date, ok := parseDate(value(c.header["Date"]), httpLayouts); ok {
		now = date.Add(age(c.header))
	}
	in := t.Sub(now)
	if in.Abs() > maxWait {
		return moment{}, false
	}
	return moment{in: in, unixMilli: t.UnixMilli()}, true
}

func parseDate(s string, layouts []string) (time.Time, bool) {
	if s == "" {
		return time.Time{}, false // each failed layout would allocate an error
	}
	for _, layout := range layouts {
		if t, err := time.Parse(layout, s); err == nil {
			return t, true
		}
	}
	return time.Time{}, false
}

// age returns how long the response lay in a cache.
func age(h http.Header) time.Duration {
	seconds, _ := parseCount(value(h["Age"]))
	return time.Duration(min(seconds, math.MaxInt32)) * time.Second
}
