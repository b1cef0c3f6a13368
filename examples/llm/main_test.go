package main

import (
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// direct reaches a handler with no socket, so that it works under synctest.
type direct struct{ http.Handler }

func (d direct) RoundTrip(r *http.Request) (*http.Response, error) {
	w := httptest.NewRecorder()
	d.ServeHTTP(w, r)
	return w.Result(), nil
}

func TestChatNeverWaitsBehindTheBatch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := newMock(large, small)
		var mu sync.Mutex
		var results []result
		require.NoError(t, run("http://llm.test", direct{api}, func(r result) {
			mu.Lock()
			defer mu.Unlock()
			results = append(results, r)
		}))

		assert.Zero(t, api.refused.Load())
		assert.Len(t, results, 34)
		var reservedEarly, late int
		for _, r := range results {
			switch {
			case r.kind == "chat":
				assert.Zero(t, r.waited)
			case r.waited >= window:
				late++
			case r.model == large.name:
				reservedEarly += r.reserved
			}
		}
		assert.Positive(t, late, "the batch is larger than the budget")
		assert.Greater(t, reservedEarly, large.tokens*7/10, "settling made room within the first window")
	})
}
