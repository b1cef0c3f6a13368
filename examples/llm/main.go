// Llm keeps calls to a language model within a budget of requests and tokens
// for each model. A call reserves the most that it could use, and settles what
// it did use once its answer has streamed. Batch work takes all it can get but
// for some headroom, so that a person's question does not wait behind it.
//
// The API is a local mock, and its window is 2 s where a real one has a minute.
package main

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/speedtrap/speedtrap"
	"github.com/speedtrap/speedtrap/memstore"
)

const window = 2 * time.Second

// A model is a name, and what the API allows for it in a window.
type model struct {
	name             string
	requests, tokens int
}

var (
	large = model{"large", 30, 3000}
	small = model{"small", 10, 10_000}
)

func main() {
	api := newMock(large, small)
	server := httptest.NewServer(api)
	start := time.Now()
	err := run(server.URL, http.DefaultTransport, func(r result) {
		fmt.Printf("%4.1fs  %-5s  %-5s  waited %4.2fs  reserved %d tokens, used %d\n",
			time.Since(start).Seconds(), r.kind, r.model, r.waited.Seconds(), r.reserved, r.used)
	})
	server.Close()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("The API refused %d calls.\n", api.refused.Load())
}

// run works through a batch for each model while a person chats.
func run(url string, base http.RoundTripper, report func(result)) error {
	trap, err := speedtrap.New(speedtrap.Config{Name: "llm", Store: memstore.New(), Mode: speedtrap.Queue})
	if err != nil {
		return err
	}
	defer trap.Close()
	c := &client{trap: trap, url: url, http: &http.Client{Transport: &speedtrap.Transport{Trap: trap, Base: base}}}

	all, ctx := errgroup.WithContext(context.Background())
	ask := func(ctx context.Context, kind string, m model, prompt string) {
		all.Go(func() error {
			r, err := c.complete(ctx, m, prompt)
			if err == nil {
				r.kind = kind
				report(r)
			}
			return err
		})
	}

	batch := speedtrap.WithOptions(ctx, speedtrap.Priority(-1), speedtrap.Headroom(0.3))
	for range 20 {
		ask(batch, "batch", large, "Summarise this report in one paragraph.")
	}
	for range 10 {
		ask(batch, "batch", small, "Give this report a title.")
	}
	for range 4 {
		time.Sleep(window / 2)
		ask(ctx, "chat", large, "What does the report conclude?")
	}
	return all.Wait()
}
