package headers

import (
	"fmt"
	"strings"
	"time"
)

// The formats in this file tell what was used, not what is left.

// readFraction reads "used/size".
func (s *scanner) readFraction(key string) {
	left, right, _ := strings.Cut(value(s.header[key]), "/")
	used, ok := parseCount(left)
	if size, _ := parseCount(right); ok && size > 0 {
		s.add(resetWithin(Budget{Limit: size, Remaining: max(size-used, 0)}, 0))
	}
}

// readUsed reads a list of "used:seconds" against the list of "limit:seconds"
// in the header of the same name without "-Count".
func (s *scanner) readUsed(key string) {
	limits := perWindow(list(s.header[strings.TrimSuffix(key, "-Count")]))
	owner := lastWord(strings.TrimSuffix(key, "-Rate-Limit-Count"))
	for window, used := range perWindow(list(s.header[key])) {
		if limit := limits[window]; limit > 0 {
			name := slug(fmt.Sprintf("%s-%gs", owner, window.Seconds()))
			s.add(resetWithin(Budget{Name: name, Limit: limit, Remaining: max(limit-used, 0)}, window))
		}
	}
}

// perWindow returns the well-formed entries in a list of "amount:seconds".
func perWindow(field string) map[time.Duration]int64 {
	amounts := make(map[time.Duration]int64)
	for entry := range strings.SplitSeq(field, ",") {
		amount, seconds, _ := strings.Cut(strings.TrimSpace(entry), ":")
		n, ok := parseCount(amount)
		if window, _ := parseSpan(seconds, time.Second); ok && window > 0 {
			amounts[window] = n
		}
	}
	return amounts
}
