package speedtrap

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/speedtrap/speedtrap/store"
)

// Status is how one key stands, across the fleet.
type Status struct {
	Limits  []LimitStatus  // in the order they were given
	Budgets []BudgetStatus // that the API has reported

	// Err is the refusal that the call asked about would get now, or nil.
	Err error
	// WaitTime is how long it would have to wait, if Err is a *SpeedingError.
	WaitTime time.Duration

	Waiting  int           // calls queued on this key; keys below it are not counted
	Stopped  bool          // by Stop, or not yet started
	Draining bool          // by Drain
	Paused   time.Duration // how much longer
}

// LimitStatus is the usage of one limit.
type LimitStatus struct {
	Limit  Limit
	Unit   string        // empty for calls
	Max    int           // zero for a Quota
	Window time.Duration // in which Max is regained; zero for a Quota or Concurrency

	Used int // charged, and not yet aged out or refilled
	Held int // by calls in flight, or ahead of need by a busy process
	Left int // may be Unlimited for a Quota

	// More is how long until Left grows, or zero if time alone will not make it.
	More time.Duration
}

// BudgetStatus is the tightest budget that the API has reported in one unit.
type BudgetStatus struct {
	Unit  string // empty for calls
	Left  int    // less the calls in flight
	Reset time.Duration
}

func (s Status) clone() Status {
	s.Limits, s.Budgets = slices.Clone(s.Limits), slices.Clone(s.Budgets)
	return s
}

// Status returns how t's key stands, and what a call with opts would be told.
// Units that are left out count as zero. It changes nothing.
func (t *Trap) Status(ctx context.Context, opts ...Option) (Status, error) {
	p := t.plan(ctx, opts)
	if _, partial := errors.AsType[*unstatedError](p.err); p.err != nil && !partial {
		return Status{}, p.err
	}
	ask := store.Ask{Rank: store.Rank{Priority: p.priority}, Cost: p.policy.zeros(), Headroom: p.headroom}
	for i, n := range p.cost {
		ask.Cost[i] = max(0, n)
	}
	r, err := t.engine.look(ctx, p.key, p.policy, ask)
	if err != nil {
		return Status{}, err
	}
	return t.engine.status(p.policy, r, r.Verdicts[0]), nil
}

// look asks the store about a key, after this process has reported on it.
func (e *engine) look(ctx context.Context, key keyPath, p *policy, asks ...store.Ask) (r *store.Reply, err error) {
	var f *flush
	if l := e.find(laneID{key, p.shape}); l != nil {
		l.locked(func(l *lane, _ micros) {
			if l.unreportedLocked() {
				f = l.flushLocked()
			}
		})
	}
	err = e.withStore(ctx, func(ctx context.Context) (err error) {
		if f != nil {
			_ = f.wait(ctx) // if the store is failing, the next request says so
		}
		r, err = e.Store.Sync(ctx, &store.Request{
			Key: key.hashed(e.Name), Limits: p.rulesNow(), Lease: e.lease,
			StartStopped: e.StartStopped, Asks: asks, Report: true,
		})
		return err
	})
	return r, err
}

func (e *engine) status(p *policy, r *store.Reply, v store.Verdict) Status {
	s := Status{
		Limits:  make([]LimitStatus, len(p.limits)),
		Waiting: int(r.Waiting), Stopped: r.Stopped, Draining: r.Draining, Paused: r.Paused.Duration(),
	}
	if v.Outcome != store.Granted {
		s.Err = e.refusal(v)
		if ticket, ok := errors.AsType[*SpeedingError](s.Err); ok {
			s.WaitTime = ticket.WaitTime
		}
	}
	for i, u := range r.Usage {
		if i < len(p.limits) {
			l := p.limits[i]
			s.Limits[i] = LimitStatus{
				Limit: l, Unit: l.unit, Max: l.max, Window: l.memory().Duration(),
				Used: int(u.Used), Held: int(u.Held), Left: balance(u.Left), More: u.More.Duration(),
			}
		} else if u.Left != store.Unlimited {
			s.Budgets = append(s.Budgets, BudgetStatus{p.rules[i].Unit, int(u.Left), u.More.Duration()})
		}
	}
	return s
}

// Ready waits until a call with opts would be admitted, and takes nothing, so
// another call may get there first. It waits its turn in the queue, whatever the
// trap's mode, within the context and any MaxWait.
func (t *Trap) Ready(ctx context.Context, opts ...Option) error {
	e := t.engine
	wait, look := MaxWait(e.patience(never).Duration()), Option{kind: optUse, n: int64(store.Look)}
	p := t.newPlan(layer{options: []Option{wait}}, layer{optionsFrom(ctx), true}, layer{options: append(slices.Clip(opts), look)})
	if p.err != nil {
		return p.err
	}
	var a admission
	e.seek(ctx, p, viaReady, &a)
	return a.err
}
