package headers

import (
	"math"
	"strconv"
	"strings"
	"time"
)

// value returns the first line of a header, or "" if that is too long to read.
func value(lines []string) string {
	if len(lines) == 0 || len(lines[0]) > maxValue {
		return ""
	}
	return strings.TrimSpace(lines[0])
}

// list joins the lines of a header, or returns "" if they are too long to read.
func list(lines []string) string {
	size := 0
	for _, line := range lines {
		if size += len(line) + len(","); size > maxValue {
			return ""
		}
	}
	return strings.Join(lines, ",")
}

// parseNumber reads digits with an optional fraction. ParseFloat alone would
// also take signs, exponents and "NaN", and allocate an error for the rest.
func parseNumber(s string) (float64, bool) {
	if s == "" {
		return 0, false
	}
	for _, c := range []byte(s) {
		if !isDigit(c) && c != '.' {
			return 0, false
		}
	}
	n, err := strconv.ParseFloat(s, 64)
	return n, err == nil
}

// parseCount reads an amount, rounded down.
func parseCount(s string) (int64, bool) {
	n, ok := parseNumber(s)
	return int64(min(n, maxCount)), ok
}

// parseSpan reads a length of time given as a number of units.
func parseSpan(s string, unit time.Duration) (time.Duration, bool) {
	n, ok := parseNumber(s)
	if !ok {
		return 0, false
	}
	return span(n, unit)
}

// span converts n units to a Duration. It checks the range while it still has
// a float, because as a Duration 1<<63-1 seconds wraps round to -1s.
func span(n float64, unit time.Duration) (time.Duration, bool) {
	ns := math.Round(n * float64(unit))
	if ns < 0 || ns > float64(maxWait) {
		return 0, false
	}
	return time.Duration(ns), true
}

func isDigit(c byte) bool { return '0' <= c && c <= '9' }
