package main

import (
	"bytes"
	"crypto/tls"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/speedtrap/speedtrap"
	"github.com/speedtrap/speedtrap/config"
	"github.com/speedtrap/speedtrap/middleware"
)

const (
	// idleConns lets a whole window's burst find its connections again. With
	// net/http's 2, most requests would pay for a handshake.
	idleConns = 1024
	// smallBody is the longest request body that is read before it queues.
	smallBody = 64 << 10
)

// A forwarder is the proxy's handler. It logs no path, query or header.
type forwarder struct {
	proxy     *httputil.ReverseProxy
	confined  bool // to the upstream's path
	keyHeader string
	logger    *slog.Logger
}

func newForwarder(trap *speedtrap.Trap, c config.Proxy, logger *slog.Logger) *forwarder {
	f := &forwarder{
		proxy:     newReverseProxy(c.Upstream.URL),
		confined:  strings.Trim(c.Upstream.URL.Path, "/") != "",
		keyHeader: string(c.KeyHeader),
		logger:    logger,
	}
	limited := &speedtrap.Transport{Trap: trap, Base: marking{f.proxy.Transport}, Retries: c.Retries, Timeout: c.Timeout}
	if f.keyHeader != "" {
		limited.Key = speedtrap.ByHeader(f.keyHeader)
	}
	f.proxy.Transport, f.proxy.ErrorHandler = limited, f.fail
	f.proxy.ModifyResponse = func(resp *http.Response) error {
		closeAfterStream(resp.Header, resp.Request)
		return nil
	}
	return f
}

// newReverseProxy returns a proxy that knows nothing of limits.
func newReverseProxy(upstream *url.URL) *httputil.ReverseProxy {
	base := http.DefaultTransport.(*http.Transport).Clone()
	base.MaxIdleConns, base.MaxIdleConnsPerHost = idleConns, idleConns
	base.DisableCompression = true // that is between the client and the API
	return &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			// ReverseProxy drops parameters that Go cannot parse, such as tagged=a;b.
			r.Out.URL.RawQuery = r.In.URL.RawQuery
			r.SetURL(upstream)
		},
		Transport:     base,
		FlushInterval: 50 * time.Millisecond, // for bodies of known length; others flush at once
		BufferPool:    &buffers{},
	}
}

func (f *forwarder) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch {
	// Such a request was meant for another host, and the upstream must not see its credentials.
	case r.Method == http.MethodConnect, !strings.HasPrefix(r.RequestURI, "/"):
		answer(w, http.StatusBadRequest, "not_a_forward_proxy", "Use this address as the API's base URL, not as an HTTP proxy.")
	case f.confined && slices.Contains(strings.Split(r.URL.Path, "/"), ".."):
		answer(w, http.StatusBadRequest, "bad_path", `The path has a ".." segment.`)
	case len(r.Header.Get(f.keyHeader)) > speedtrap.MaxKeyLen:
		answer(w, http.StatusBadRequest, "key_too_long", "The key header is longer than 8 KiB.")
	case prepareBody(w, r) != nil:
		answer(w, http.StatusBadRequest, "bad_body", "The request's body was cut short.")
	default:
		f.proxy.ServeHTTP(w, r)
	}
}

// prepareBody reads a small body now. Only then does net/http notice a client
// that hangs up, whose request must leave the queue and not be sent later. It
// also lets the request be retried. Any other body streams.
func prepareBody(w http.ResponseWriter, r *http.Request) error {
	if r.ContentLength == 0 {
		return nil
	}
	if streams(r) {
		// Or a response that starts early would end the upload.
		return http.NewResponseController(w).EnableFullDuplex()
	}
	body, err := io.ReadAll(r.Body)
	r.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(body)), nil }
	r.Body, _ = r.GetBody()
	return err
}

func streams(r *http.Request) bool { return r.ContentLength < 0 || r.ContentLength > smallBody }

// closeAfterStream makes a streamed upload the last on its connection. In full
// duplex, net/http breaks a connection on which part of a body was left unread,
// and the client's next request would be lost with it.
func closeAfterStream(response http.Header, r *http.Request) {
	if streams(r) {
		response.Add("Connection", "close")
	}
}

// fail answers a request that the trap refused, or that got no response.
func (f *forwarder) fail(w http.ResponseWriter, r *http.Request, err error) {
	closeAfterStream(w.Header(), r)
	_, sent := errors.AsType[upstreamError](err)
	if r.Context().Err() != nil || !sent && middleware.StatusCode(err) != http.StatusInternalServerError {
		middleware.WriteError(w, r, err)
		return
	}
	f.logger.Warn("no response from the upstream", "cause", cause(err))
	if timedOut(err) {
		answer(w, http.StatusGatewayTimeout, "upstream_timeout", "The API did not answer in time.")
	} else {
		answer(w, http.StatusBadGateway, "upstream_failed", "The API did not answer.")
	}
}

// cause describes an error by those parts that are known to quote nothing from
// the request or the response.
func cause(err error) string {
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Op != "readfrom" { // which wraps a body's error
		return op.Error()
	}
	if bad, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return bad.Error()
	}
	if timedOut(err) {
		return "timed out"
	}
	return "the connection closed, or did not keep to HTTP or TLS"
}

func timedOut(err error) bool {
	e, ok := errors.AsType[net.Error](err)
	return ok && e.Timeout()
}

// answer writes an error in the form of [middleware.WriteError].
func answer(w http.ResponseWriter, status int, code, message string) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(struct { // it fails only if the client has gone
		Error   string `json:"error"`
		Message string `json:"message"`
	}{code, message})
}

// marking tells the errors of a transport from those of the trap above it.
type marking struct{ base http.RoundTripper }

type upstreamError struct{ error }

func (e upstreamError) Unwrap() error { return e.error }

func (m marking) RoundTrip(r *http.Request) (*http.Response, error) {
	resp, err := m.base.RoundTrip(r)
	if err != nil {
		return nil, upstreamError{err}
	}
	return resp, nil
}

// buffers saves ReverseProxy from allocating one for each response.
type buffers struct{ pool sync.Pool }

type buffer = [32 << 10]byte

func (b *buffers) Get() []byte {
	if buf, ok := b.pool.Get().(*buffer); ok {
		return buf[:]
	}
	return new(buffer)[:]
}

func (b *buffers) Put(buf []byte) { b.pool.Put((*buffer)(buf)) }
