package headers

import (
	"encoding/json"
	"net/http"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A providerCase is one entry in cases.json; testdata/README.md explains it.
type providerCase struct {
	ID, Why string
	Now     time.Time
	Status  int
	Headers map[string]string
	Want    struct {
		Throttled bool
		PauseMS   *int64 `json:"pause_ms"`
	}
}

func providerCases(t testing.TB) []providerCase {
	data, err := os.ReadFile("../../testdata/cases.json")
	require.NoError(t, err)
	var cases []providerCase
	require.NoError(t, json.Unmarshal(data, &cases))
	require.NotEmpty(t, cases)
	return cases
}

// pause is how long r holds the next call.
func pause(r Reading) time.Duration {
	if r.Timed {
		return r.Wait
	}
	var latest time.Duration
	for _, b := range r.Budgets {
		if b.Remaining == 0 {
			latest = max(latest, b.Reset)
		}
	}
	return latest
}

func TestProviderCases(t *testing.T) {
	for _, c := range providerCases(t) {
		t.Run(c.ID, func(t *testing.T) {
			h := http.Header{}
			for key, v := range c.Headers {
				h.Set(key, v)
			}
			r := Read(c.Status, h, c.Now)

			checkInvariants(t, r)
			assert.Equal(t, c.Want.Throttled, r.Refused, c.Why)
			if c.Want.PauseMS == nil {
				assert.False(t, r.Timed, c.Why)
				return
			}
			// An at_most case is held to its bound: shortening it is the caller's job.
			assert.Equal(t, time.Duration(*c.Want.PauseMS)*time.Millisecond, pause(r), c.Why)
			if r.Refused {
				assert.True(t, r.Timed, c.Why)
			}
		})
	}
}
