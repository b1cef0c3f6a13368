package headers

import (
	"net/http"
	"strings"
)

// formats lists the shapes of header name that tell what is left of a budget.
// The first match wins. Its reader looks up any companion headers itself.
var formats = [...]struct {
	match func(key, part string) bool
	part  string
	read  func(s *scanner, key string)
}{
	{strings.Contains, "-Remaining", (*scanner).readFamily},       // X-RateLimit-Remaining: 59
	{strings.EqualFold, "RateLimit", (*scanner).readIETF},         // RateLimit: "api";r=59;t=30
	{strings.HasSuffix, "-Quota-Limit", (*scanner).readQuotas},    // b=per_hour;q=60;r=59;t=30
	{strings.HasSuffix, "-Call-Limit", (*scanner).readFraction},   // 1/60
	{strings.HasSuffix, "-Rate-Limit-Count", (*scanner).readUsed}, // 1:10,1:600
}

// A scanner gathers the budgets in one response.
type scanner struct {
	header http.Header
	clock  clock
	found  findings
}

// scan returns every budget in h, in no particular order.
func scan(h http.Header, c clock) findings {
	var s *scanner // made on the first match, which most responses never have
	for key := range h {
		// Every format has "Limit" or "limit" in its name.
		if len(key) > maxKey || !strings.Contains(key, "imit") {
			continue
		}
		for _, f := range formats {
			if !f.match(key, f.part) {
				continue
			}
			if s == nil {
				if age(h) > 0 {
					return nil // a cached copy's counters are stale
				}
				s = &scanner{header: h, clock: c}
			}
			f.read(s, key)
			break
		}
	}
	if s == nil {
		return nil
	}
	return s.found
}

func (s *scanner) add(f finding) { s.found = append(s.found, f) }
