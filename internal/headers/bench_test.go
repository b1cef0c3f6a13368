package headers

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
)

// padded adds a Date to the given headers, and unrelated ones up to size.
func padded(text string, size int) http.Header {
	h := header(text)
	h.Set("Date", now.UTC().Format(http.TimeFormat))
	for len(h) < size {
		h.Set(fmt.Sprintf("X-Unrelated-Header-%d", len(h)), "value")
	}
	return h
}

func TestNoAllocationWithoutRateLimitHeaders(t *testing.T) {
	h := padded("Age: 3", 20)
	for _, status := range []int{200, 403, 429, 503} {
		assert.Zero(t, testing.AllocsPerRun(100, func() { Read(status, h, now) }), "status %d", status)
	}
}

func BenchmarkRead(b *testing.B) {
	for _, response := range []struct{ name, header string }{
		{"none", ""},
		{"github", `
			x-ratelimit-limit: 5000
			x-ratelimit-remaining: 3120
			x-ratelimit-used: 1880
			x-ratelimit-reset: 1798893000
			x-ratelimit-resource: core`},
		{"openai", `
			x-ratelimit-limit-requests: 500
			x-ratelimit-remaining-requests: 499
			x-ratelimit-reset-requests: 120ms
			x-ratelimit-limit-tokens: 30000
			x-ratelimit-remaining-tokens: 29100
			x-ratelimit-reset-tokens: 1.8s`},
		{"ietf", `
			RateLimit-Policy: "api";q=200;w=60
			RateLimit: "api";r=50;t=14`},
	} {
		for _, size := range []int{15, 150} {
			b.Run(fmt.Sprintf("%s/headers=%d", response.name, size), func(b *testing.B) {
				h := padded(response.header, size)
				b.ReportAllocs()
				for b.Loop() {
					Read(http.StatusOK, h, now)
				}
			})
		}
	}
}
