package speedtrap

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"path"
	"strings"
)

// A Route says how a [Transport] treats the requests that match a pattern.
type Route struct {
	// Pattern is as for [http.ServeMux], such as "POST api.example.com/channels/{id}/".
	// The host is matched without its port.
	Pattern string

	// Exempt sends the requests unthrottled, as suits a CDN or a health check.
	Exempt bool

	// Trap replaces the Transport's.
	Trap *Trap

	// Key, if set, gives a key that nests in the Transport's and the context's.
	Key KeyFunc

	// Options are the requests' defaults, which the context's override. A Key
	// among them nests last.
	Options []Option
}

// A KeyFunc returns a request's key, or "" to add none.
type KeyFunc func(*http.Request) string

// ByHost keys a request by its URL's host and port.
func ByHost(req *http.Request) string { return strings.ToLower(req.URL.Host) }

// ByHeader keys a request by a header's value. A token that is rotated makes a
// poor key: each new one starts a new count, which the API's does not.
func ByHeader(name string) KeyFunc {
	return func(req *http.Request) string { return req.Header.Get(name) }
}

// ByPath keys a request by a wildcard of its route's pattern.
func ByPath(wildcard string) KeyFunc {
	return func(req *http.Request) string { return req.PathValue(wildcard) }
}

// route returns the engine that admits req, or nil if it is exempt, and the plan.
func (t *Transport) route(req *http.Request) (*engine, *plan, error) {
	if err := t.Validate(); err != nil {
		return nil, nil, err
	}
	route, matched := t.router.match(req)
	trap := cmp.Or(route.Trap, t.Trap)
	switch {
	case route.Exempt:
		return nil, nil, nil
	case trap == nil:
		return nil, nil, errors.New("speedtrap: no route gives the request a trap, and Transport.Trap is nil")
	case t.Key == nil && route.Key == nil && route.Options == nil:
		return trap.engine, trap.plan(req.Context(), nil), nil
	}
	var before, after []Option
	before = t.Key.appendTo(before, matched)
	after = route.Key.appendTo(after, matched)
	for _, o := range route.Options {
		if o.kind == optKey {
			after = append(after, o)
		} else {
			before = append(before, o)
		}
	}
	return trap.engine, trap.newPlan(layer{options: before}, layer{optionsFrom(req.Context()), true}, layer{options: after}), nil
}

func (f KeyFunc) appendTo(opts []Option, req *http.Request) []Option {
	if f != nil {
		if key := f(req); key != "" {
			return append(opts, Key(key))
		}
	}
	return opts
}

// A router matches requests with a ServeMux, whose handlers only say that they
// were chosen. A nil router matches nothing.
type router struct{ mux http.ServeMux }

func newRouter(routes []Route) (r *router, err error) {
	if len(routes) == 0 {
		return nil, nil
	}
	r = &router{}
	var at int
	defer func() {
		if problem := recover(); problem != nil { // how ServeMux reports a bad pattern
			r, err = nil, fmt.Errorf("speedtrap: Transport.Routes[%d]: %v", at, problem)
		}
	}()
	for i, route := range routes {
		at = i
		method, _, _ := strings.Cut(route.Pattern, "/")
		if host := method[strings.LastIndexAny(method, " \t")+1:]; host != strings.ToLower(host) || hasPort(host) {
			return nil, fmt.Errorf("speedtrap: Transport.Routes[%d]: the host %q would never match; write it in lower case, with no port", i, host)
		}
		r.mux.HandleFunc(route.Pattern, func(w http.ResponseWriter, _ *http.Request) { w.(*choice).route = route })
	}
	return r, nil
}

func hasPort(host string) bool {
	_, _, err := net.SplitHostPort(host)
	return err == nil
}

// match returns req's route, which is zero if there is none, and a copy of req
// that has the pattern's wildcards.
func (r *router) match(req *http.Request) (Route, *http.Request) {
	if r == nil {
		return Route{}, req
	}
	// A mux redirects a path that is not clean, and that would match no route.
	escaped := req.URL.EscapedPath()
	clean := path.Clean("/" + escaped)
	if clean != "/" && strings.HasSuffix(escaped, "/") {
		clean += "/"
	}
	c, matched := r.try(req, clean)
	if c.redirected { // to the subtree of that name
		c, matched = r.try(req, clean+"/")
	}
	return c.route, matched
}

func (r *router) try(req *http.Request, escapedPath string) (choice, *http.Request) {
	u := *req.URL
	u.RawPath = escapedPath
	u.Path, _ = url.PathUnescape(escapedPath) // EscapedPath is always valid
	matched := req.WithContext(req.Context())
	matched.URL, matched.Host = &u, strings.ToLower(u.Host)
	matched.Method, matched.RequestURI = cmp.Or(req.Method, http.MethodGet), ""
	var c choice
	r.mux.ServeHTTP(&c, matched)
	return c, matched
}

// A choice is a ResponseWriter that discards what a mux writes when nothing matches.
type choice struct {
	route      Route
	redirected bool
}

func (*choice) Header() http.Header         { return http.Header{} }
func (*choice) Write(p []byte) (int, error) { return len(p), nil }
func (c *choice) WriteHeader(status int)    { c.redirected = status/100 == 3 }
