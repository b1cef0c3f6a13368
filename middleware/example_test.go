package middleware_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"

	"github.com/speedtrap/speedtrap"
	"github.com/speedtrap/speedtrap/memstore"
	"github.com/speedtrap/speedtrap/middleware"
)

func Example() {
	store := memstore.New()
	customers, err := speedtrap.New(speedtrap.Config{
		Name: "customers", Store: store,
		Limits: []speedtrap.Limit{speedtrap.PerMinute(100), speedtrap.Quota()},
	})
	if err != nil {
		panic(err)
	}
	defer customers.Close()
	visitors, err := speedtrap.New(speedtrap.Config{
		Name: "visitors", Store: store,
		Limits: []speedtrap.Limit{speedtrap.PerMinute(10)},
	})
	if err != nil {
		panic(err)
	}
	defer visitors.Close()
	if err := customers.For("trial-token").SetQuota(context.Background(), 15); err != nil {
		panic(err)
	}
	health, items, export := http.NotFoundHandler(), noContent, noContent

	guard, err := middleware.New(middleware.Config{
		Trap:           customers, // by X-API-Key
		Anonymous:      visitors,  // by address; leave it out to require a token
		TrustedProxies: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")},
	})
	if err != nil {
		panic(err)
	}
	mux := http.NewServeMux()
	mux.Handle("GET /health", health)
	mux.Handle("GET /items", guard.Wrap(items))
	mux.Handle("GET /export", guard.Wrap(export, speedtrap.Cost(10)))

	for _, token := range []string{"trial-token", "trial-token", "made-up", ""} {
		w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/export", nil)
		r.Header.Set("X-API-Key", token)
		mux.ServeHTTP(w, r)
		fmt.Println(w.Code, w.Header()["Ratelimit"])
	}
	// Output:
	// 204 ["limit-1";r=90;t=60, "limit-2";r=5]
	// 429 ["limit-1";r=90;t=60, "limit-2";r=5]
	// 401 []
	// 204 ["limit-1";r=0;t=60]
}
