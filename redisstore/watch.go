package redisstore

import (
	"context"
	"errors"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/vmihailenco/msgpack/v5"

	"github.com/speedtrap/speedtrap/store"
)

const (
	// A subscription is pinged when it has been quiet for this long, and given
	// up when the ping has been too.
	heartbeat = time.Second
	// patience bounds the wait for Redis in the background, and when stopping.
	patience = 500 * time.Millisecond
	// errandLease is how long a header is kept for a script that has no holder.
	errandLease store.Micros = 1_000_000
)

// A watch relays one trap's events, and keeps the memory of its controls current.
type watch struct {
	store  *Store
	trap   string
	memory *memory
	notify func(store.Event)

	changed chan place    // controls to read; one that does not fit is read on its next use
	doubt   chan struct{} // Redis may have forgotten any control
}

// message is an event as the scripts publish it.
type message struct {
	store.Event `msgpack:",inline"`
	Header      string // of the shard, if an operator's control changed
}

// Watch implements [store.Store].
func (s *Store) Watch(trap string, notify func(store.Event)) (stop func()) {
	m, release := s.remember(trap)
	w := &watch{s, trap, m, notify, make(chan place, 8*clusterShards), make(chan struct{}, 1)}
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { w.listen(ctx) })
	running.Go(func() { w.tend(ctx) })
	return sync.OnceFunc(func() {
		cancel()
		release()
		// A dial to a hung server ends only when go-redis times out.
		bounded, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		_ = walkAway(bounded, func() error { running.Wait(); return nil })
	})
}

// listen stays subscribed until ctx ends.
func (w *watch) listen(ctx context.Context) {
	pause := newBackOff(20*time.Millisecond, patience)
	for {
		if w.subscribe(ctx) {
			w.notify(store.Event{Kind: store.Deaf})
			pause.Reset()
		}
		if !sleep(ctx, pause.NextBackOff()) {
			return
		}
	}
}

// subscribe relays events until the connection fails, and reports whether it
// ever worked.
func (w *watch) subscribe(ctx context.Context) (listened bool) {
	sub := w.store.client.Subscribe(ctx, w.store.channel(w.trap))
	defer sub.Close()
	defer context.AfterFunc(ctx, func() { sub.Close() })()
	for pinged := false; ; {
		got, err := sub.ReceiveTimeout(ctx, heartbeat)
		if errors.Is(err, os.ErrDeadlineExceeded) && !pinged {
			pinged, err = true, sub.Ping(ctx)
		}
		if err != nil {
			return listened
		}
		switch got := got.(type) {
		case nil:
			continue
		case *redis.Subscription:
			listened = true
			w.suspect()
			w.notify(store.Event{Kind: store.Listening})
		case *redis.Message:
			w.relay(got.Payload)
		}
		pinged = false
	}
}

func (w *watch) relay(payload string) {
	var m message
	if msgpack.Unmarshal([]byte(payload), &m) != nil {
		return
	}
	switch prefix, ok := strings.CutSuffix(m.Header, ":"+headerKey); {
	case m.Kind == store.Evicted && w.memory.evicted(m.Path, false), m.Kind == store.Lost && m.Path == "":
		w.suspect()
	case ok:
		// The control is read, not sent along: channels span a server's
		// databases, so the event may be about a namesake in another.
		select {
		case w.changed <- place{shard{w.trap, prefix}, m.Path}:
		default:
		}
	}
	w.notify(m.Event)
}

func (w *watch) suspect() {
	select {
	case w.doubt <- struct{}{}:
	default:
	}
}

// tend reads changed controls and puts back forgotten ones, until ctx ends.
func (w *watch) tend(ctx context.Context) {
	tick := time.NewTicker(10 * heartbeat)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case now := <-tick.C:
			w.memory.prune(now)
		case p := <-w.changed:
			_ = w.compare(ctx, p) // its next use reads it too
		case <-w.doubt:
			for _, p := range w.memory.places() {
				if w.compare(ctx, p) != nil && sleep(ctx, patience) {
					w.suspect()
					break
				}
			}
		}
	}
}

// compare leaves the later version of a control both in Redis and in memory.
func (w *watch) compare(ctx context.Context, p place) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	_, err := w.store.order(ctx, []shard{p.shard}, p.path, store.Control{Lease: errandLease})
	return err
}
