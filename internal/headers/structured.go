package headers

import (
	"time"

	"github.com/dunglas/httpsfv"
)

// parseItems returns the items of a structured list (RFC 9651), or none if it
// is malformed.
func parseItems(field string) []httpsfv.Item {
	if field == "" {
		return nil
	}
	members, err := httpsfv.UnmarshalList([]string{field})
	if err != nil {
		return nil
	}
	items := make([]httpsfv.Item, 0, len(members))
	for _, m := range members {
		if item, ok := m.(httpsfv.Item); ok {
			items = append(items, item)
		}
	}
	return items
}

// param returns the first of the named parameters that item has, or nil.
func param(item httpsfv.Item, names ...string) any {
	if item.Params == nil {
		return nil
	}
	for _, name := range names {
		if v, ok := item.Params.Get(name); ok {
			return v
		}
	}
	return nil
}

// asText accepts a token as well as the string that the drafts ask for.
func asText(v any) (string, bool) {
	if token, ok := v.(httpsfv.Token); ok {
		return string(token), true
	}
	s, ok := v.(string)
	return s, ok
}

// asNumber accepts an integer or a decimal that is not negative. RFC 9651
// allows 15 digits, so it is below maxCount.
func asNumber(v any) (float64, bool) {
	n, ok := v.(float64)
	if i, isInt := v.(int64); isInt {
		n, ok = float64(i), true
	}
	return max(n, 0), ok && n >= 0
}

func asCount(v any) (int64, bool) {
	n, ok := asNumber(v)
	return int64(n), ok
}

func asSeconds(v any) (time.Duration, bool) {
	n, ok := asNumber(v)
	if !ok {
		return 0, false
	}
	return span(n, time.Second)
}
