package speedtrap

import (
	"errors"
	"slices"

	"github.com/speedtrap/speedtrap/store"
)

// How soon a lane asks again after a failure, until the store counts as down.
const (
	failureRetry = 20 * millisecond
	lastingRetry = second
)

// accountLocked returns the account to sync: the main one, the local one with
// the cause of the outage, or only that cause.
func (l *lane) accountLocked() (*account, error) {
	e := l.engine
	o := e.health.outage.Load()
	if o == nil {
		if l.local != nil {
			l.switchLocked(nil)
			l.news.doubt = true
		}
		return &l.main, nil
	}
	l.main.failing = true
	now := e.now()
	if o.local == nil || l.policy.quota || l.stopped || e.halted.Load() {
		return nil, o.cause
	}
	if now < l.pausedUntil {
		l.syncByLocked(l.pausedUntil, now)
		return nil, o.cause
	}
	if l.local == nil || l.local.store != o.local {
		l.switchLocked(&account{store: o.local})
	}
	share := e.WhenStoreDown.shareOf(l.policy.rules)
	l.dismissLocked(func(w *waiter) error {
		for i := range l.policy.limits {
			if w.plan.cost[i] > share[i].Max {
				return unavailable(o.cause)
			}
		}
		return nil
	}, false)
	return l.local, o.cause
}

// switchLocked changes the store that the lane talks to, and so the clock.
func (l *lane) switchLocked(local *account) {
	l.local = local
	for _, w := range l.line {
		w.since = 0
	}
}

// shareOf returns one instance's part of rules.
func (f Fallback) shareOf(rules []store.Limit) []store.Limit {
	rules = slices.Clone(rules)
	for i := range rules {
		r := &rules[i]
		if r.Kind != store.Learned {
			r.Max /= int64(f.instances)
		}
		if r.Kind == store.Bucket {
			r.Window = min(r.Window, never/micros(f.instances)) * micros(f.instances)
		}
	}
	return rules
}

// failedLocked applies the fallback to the waiters, after a request has failed or
// because the store is down.
func (l *lane) failedLocked(cause error, down bool) {
	e, now := l.engine, l.engine.now()
	lasting := errors.Is(cause, store.ErrLasting)
	l.main.failing = true
	l.main.behind = l.main.behind || !down || l.spare.left != nil
	l.spare.drop()
	err := unavailable(cause)
	for _, w := range l.line {
		switch {
		case e.WhenStoreDown.open && (down || lasting || !w.listed):
			// One failure does not let a whole queue loose.
			l.grantOfflineLocked(w, now)
		case lasting || w.giveUp == 0:
			l.finishLocked(w, err, false)
		default:
			if !w.judged {
				w.wake()
			}
			w.judged, w.cause = true, cause
			l.listLocked(w)
		}
	}
	l.compactLocked()
	switch {
	case down || e.closed() && l.holding == 0:
	case lasting && l.holding == 0:
		l.syncByLocked(now+max(lastingRetry, (now-l.usedAt)/2), now)
	case lasting:
		l.syncByLocked(now+lastingRetry, now)
	default:
		l.syncByLocked(now+failureRetry, now)
	}
}

// grantOfflineLocked starts a call that the store will hear of later.
func (l *lane) grantOfflineLocked(w *waiter, now micros) {
	c := w.call
	if w.plan.use != store.Look {
		l.startLocked(c, now, 0)
		if l.policy.quota {
			l.rebillLocked(c, l.policy.zeros(), c.cost, now)
		}
		if w.plan.use == store.Arrived {
			l.chargeLocked(c, ratePart|learnedPart, now)
		}
	}
	w.trustedUntil, l.main.behind = never, true
	l.finishLocked(w, nil, false)
}
