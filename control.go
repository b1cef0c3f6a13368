package speedtrap

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/speedtrap/speedtrap/store"
)

// Stop admits nothing more until [Trap.Start] or [Trap.Reset]. Calls get
// [ErrStopped] or, in Queue mode, wait for the start.
//
// Like the other controls, it holds for the whole fleet, and for every key
// nested in t's.
func (t *Trap) Stop(ctx context.Context) error { return t.control(ctx, store.Control{Op: store.Stop}) }

// Drain is a [Trap.Stop] that lets what is left of the limits be used up first,
// with no refill. It replaces an earlier Stop of the same key.
func (t *Trap) Drain(ctx context.Context) error {
	return t.control(ctx, store.Control{Op: store.Drain})
}

// Start ends a stop, drain or pause of t's key. A key above or below it that was
// stopped by itself stays so.
func (t *Trap) Start(ctx context.Context) error {
	return t.control(ctx, store.Control{Op: store.Start})
}

// Pause admits nothing for d, or until a longer pause ends.
func (t *Trap) Pause(ctx context.Context, d time.Duration) error {
	if d <= 0 || d > maxWindow {
		return fmt.Errorf("speedtrap: Pause(%v): want more than 0 and at most 400 days", d)
	}
	return t.control(ctx, store.Control{Op: store.Pause, Wait: store.Span(d)})
}

// Reset makes the limits of t's key and of those nested in it full again, and
// starts them all. Quotas, and the holds of running calls, stay as they are.
func (t *Trap) Reset(ctx context.Context) error {
	return t.control(ctx, store.Control{Op: store.Reset})
}

// Evict deletes all that is stored for t's key and those nested in it: usage,
// controls and quotas.
func (t *Trap) Evict(ctx context.Context) error {
	return t.control(ctx, store.Control{Op: store.Evict})
}

func (t *Trap) control(ctx context.Context, c store.Control) error {
	e := t.engine
	key, p, err := t.subject()
	if err != nil {
		return err
	}
	hashed := key.hashed(e.Name)
	c.Lease = e.lease
	give := func(ctx context.Context) error { return e.Store.Control(ctx, hashed, c) }
	if c.Op == store.Stop || c.Op == store.Pause {
		err = e.withStore(ctx, give)
	} else if _, err = e.look(ctx, key, p); err == nil || errors.Is(err, store.ErrLasting) {
		// These may visit every key, so the store need only have answered in time.
		// Charges that were reported afterwards would outlive a reset.
		_ = e.flush(ctx, hashed.Path, func(*lane, micros) {})
		err = storeError(ctx, give(ctx))
	}
	if err != nil {
		return err
	}
	// The store's event may come after this process's next call.
	changed := (*lane).changedLocked
	if c.Op == store.Evict {
		changed = (*lane).doubtLocked
	}
	if c.Op == store.Evict || c.Op == store.Reset {
		_ = e.flush(ctx, hashed.Path, changed)
	} else {
		e.eachLane(hashed.Path, changed)
	}
	return nil
}

// subject returns t's key and its limits.
func (t *Trap) subject() (keyPath, *policy, error) {
	p, err := t.policy(t.engine.policy.Load())
	return t.key, p, err
}

// withStore runs f within the store timeout, for a caller that is waiting.
func (e *engine) withStore(ctx context.Context, f func(context.Context) error) error {
	if e.closed() {
		return ErrClosed
	}
	if o := e.health.outage.Load(); o != nil {
		return unavailable(o.cause)
	}
	bounded, cancel := e.bounded(ctx)
	defer cancel()
	return storeError(ctx, f(bounded))
}

func storeError(ctx context.Context, err error) error {
	if err == nil || ctx.Err() != nil && errors.Is(err, context.Cause(ctx)) {
		return err
	}
	return unavailable(err)
}

// SetLimits replaces the trap's limits in this process, for calls that are
// waiting too. The usage so far still counts; see [Limit]. Other processes keep
// to their own limits, against the same usage.
//
// A view's limits are changed by giving others to [Trap.For].
func (t *Trap) SetLimits(limits ...Limit) error {
	e := t.engine
	if t.parent != nil {
		return errors.New("speedtrap: SetLimits is for the trap itself; give a key its limits with For")
	}
	p, err := newPolicy(limits, &e.Config)
	if err != nil {
		return fmt.Errorf("speedtrap: SetLimits: limits%w", err)
	}
	e.policy.Store(p)
	e.eachLane("", (*lane).replanLocked)
	return nil
}
