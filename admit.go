package speedtrap

import (
	"context"
	"errors"
)

// A door is the way by which a call came.
type door uint8

const (
	viaRun door = iota
	viaTake
	viaTransport
	viaReady
)

var (
	errNoLimits  = errors.New("speedtrap: a trap without Limits serves only a Transport")
	errTakeSlots = errors.New("speedtrap: Take cannot tell when a call ends, as Concurrency needs; use Run")
)

// An admission is one call on its way in, as its own goroutine sees it.
type admission struct {
	call *call
	err  error
	// over is whether err is a finding about the call, and not a fault of the
	// store, a cancellation or a Close.
	over      bool
	announced bool // OnExceeded has been called
	begun     bool // the call's MaxLag is running
	waited    micros
	first     *waiter // whose place and patience it keeps if it has to ask again
}

// admit is the one way in. It returns a call that holds its cost, or in warning
// mode perhaps one that holds nothing.
func (e *engine) admit(ctx context.Context, p *plan, via door) (*call, error) {
	var a admission
	letOff := e.Mode == LetOffWithAWarning
	if a.vet(e, p, via); a.err == nil {
		e.seek(ctx, p, via, &a)
	}

	if a.over && !a.announced {
		action := Reject
		if letOff {
			action = LetOffWithAWarning
		}
		e.exceeded(ctx, p, action, a.err)
	}
	if e.Hooks.Decided != nil {
		e.decided(ctx, &a, Decision{Name: e.Name, Err: a.err, LetOff: letOff && a.err != nil, Waited: a.waited.Duration()})
	}
	if a.err != nil && letOff {
		return e.newCall(ctx, p, via), nil
	}
	if c := a.call; c != nil && !a.begun && via != viaTransport {
		c.lane.locked(func(l *lane, now micros) { l.beginLocked(c, now) })
	}
	return a.call, a.err
}

// vet refuses a call that no store could admit.
func (a *admission) vet(e *engine, p *plan, via door) {
	switch a.err = p.err; {
	case a.err != nil:
	case (via == viaRun || via == viaTake) && len(p.policy.limits) == 0:
		a.err = errNoLimits
	case via == viaTake && p.policy.slots:
		a.err = errTakeSlots
	}
	a.over = a.err != nil && (e.Mode == LetOffWithAWarning || errors.Is(a.err, ErrCostTooHigh))
}

// decided runs the hook, and gives the call's hold back if the hook panics.
func (e *engine) decided(ctx context.Context, a *admission, d Decision) {
	unused := a.call
	defer func() { unused.withdraw() }()
	e.Hooks.Decided(ctx, d)
	unused = nil
}

// seek gets a decision: from what the lane already knows, or else from the store.
func (e *engine) seek(ctx context.Context, p *plan, via door, a *admission) {
	for a.call == nil && a.err == nil {
		if a.err = ctx.Err(); a.err != nil {
			return
		}
		c, now := e.newCall(ctx, p, via), e.now()
		l := e.lockLane(p)
		current := p.base == e.policy.Load()
		if current && (l.view == nil || l.policy != p.policy && !p.sequel) {
			l.adoptLocked(p.trap, p.policy)
		}
		if l.spare.covers(p, now) {
			a.call = c
			l.startFromSpareLocked(c, now)
			if a.begun = e.Hooks.Decided == nil; a.begun { // saves taking the lock again
				l.beginLocked(a.call, now)
			}
			l.mu.Unlock()
		} else if v, ok := l.refused.recall(p, now); ok {
			l.calls++
			l.mu.Unlock()
			a.err, a.over = e.refusal(v), true
		} else if !current {
			l.restLocked(now)
			l.mu.Unlock()
			a.err = errReplan
		} else {
			w := l.enqueueLocked(c, a.first, now)
			l.mu.Unlock()
			a.first = w
			l.await(w, a)
		}
		if a.err == errReplan { //nolint:errorlint // it is never wrapped
			p = p.replan()
			a.vet(e, p, via)
		}
	}
}
