package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/speedtrap/speedtrap"
	"github.com/speedtrap/speedtrap/config"
	"github.com/speedtrap/speedtrap/memstore"
	"github.com/speedtrap/speedtrap/redisstore"
)

type proxyCmd struct {
	Trap string `arg:"" optional:"" help:"The trap's name. By default the file's only trap, or without a file the upstream's host."`

	// A string, because kong quotes a variable that it cannot parse.
	Upstream string         `env:"SPEEDTRAP_UPSTREAM" placeholder:"URL" help:"The API to forward to."`
	Listen   config.Address `env:"SPEEDTRAP_LISTEN" placeholder:"ADDR" help:"Where to listen (default: 127.0.0.1:8080)."`
	scope
	KeyHeader       config.HeaderName `placeholder:"NAME" help:"Count each value of this request header as its own key."`
	Mode            *config.Mode      `placeholder:"MODE" help:"queue (the default), reject or warn."`
	MaxWait         *config.Duration  `placeholder:"SPAN" help:"Refuse a request that would queue for longer (default: as long as the client stays)."`
	Retries         *uint8            `placeholder:"N" help:"How many times to resend a request that the API refused."`
	UpstreamTimeout *config.Duration  `placeholder:"SPAN" help:"Bound each exchange with the API, not counting the queue."`
	DrainTimeout    config.Duration   `default:"25s" help:"How long requests have to finish after SIGTERM."`
}

func (*proxyCmd) Help() string {
	return `Flags override the config file. Without a Redis the limits hold for this process alone. Examples:

  speedtrap proxy --upstream https://api.example.com --limit 100/s
  speedtrap proxy --upstream https://api.example.com --limit 100/s --redis redis://localhost:6379
  speedtrap proxy github --config speedtrap.yaml`
}

func (c *proxyCmd) Run(ctx context.Context, a *app) error {
	file, redis, err := a.load()
	if err != nil {
		return err
	}
	t, err := c.resolve(a, file)
	if err != nil {
		return err
	}
	logger := a.logger()
	log.SetOutput(withheld{logger})

	settings := t.Config(memstore.New())
	if client, err := redis.Client(); err == nil {
		defer client.Close()
		settings.Store = redisstore.New(client)
	}
	settings.Mode, settings.Logger = speedtrap.Mode(*t.Proxy.Mode), logger
	override(&settings.MaxWait, (*time.Duration)(c.MaxWait))
	trap, err := speedtrap.New(settings)
	if err != nil {
		return err
	}
	defer trap.Close()
	view := t.view(trap)
	if err := preflight(view, redis, logger); err != nil {
		return err
	}

	listener, err := net.Listen("tcp", string(t.Proxy.Listen))
	if err != nil {
		return failure{err}
	}
	if !listener.Addr().(*net.TCPAddr).IP.IsLoopback() {
		logger.Warn("not on loopback: whoever can connect can use the API's limit")
	}
	if len(t.Limits) == 0 {
		logger.Warn("no limits are given: only the API's headers and refusals will slow requests")
	}
	logger.Info("listening", "address", listener.Addr().String(), "upstream", t.Proxy.Upstream.String(),
		"trap", t.Name, "limits", t.Limits, "mode", settings.Mode.String(), "redis", redis.String())
	return c.serve(ctx, listener, newForwarder(view, t.Proxy, logger), trap, logger)
}

// resolve returns the trap to serve, with flags over the file and defaults under it.
func (c *proxyCmd) resolve(a *app, file *config.File) (target, error) {
	var upstream config.Upstream
	if c.Upstream != "" {
		if err := upstream.UnmarshalText([]byte(c.Upstream)); err != nil {
			return target{}, fmt.Errorf("--upstream: %w", err)
		}
	}
	name := c.Trap
	switch {
	case name != "":
	case file != nil && len(file.Traps) > 1:
		return target{}, fmt.Errorf("name the trap to serve: one of %q", trapNames(file))
	case file != nil:
		name = trapNames(file)[0]
	case upstream.URL != nil:
		name = strings.ToLower(upstream.URL.Host)
	}
	t, err := c.target(file, name, a.stdin)
	if err != nil {
		return t, err
	}
	p := &t.Proxy
	p.Upstream = cmp.Or(upstream, p.Upstream)
	p.Listen = cmp.Or(c.Listen, p.Listen, "127.0.0.1:8080")
	p.KeyHeader = cmp.Or(c.KeyHeader, p.KeyHeader)
	p.Mode = cmp.Or(c.Mode, p.Mode, new(config.Mode(speedtrap.Queue)))
	override(&p.Timeout, (*time.Duration)(c.UpstreamTimeout))
	if c.Retries != nil {
		p.Retries = int(*c.Retries)
	}
	if p.Upstream.URL == nil {
		return t, errors.New("there is no API to forward to: give --upstream, or proxy.upstream in the file")
	}
	return t, nil
}

func override(setting, flag *time.Duration) {
	if flag != nil {
		*setting = *flag
	}
}

// preflight refuses a trap that could never admit a request, and warns of the store.
func preflight(trap *speedtrap.Trap, redis config.Redis, logger *slog.Logger) error {
	// With a context that has ended, Ready checks the call and does not wait.
	ended, end := context.WithCancel(context.Background())
	end()
	if err := trap.Ready(ended); !errors.Is(err, context.Canceled) {
		return fmt.Errorf("no request could pass: %w; the proxy takes what a request uses from cost and units in the config file", err)
	}
	status, err := trap.Status(context.Background())
	switch {
	case !redis.IsZero() && err != nil:
		logger.Warn("Redis does not answer yet", "error", err)
	case !redis.IsZero():
	case errors.Is(status.Err, speedtrap.ErrStopped), errors.Is(status.Err, speedtrap.ErrNoQuota):
		return errors.New("without a Redis nothing could start this trap or set its quota: give --redis")
	default:
		logger.Warn("no Redis is given: the limits are kept in this process, and shared with no other")
	}
	return nil
}

// farewell is how long requests that are refused at the end of a drain have to hear of it.
const farewell = time.Second

// serve returns when ctx has ended and the requests under way have drained.
func (c *proxyCmd) serve(ctx context.Context, listener net.Listener, h http.Handler, trap *speedtrap.Trap, logger *slog.Logger) error {
	server := &http.Server{Handler: h, ReadHeaderTimeout: 30 * time.Second, IdleTimeout: 2 * time.Minute}
	defer server.Close()
	served := make(chan error, 1)
	go func() { served <- server.Serve(listener) }()
	select {
	case err := <-served:
		return failure{err}
	case <-ctx.Done():
	}

	patience := time.Duration(c.DrainTimeout)
	logger.Info("draining", "timeout", patience.String())
	defer time.AfterFunc(patience, func() { trap.Close() }).Stop() // answers those still queued
	ctx, cancel := context.WithTimeout(context.Background(), patience+farewell)
	defer cancel()
	if server.Shutdown(ctx) != nil {
		return failure{errors.New("some requests were cut off at the end of --drain-timeout")}
	}
	logger.Info("stopped")
	return nil
}

func (a *app) logger() *slog.Logger {
	options := &slog.HandlerOptions{ReplaceAttr: func(_ []string, attr slog.Attr) slog.Attr {
		if err, ok := attr.Value.Any().(error); ok {
			return slog.String(attr.Key, explain(err))
		}
		return attr
	}}
	if a.JSON {
		return slog.New(slog.NewJSONHandler(a.stderr, options))
	}
	return slog.New(slog.NewTextHandler(a.stderr, options))
}

// withheld stands in for the standard logger. What net/http logs there quotes
// bytes from the wire, which may hold a credential.
type withheld struct{ logger *slog.Logger }

func (w withheld) Write(p []byte) (int, error) {
	if _, stack, panicked := strings.Cut(string(p), "\ngoroutine "); panicked {
		w.logger.Error("panic while serving a request", "stack", stack) // a stack holds no text from the wire
	} else {
		w.logger.Warn("a connection broke off or did not keep to HTTP")
	}
	return len(p), nil
}
