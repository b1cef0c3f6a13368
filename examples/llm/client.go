package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"time"

	"github.com/speedtrap/speedtrap"
)

const maxAnswer = 400 // tokens

type client struct {
	trap *speedtrap.Trap
	http *http.Client
	url  string
}

type result struct {
	kind, model    string
	waited         time.Duration
	reserved, used int
}

// complete makes one call within m's budget.
func (c *client) complete(ctx context.Context, m model, prompt string) (result, error) {
	r, start := result{model: m.name, reserved: countTokens(prompt) + maxAnswer}, time.Now()
	budget := c.trap.For(m.name,
		speedtrap.SlidingWindow(m.requests, window),
		speedtrap.SlidingWindow(m.tokens, window).Of("tokens"))
	err := budget.Run(ctx, func(ctx context.Context) (err error) {
		r.waited = time.Since(start)
		if r.used, err = c.stream(ctx, question{m.name, prompt, maxAnswer}); err != nil {
			return err // the real cost is unknown, so the estimate stands
		}
		return speedtrap.Settle(ctx, "tokens", r.used)
	}, speedtrap.Units("tokens", r.reserved))
	return r, err
}

// stream stands for an SDK, which knows nothing of speedtrap. It returns the tokens used.
func (c *client) stream(ctx context.Context, q question) (int, error) {
	body, err := json.Marshal(q)
	if err != nil {
		return 0, err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, c.url, bytes.NewReader(body))
	if err != nil {
		return 0, err
	}
	resp, err := c.http.Do(req)
	if err != nil {
		return 0, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return 0, fmt.Errorf("the API answered %s", resp.Status)
	}
	var last chunk
	for chunks := json.NewDecoder(resp.Body); last.TotalTokens == 0; {
		if err := chunks.Decode(&last); err != nil {
			return 0, err
		}
	}
	return last.TotalTokens, nil
}
