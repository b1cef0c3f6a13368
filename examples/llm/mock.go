package main

import (
	"encoding/json"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

type question struct {
	Model, Prompt string
	MaxTokens     int
}

// A chunk is one line of a streamed answer. Only the last has TotalTokens.
type chunk struct {
	Text        string
	TotalTokens int
}

func countTokens(text string) int { return len(strings.Fields(text)) }

// A mock is an API that counts each call and its tokens on arrival, and refuses
// those over its model's limits.
type mock struct {
	models  map[string]model
	refused atomic.Int64

	mu    sync.Mutex
	calls []call // guarded by mu
}

type call struct {
	at     time.Time
	model  string
	tokens int
}

func newMock(models ...model) *mock {
	m := &mock{models: map[string]model{}}
	for _, each := range models {
		m.models[each.name] = each
	}
	return m
}

func (m *mock) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var q question
	if err := json.NewDecoder(r.Body).Decode(&q); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	answer := min(q.MaxTokens, 100+rand.N(100))
	total := countTokens(q.Prompt) + answer
	if !m.admit(q.Model, total) {
		m.refused.Add(1)
		w.WriteHeader(http.StatusTooManyRequests)
		return
	}
	out := json.NewEncoder(w)
	for ; answer > 0; answer -= 20 {
		if out.Encode(chunk{Text: strings.Repeat("word ", min(answer, 20))}) != nil {
			return
		}
		_ = http.NewResponseController(w).Flush()
		time.Sleep(25 * time.Millisecond)
	}
	_ = out.Encode(chunk{TotalTokens: total})
}

func (m *mock) admit(name string, tokens int) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	left := m.models[name]
	for _, c := range m.calls {
		if c.model == name && time.Since(c.at) < window {
			left.requests, left.tokens = left.requests-1, left.tokens-c.tokens
		}
	}
	if left.requests < 1 || left.tokens < tokens {
		return false
	}
	m.calls = append(m.calls, call{time.Now(), name, tokens})
	return true
}
