package speedtrap

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"sync"
	"time"

	"github.com/speedtrap/speedtrap/internal/headers"
)

// Transport is an [http.RoundTripper] that admits each request through a trap,
// and tells the fleet what each response says about the API's limits.
//
// Put it below anything that retries, so that every attempt is counted, and
// above anything that signs or dates requests, so that they do not go stale in
// the queue. Time in the queue counts against [http.Client.Timeout].
//
// Inside [Trap.Run] on the same trap, a request has that call's key and options.
// The first one uses the call's hold; others are admitted on their own, and
// share its concurrency slot.
//
// The fields must not change after first use.
type Transport struct {
	// Trap admits the requests. It may be nil if Routes cover them all.
	Trap *Trap

	// Base sends the requests. Nil means http.DefaultTransport.
	Base http.RoundTripper

	// Key, if set, gives each request its key. Keys from the context nest in it.
	Key KeyFunc

	// Routes treat some requests differently. The most specific match applies.
	Routes []Route

	// Classify, if set, is given each response and what its status and headers
	// say, and returns what the trap should act on. It can read the start of the
	// body with PeekBody.
	Classify func(*http.Response, Feedback) Feedback

	// Retries is how many times a refused request is sent again, if its body can
	// be. Each waits for admission within the context and MaxWait, which in Reject
	// mode defaults to a minute; if it cannot, the refusal is returned. Zero suits SDKs, which
	// have retries of their own.
	Retries int

	// Timeout bounds each attempt from its admission to the end of the response
	// body, so unlike http.Client.Timeout it leaves out the queue. Zero means none.
	Timeout time.Duration

	once   sync.Once
	router *router
	err    error
}

// Validate returns what is wrong with the fields, if anything. Every request
// fails with that error.
func (t *Transport) Validate() error {
	t.once.Do(func() {
		switch {
		case t.Trap == nil && len(t.Routes) == 0:
			t.err = errors.New("speedtrap: Transport.Trap is nil")
		case t.Retries < 0 || t.Timeout < 0:
			t.err = errors.New("speedtrap: Transport.Retries or Timeout is negative")
		default:
			t.router, t.err = newRouter(t.Routes)
		}
	})
	return t.err
}

func (t *Transport) base() http.RoundTripper { return cmp.Or(t.Base, http.DefaultTransport) }

// CloseIdleConnections passes the call on to Base, if it has such a method.
func (t *Transport) CloseIdleConnections() {
	if base, ok := t.base().(interface{ CloseIdleConnections() }); ok {
		base.CloseIdleConnections()
	}
}

// RoundTrip implements [http.RoundTripper]. A response that refuses the call is
// returned like any other.
func (t *Transport) RoundTrip(req *http.Request) (*http.Response, error) {
	body := req.Body
	defer func() {
		if body != nil { // it never reached Base
			body.Close()
		}
	}()
	e, p, err := t.route(req)
	if err != nil {
		return nil, err
	}
	if e == nil {
		body = nil
		return t.base().RoundTrip(req)
	}
	trip, err := e.startTrip(req.Context(), p, false)
	if err != nil {
		return nil, err
	}
	for retries := t.Retries; ; retries-- {
		sent := body
		body = nil
		resp, f, err := t.send(req, sent, trip)
		replayable := req.Body == nil || req.Body == http.NoBody || req.GetBody != nil
		if err != nil || !f.Refused || retries == 0 || !replayable || e.Mode == LetOffWithAWarning || !buffer(resp) {
			return resp, err
		}
		if req.GetBody != nil {
			if body, err = req.GetBody(); err != nil {
				return resp, nil
			}
		}
		if trip, err = e.startTrip(req.Context(), p, true); err != nil {
			if req.Context().Err() != nil {
				return nil, err
			}
			return resp, nil
		}
	}
}

// send makes one admitted attempt.
func (t *Transport) send(req *http.Request, body io.ReadCloser, trip *trip) (*http.Response, Feedback, error) {
	ctx, cancel := trip.trace(req.Context()), context.CancelFunc(nil)
	if t.Timeout > 0 {
		ctx, cancel = context.WithTimeout(ctx, t.Timeout)
	}
	trip.cancel = cancel
	var resp *http.Response
	delivered := false
	defer func() {
		if delivered {
			return
		}
		// There was an error, or a panic in Base or a hook.
		if resp != nil && resp.Body != nil {
			resp.Body.Close()
		}
		trip.failed()
		trip.over()
	}()

	out := req.WithContext(ctx)
	out.Body = body
	resp, err := t.base().RoundTrip(out)
	if err != nil {
		return nil, Feedback{}, err
	}
	now := trip.engine.now()
	reading := headers.Read(resp.StatusCode, resp.Header, trip.engine.started.Add(now.Duration()))
	f := Feedback{Refused: reading.Refused, RetryAfter: reading.Wait}
	if t.Classify != nil {
		f = t.Classify(resp, f)
	}
	trip.heed(f)
	trip.answered(reading.Budgets, resp.StatusCode, now)
	delivered = true
	trip.overWith(out, resp)
	return resp, f, nil
}

// PeekBody returns up to n bytes from the start of a response's body, and leaves
// the body to be read in full. It waits for that many or the end, so do not call
// it on a stream.
func PeekBody(resp *http.Response, n int) []byte {
	start, _ := peek(resp, n) // whoever reads the body gets the error
	return start
}

func peek(resp *http.Response, n int) ([]byte, error) {
	if resp.Body == nil || resp.StatusCode == http.StatusSwitchingProtocols {
		return nil, nil
	}
	start, err := io.ReadAll(io.LimitReader(resp.Body, int64(n)))
	var rest io.Reader = resp.Body
	if err != nil {
		rest = failedReader{err}
	}
	resp.Body = struct {
		io.Reader
		io.Closer
	}{io.MultiReader(bytes.NewReader(start), rest), resp.Body}
	return start, err
}

type failedReader struct{ err error }

func (r failedReader) Read([]byte) (int, error) { return 0, r.err }

// maxRefusalBody is the longest refusal that is kept while a retry waits.
const maxRefusalBody = 1 << 20

// buffer drains and closes a response, but leaves it readable in case it is the
// last. It reports false, and leaves the response open, if that is not possible.
func buffer(resp *http.Response) bool {
	whole, err := peek(resp, maxRefusalBody)
	if len(whole) == maxRefusalBody {
		return false
	}
	if resp.Body != nil {
		resp.Body.Close()
	}
	resp.Body = io.NopCloser(io.MultiReader(bytes.NewReader(whole), failedReader{cmp.Or(err, io.EOF)}))
	return true
}
