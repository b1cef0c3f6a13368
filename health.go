package speedtrap

import (
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/speedtrap/speedtrap/internal/ledger"
	"github.com/speedtrap/speedtrap/store"
)

// downAfter is how many failures, one after another, make a store count as down.
const downAfter = 3

// health is what a trap knows of its store. While the store is down, lanes leave
// it alone, and one goroutine finds out when it is back.
type health struct {
	outage   atomic.Pointer[outage]        // nil while the store is up
	reported atomic.Pointer[chan struct{}] // closed once the latest change has been
	troubled atomic.Bool                   // the rest is not all zero

	mu        sync.Mutex // guards the rest
	failures  int
	failedAt  micros
	faulty    *store.Key    // whose lasting error has been reported
	faultyAt  micros        // of the last one; a key that is still in use has more
	recovered chan struct{} // closed when the latest outage's goroutine has exited
}

type outage struct {
	cause error
	local store.Store // for LocalShare
}

// record takes in the result of a request that was made at sentAt.
func (h *health) record(e *engine, req *store.Request, sentAt micros, err error) {
	if err == nil && !h.troubled.Load() {
		return
	}
	h.mu.Lock()
	report := false
	switch {
	case err == nil:
		h.failures = 0
		if report = h.faulty != nil && (*h.faulty == req.Key || e.now() > h.faultyAt+3*lastingRetry); report {
			h.faulty = nil
		}
	case errors.Is(err, store.ErrLasting):
		h.failures, h.faultyAt = 0, e.now()
		if report = h.faulty == nil; report {
			key := req.Key
			h.faulty = &key
		}
	case sentAt >= h.failedAt && h.outage.Load() == nil: // requests that fail together count once
		h.failures, h.failedAt = h.failures+1, e.now()
		if h.failures >= downAfter {
			h.goDownLocked(e, req, err)
		}
	}
	h.troubled.Store(h.failures > 0 || h.faulty != nil)
	h.mu.Unlock()
	if report {
		e.storeChanged(err)
	}
}

func (h *health) goDownLocked(e *engine, failed *store.Request, cause error) {
	o := &outage{cause: cause}
	if e.WhenStoreDown.share {
		// The fleet may have used everything just now, with calls still arriving.
		o.local = ledger.New(ledger.Options{SpentAt: time.Now().Add(failed.Lag.Duration())})
	}
	h.failures, h.faulty = 0, nil
	h.outage.Store(o)
	// The test is a write, in the place that failed, by a holder with nothing to hold.
	test := &store.Request{
		Key: failed.Key, Holder: e.instance, Limits: failed.Limits, Lease: e.lease,
		Held: make(store.Amounts, len(failed.Limits)), Doubt: o.local != nil,
	}
	previous, done := h.recovered, make(chan struct{})
	h.recovered = done
	go func() {
		defer close(done)
		if previous != nil {
			<-previous // so that reports come in order
		}
		e.recover(o, test)
	}()
}

// recover returns when the store is back or the trap is closed.
func (e *engine) recover(o *outage, test *store.Request) {
	if o.local != nil {
		defer o.local.Watch(e.Name, func(ev store.Event) {
			if ev.Kind == store.Turn {
				e.notify(ev)
			}
		})()
	}
	e.eachLane("", (*lane).changedLocked)
	e.storeChanged(o.cause)
	pauses := backoff.NewExponentialBackOff(backoff.WithInitialInterval(20*time.Millisecond),
		backoff.WithMaxInterval(400*time.Millisecond), backoff.WithMaxElapsedTime(0))
	err := backoff.Retry(func() error {
		ctx, cancel := e.bounded(e.life)
		defer cancel()
		test.Seq = e.serial.Add(1)
		if _, err := e.Store.Sync(ctx, test); !errors.Is(err, store.ErrLasting) {
			return err
		}
		return nil // it answers, and callers should hear what it says
	}, backoff.WithContext(pauses, e.life))
	if err == nil {
		e.health.outage.Store(nil)
		e.eachLane("", (*lane).doubtLocked)
		e.storeChanged(nil)
	}
}

// wait returns once no goroutine is testing the store.
func (h *health) wait() {
	h.mu.Lock()
	done := h.recovered
	h.mu.Unlock()
	if done != nil {
		<-done
	}
}

// storeChanged logs at once, so that no line comes after Close. It calls the hook
// in order, on a goroutine that nothing waits for, so that the hook may use the
// trap or close it.
func (e *engine) storeChanged(err error) {
	if err != nil {
		e.Logger.Error("speedtrap: the store is unavailable", slog.String("trap", e.Name), slog.Any("error", err))
	} else {
		e.Logger.Info("speedtrap: the store is back", slog.String("trap", e.Name))
	}
	if e.Hooks.StoreChanged == nil {
		return
	}
	done := make(chan struct{})
	previous := e.health.reported.Swap(&done)
	go func() {
		defer close(done)
		if previous != nil {
			<-*previous
		}
		e.Hooks.StoreChanged(e.Name, err)
	}()
}
