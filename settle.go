package speedtrap

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/speedtrap/speedtrap/store"
)

var errOutsideRun = errors.New("speedtrap: the context does not come from Run or Do")

// Settle corrects a call's cost in a unit, or with "" in calls, to what it
// really was. ctx must come from [Trap.Run] or [Do], and may have ended. If the
// call made several round trips through a [Transport], the last is corrected.
//
// An increase is charged now, even past the limit. A decrease gives back what
// has not yet aged out or refilled, and waiters everywhere get it at once.
func Settle(ctx context.Context, unit string, actual int) error {
	c := enclosing(ctx, func(c *call) bool { return unit == "" || c.plan.policy != nil && c.plan.policy.counts(unit) })
	switch {
	case c == nil && ctx.Value(callKey{}) == nil:
		return errOutsideRun
	case c == nil:
		return fmt.Errorf("speedtrap: no limit counts the unit %.70q", unit)
	}
	f, err := c.latestTrip().settle(unit, int64(actual))
	c.engine.settled(ctx, f)
	return err
}

func (c *call) settle(unit string, actual int64) (*flush, error) {
	if c.lane == nil {
		return nil, nil // it was let off, and so not charged
	}
	l := c.lane
	l.mu.Lock()
	defer l.mu.Unlock()
	cost := slices.Clone(c.cost)
	if err := l.policy.setCost(cost, unit, actual); err != nil || slices.Equal(cost, c.cost) {
		return nil, err
	}
	if l.retired {
		// The call holds nothing any more, so any lane of its key can correct it.
		// The plan is copied without its lane, which may be the one locked here.
		l = c.engine.lockLane(&plan{terms: c.plan.terms})
		defer l.mu.Unlock()
	}
	more := l.recostLocked(c, cost)
	if l.spare.has(more) && len(l.main.fixes) < maxFixes/2 {
		l.spare.take(more) // the store already holds it
		return nil, nil
	}
	l.spare.drop()
	return l.flushLocked(), nil
}

// recostLocked changes what c holds, or corrects what it was charged. It
// returns the increases.
func (l *lane) recostLocked(c *call, cost store.Amounts) (more store.Amounts) {
	p, now := l.policy, l.engine.now()
	more = excess(cost, c.cost)
	charged := store.Correction{From: p.zeros(), To: p.zeros()}
	for i, part := range p.parts {
		from, to := c.cost[i], cost[i]
		if c.held&part != 0 {
			l.held[i] += to - from
		} else if part == ratePart && p.rules[i].Kind != store.Quota {
			charged.From[i], charged.To[i] = from, to
		}
	}
	if p.quota {
		l.rebillLocked(c, c.cost, cost, now)
	}
	c.cost, l.main.behind, l.usedAt = cost, true, now
	if !slices.Equal(charged.From, charged.To) {
		if l.local != nil {
			l.local.correct(l.policy, charged) // with no time, so it gives nothing back
		}
		if c.admittedAt > 0 {
			charged.At = c.admittedAt + c.at - c.admitted
		}
		l.main.correct(l.policy, charged)
	}
	return more
}
