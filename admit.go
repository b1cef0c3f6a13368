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
	switch {
	case p.err != nil:
		a.err, a.over = p.err, letOff || errors.Is(p.err, ErrCostTooHigh)
	case via != viaTransport && len(p.policy.limits) == 0:
		a.err, a.over = errNoLimits, letOff
	case via == viaTake && p.policy.slots:
		a.err, a.over = errTakeSlots, letOff
	default:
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
		} else if p.base != e.policy.Load() {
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
			a.err, a.over = p.err, errors.Is(p.err, ErrCostTooHigh)
		}
	}
}
