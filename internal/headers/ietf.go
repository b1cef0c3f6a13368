package headers

import (
	"strings"
	"time"

	"github.com/dunglas/httpsfv"
)

// readIETF reads the RateLimit field: a list of named policies since draft 8,
// a dictionary in draft 7. Earlier drafts are a family.
func (s *scanner) readIETF(key string) {
	field := list(s.header[key])
	policies := parseItems(list(s.header[key+"-Policy"]))
	items := parseItems(field)
	if len(items) == 0 {
		s.readDictionary(field, policies)
	}
	for _, item := range items {
		if name, ok := asText(item.Value); ok {
			s.readItem(name, item, policyNamed(name, policies))
		}
	}
}

// readQuotas reads "b=per_hour;q=10;r=9;t=3540,b=per_day;...". But for its
// "b=", that is an IETF list in which each item is its own policy.
func (s *scanner) readQuotas(key string) {
	owner := lastWord(strings.TrimSuffix(key, "-Quota-Limit"))
	for _, item := range parseItems(strings.ReplaceAll(list(s.header[key]), "b=", "")) {
		if name, ok := asText(item.Value); ok {
			s.readItem(owner+"-"+name, item, item)
		}
	}
}

// readItem reads one named item. Draft 12 renamed its r and t to a and w.
func (s *scanner) readItem(name string, item, policy httpsfv.Item) {
	remaining, ok := asCount(param(item, "r", "a"))
	if !ok {
		return
	}
	b := Budget{Name: slug(name), Remaining: remaining}
	b.Limit, _ = asCount(param(policy, "q"))
	switch unit, _ := asText(param(policy, "qu")); unit {
	case "concurrent-requests":
		return
	case "requests", "request":
	default:
		b.Unit = slug(unit)
	}
	window, _ := asSeconds(param(policy, "w"))
	s.add(resetAfter(b, param(item, "t", "w"), window))
}

// readDictionary reads "limit=100, remaining=50, reset=5".
func (s *scanner) readDictionary(field string, policies []httpsfv.Item) {
	dict, err := httpsfv.UnmarshalDictionary([]string{field})
	if err != nil {
		return
	}
	get := func(key string) any {
		member, _ := dict.Get(key)
		item, _ := member.(httpsfv.Item)
		return item.Value
	}
	if remaining, ok := asCount(get("remaining")); ok {
		limit, _ := asCount(get("limit"))
		s.add(resetAfter(Budget{Limit: limit, Remaining: remaining}, get("reset"), windowOf(limit, policies)))
	}
}

// resetAfter completes b with a reset in seconds, or failing that its window.
func resetAfter(b Budget, seconds any, window time.Duration) finding {
	if d, ok := asSeconds(seconds); ok {
		return resetAt(b, moment{in: d})
	}
	return resetWithin(b, window)
}

// policyNamed returns the policy of that name, or an empty one.
func policyNamed(name string, policies []httpsfv.Item) httpsfv.Item {
	for _, p := range policies {
		if n, ok := asText(p.Value); ok && n == name {
			return p
		}
	}
	return httpsfv.Item{}
}

// windowOf returns the window of a limit, or 0. Before draft 8 a policy had no
// name and was known by its amount: "100;w=60".
func windowOf(limit int64, policies []httpsfv.Item) time.Duration {
	for _, p := range policies {
		n, isCount := asCount(p.Value)
		if w, ok := asSeconds(param(p, "w")); ok && isCount && (n == limit || limit == 0) {
			return w
		}
	}
	return 0
}
