package speedtrap

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/speedtrap/speedtrap/internal/shrinking"
	"github.com/speedtrap/speedtrap/store"
)

// An engine is what a trap and all its views share in one process.
//
// Locks are taken in this order: a retired lane's, a later lane's, then any one of
// the engine's.
type engine struct {
	Config
	lease, timeout micros
	started        time.Time
	instance       string // starts the ID of each of its holders

	policy    atomic.Pointer[policy]
	listening atomic.Bool // the store's events are arriving
	listened  atomic.Bool // or ever have
	halted    atomic.Bool // the store's latest answer was "stopped"

	life      context.Context // ends at Close
	end       context.CancelFunc
	stopWatch func()

	mu       sync.RWMutex // guards the next three
	lanes    shrinking.Map[laneID, *lane]
	holders  shrinking.Map[string, *lane]
	families shrinking.Map[string, *lane] // the youngest lane of each first key

	serial  atomic.Int64 // numbers lanes and waiters
	backlog backlog
	crew    crew
	pulse   pulse
	health  health
}

func newEngine(cfg Config) (*engine, error) {
	if err := cfg.complete(); err != nil {
		return nil, err
	}
	e := &engine{
		Config: cfg, lease: store.Span(cfg.Lease), timeout: store.Span(cfg.StoreTimeout),
		started: time.Now(), instance: rand.Text()[:16],
	}
	p, err := newPolicy(cfg.Limits, &e.Config)
	if err != nil {
		return nil, fmt.Errorf("speedtrap: Config.Limits%w", err)
	}
	e.policy.Store(p)
	// Units that Defaults leave out can still come with each call.
	err = (&Trap{engine: e}).newPlan(layer{options: cfg.Defaults}).err
	if _, partial := errors.AsType[*unstatedError](err); err != nil && !partial {
		return nil, fmt.Errorf("speedtrap: Config.Defaults: %w", err)
	}
	e.halted.Store(cfg.StartStopped)
	e.life, e.end = context.WithCancel(context.Background())
	e.stopWatch = cfg.Store.Watch(cfg.Name, e.notify)
	return e, nil
}

// now starts at 1, so that 0 can mean "not yet".
func (e *engine) now() micros { return micros(time.Since(e.started)/time.Microsecond) + 1 }

// renewal is how often a lane that holds or waits must be heard from.
func (e *engine) renewal() micros { return e.lease * 2 / 5 }

// trustedFor is how long after a request its grants are surely still held.
func (e *engine) trustedFor() micros { return e.lease * 4 / 5 }

func (e *engine) closed() bool { return e.life.Err() != nil }

// bounded limits one call to the store.
func (e *engine) bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, e.StoreTimeout, errStoreTimeout)
}

var errStoreTimeout = errors.New("StoreTimeout has passed")

// lockLane returns the lane for p, locked.
func (e *engine) lockLane(p *plan) *lane {
	l := p.lane.Load()
	for {
		if l != nil {
			l.mu.Lock()
			if !l.retired {
				break
			}
			l.mu.Unlock()
		}
		l = e.lane(laneID{p.key, p.policy.shape}, p.policy)
		p.lane.Store(l)
	}
	return l
}

func (e *engine) find(id laneID) *lane {
	e.mu.RLock()
	defer e.mu.RUnlock()
	return e.lanes.Get(id)
}

func (e *engine) lane(id laneID, p *policy) *lane {
	if l := e.find(id); l != nil {
		return l
	}
	l := newLane(e, id, p, e.instance+strconv.FormatInt(e.serial.Add(1), 10))
	e.mu.Lock()
	defer e.mu.Unlock()
	if first := e.lanes.Get(id); first != nil {
		return first
	}
	e.lanes.Set(id, l)
	e.holders.Set(l.holder, l)
	if l.elder = e.families.Get(l.key.First()); l.elder != nil {
		l.elder.younger = l
	}
	e.families.Set(l.key.First(), l)
	return l
}

func (e *engine) forget(l *lane) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.lanes.Delete(l.id)
	e.holders.Delete(l.holder)
	if l.elder != nil {
		l.elder.younger = l.younger
	}
	switch {
	case l.younger != nil:
		l.younger.elder = l.elder
	case l.elder != nil:
		e.families.Set(l.key.First(), l.elder)
	default:
		e.families.Delete(l.key.First())
	}
	l.elder, l.younger = nil, nil
}

// eachLane calls f, under the lane's lock, for the lanes of path and below.
func (e *engine) eachLane(path string, f func(l *lane, now micros)) {
	key := store.Key{Trap: e.Name, Path: path}
	var lanes []*lane
	e.mu.RLock()
	if path == "" {
		for _, l := range e.holders.All() {
			lanes = append(lanes, l)
		}
	} else {
		for l := e.families.Get(key.First()); l != nil; l = l.elder {
			if key.Covers(l.key) {
				lanes = append(lanes, l)
			}
		}
	}
	e.mu.RUnlock()
	for _, l := range lanes {
		l.locked(f)
	}
}

// notify acts on an event from the store.
func (e *engine) notify(ev store.Event) {
	switch ev.Kind {
	case store.Turn:
		for _, id := range ev.Holders {
			e.mu.RLock()
			l := e.holders.Get(id)
			e.mu.RUnlock()
			if l != nil {
				l.locked(func(l *lane, _ micros) { l.syncLocked() })
			}
		}
	case store.Changed:
		e.eachLane(ev.Path, (*lane).changedLocked)
	case store.Deaf:
		e.listening.Store(false)
		e.eachLane("", (*lane).changedLocked)
	case store.Listening:
		// Nothing relies on events before the first, so none has been missed.
		if e.listening.Store(true); e.listened.Swap(true) {
			e.eachLane("", (*lane).doubtLocked)
		}
	case store.Lost, store.Evicted:
		e.eachLane(ev.Path, (*lane).doubtLocked)
	}
}

// flush returns when the lanes of path and below, after prepare, have told the
// store all that they had to.
func (e *engine) flush(ctx context.Context, path string, prepare func(*lane, micros)) error {
	var flushes []*flush
	e.eachLane(path, func(l *lane, now micros) {
		prepare(l, now)
		if l.unreportedLocked() {
			flushes = append(flushes, l.flushLocked())
		}
	})
	var first error
	for _, f := range flushes {
		if err := f.wait(ctx); first == nil {
			first = err
		}
	}
	return first
}

func (e *engine) close() error {
	e.end()
	err := e.flush(context.Background(), "", (*lane).closeLocked)
	e.stopWatch()
	e.health.wait()
	if err != nil {
		return unavailable(err)
	}
	return nil
}
