package speedtrap

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/speedtrap/speedtrap/store"
)

// laneIdle is how long a lane with nothing to remember is kept for the next call.
const laneIdle = 2 * second

type laneID struct {
	key   keyPath
	shape string
}

// A lane is one key in one process: its waiters, its holds, and what it has yet
// to tell the store. It has at most one request with the store at a time, made
// for all its callers. It has one timer, no goroutine while idle, and retires
// when its usage has aged out.
type lane struct {
	engine *engine
	id     laneID
	key    store.Key
	holder string

	elder, younger *lane // of the same first key; guarded by engine.mu

	mu      sync.Mutex // guards the rest, and the lane's calls and waiters
	policy  *policy    // may change, but not in shape
	view    *Trap      // whose limits those are; nil until a call says
	retired bool

	line     line
	front    int    // how many waiters the next request asks for one by one
	lastWait micros // the longest that the store last estimated

	held    store.Amounts // by calls; spare permits are not in it
	holding int           // calls that hold anything
	lagging [2]callList   // by lagKind
	lag     micros        // the longest that any of its calls has had

	spare     spare
	refused   refused
	unhurried bool // the trap is busy, and the key far from its limits
	calls     int  // decided since the last request

	main    account
	local   *account // with the local share, while the store is down
	history history
	news    news
	probe   probe

	stopped     bool
	pausedUntil micros

	state    laneState
	again    bool   // sync once more after the request under way
	changed  bool   // there is something to report since it was made
	outdated bool   // a control has changed since that request was made
	flush    *flush // for the next request
	syncAt   micros
	usedAt   micros
	timer    *time.Timer
	timerAt  micros
}

type laneState uint8

const (
	laneResting laneState = iota
	laneQueued            // for the crew
	laneUrgent            // the same, at the front
	laneRunning
)

func newLane(e *engine, id laneID, p *policy, holder string) *lane {
	return &lane{
		engine: e, id: id, key: id.key.hashed(e.Name), holder: holder, policy: p,
		held: p.zeros(), main: account{store: e.Store}, syncAt: never, timerAt: never,
	}
}

// locked calls f under the lock, unless the lane has retired.
func (l *lane) locked(f func(l *lane, now micros)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.retired {
		f(l, l.engine.now())
	}
}

// adoptLocked switches to a view's limits, which have the same shape.
func (l *lane) adoptLocked(view *Trap, p *policy) {
	same := slices.Equal(l.policy.limits, p.limits)
	l.view, l.policy = view, p
	if same {
		return
	}
	// A waiter that can no longer fit would block the rest for good.
	l.dismissLocked(func(w *waiter) error { return p.fits(w.plan.cost, w.plan.headroom) }, true)
	l.changedLocked(0)
}

// replanLocked moves the lane to the trap's new limits. Waiters whose limits
// have kept their shape keep their place; the rest ask again in another lane.
func (l *lane) replanLocked(now micros) {
	base := l.engine.policy.Load()
	policyHere := func(view *Trap) *policy {
		if p, err := view.policy(base); err == nil && p.shape == l.id.shape {
			return p
		}
		return nil
	}
	var next *policy
	if l.view != nil {
		next = policyHere(l.view)
	}
	l.dismissLocked(func(w *waiter) error {
		p := policyHere(w.plan.trap)
		if p == nil {
			return errReplan
		}
		if next == nil {
			l.view, next = w.plan.trap, p
		}
		return nil
	}, false)
	if next == nil {
		l.view = nil
	} else {
		l.adoptLocked(l.view, next)
	}
	l.changedLocked(now)
}

var errReplan = errors.New("speedtrap: the limits have changed")

// changedLocked drops what the lane assumed about its key.
func (l *lane) changedLocked(micros) {
	l.refused = refused{}
	if l.unreportedLocked() || len(l.line) > 0 || l.holding > 0 {
		l.outdated = true
		l.spare.drop()
		l.syncLocked()
	}
}

// doubtLocked has the store check that it still knows the lane.
func (l *lane) doubtLocked(now micros) {
	l.changedLocked(now)
	if l.history.until(l.policy) > now || l.local != nil {
		l.syncLocked()
	}
}

func (l *lane) closeLocked(now micros) {
	l.dismissLocked(func(*waiter) error { return ErrClosed }, false)
	l.unhurried = false
	l.changedLocked(now)
	l.eachEndedLocked(func(c *call) { l.chargeLocked(c, ratePart|learnedPart, c.at) })
	l.restLocked(now)
}

// unreportedLocked reports whether the store's picture of the lane may be out of date.
func (l *lane) unreportedLocked() bool {
	return l.state != laneResting || l.spare.left != nil || l.main.behind || l.news.any()
}

// syncLocked makes the lane sync as soon as it can.
func (l *lane) syncLocked() {
	l.refused = refused{}
	urgent := len(l.line) > 0 || l.flush != nil
	switch {
	case l.state == laneRunning:
		l.again = true
	case l.state == laneResting || l.state == laneQueued && urgent:
		l.state = laneQueued
		if l.engine.crew.assign(l, urgent) || urgent {
			l.state = laneUrgent
		}
	}
}

// syncByLocked makes the lane sync no later than at.
func (l *lane) syncByLocked(at, now micros) {
	if at < l.syncAt {
		l.syncAt = at
		l.wakeByLocked(at, now)
	}
}

// reportLocked sees to it that the store hears of a change that is not urgent.
// With spare permits the key is far from its limits, and their return will do.
func (l *lane) reportLocked(now micros) {
	l.main.behind = true
	switch {
	case l.spare.left != nil:
	case l.state == laneRunning:
		l.changed = true // the reply may bring some
	case l.unhurried && len(l.line) == 0:
		l.syncByLocked(now+l.policy.busyReportDelay, now)
	default:
		l.syncByLocked(now+l.policy.reportDelay, now)
	}
}

func (l *lane) wakeByLocked(at, now micros) {
	if at >= l.timerAt {
		return
	}
	l.timerAt = at
	if l.timer == nil {
		l.timer = time.AfterFunc((at - now).Duration(), func() { l.locked((*lane).tickLocked) })
	} else {
		l.timer.Reset((at - now).Duration())
	}
}

// tickLocked does whatever has come due.
func (l *lane) tickLocked(now micros) {
	l.timerAt = never
	l.chargeLaggingLocked(now)
	l.probe.tickLocked(l, now)
	if l.syncAt <= now {
		l.syncAt = never
		l.syncLocked()
	}
	l.restLocked(now)
}

// restLocked sets the timer for whatever comes next, or retires the lane.
func (l *lane) restLocked(now micros) {
	next := min(l.syncAt, l.lagging[0].due(), l.lagging[1].due(), l.probe.due())
	if l.state == laneResting && len(l.line) == 0 && l.holding == 0 {
		retireAt := l.retireAtLocked()
		if retireAt <= now {
			l.retired = true
			if l.timer != nil {
				l.timer.Stop()
			}
			l.engine.forget(l)
			return
		}
		next = min(next, retireAt)
	}
	l.wakeByLocked(next, now)
}

func (l *lane) retireAtLocked() micros {
	switch unreported := l.unreportedLocked(); {
	case l.engine.closed() && (!unreported || l.main.failing):
		return 0
	case unreported && l.main.failing:
		at := l.usedAt + lingerLeases*l.engine.lease
		if l.main.owes() {
			at += l.policy.longest // by when it would have aged out, had the store been told
		}
		if l.policy.quota && len(l.main.fixes) > 0 {
			at = max(at, l.usedAt+quotaDebtLife)
		}
		return max(at, l.pausedUntil, l.history.until(l.policy))
	case unreported:
		return never
	}
	return max(l.usedAt+laneIdle, l.history.until(l.policy))
}

const (
	// lingerLeases is how many leases a lane keeps trying to report to a failing store.
	lingerLeases = 12
	// quotaDebtLife is how long it does for a quota, from which nothing ages out.
	quotaDebtLife = 24 * 60 * 60 * second
)

// A flush is a request that callers are waiting for.
type flush struct {
	done chan struct{}
	err  error // set before done is closed
}

// flushLocked returns the next request, and sees that it is made.
func (l *lane) flushLocked() *flush {
	if l.flush == nil {
		l.flush = &flush{done: make(chan struct{})}
	}
	l.syncLocked()
	return l.flush
}

func (f *flush) wait(ctx context.Context) error {
	select {
	case <-f.done:
		return f.err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// settled waits for f, if there is one, so that the caller's next step anywhere
// in the fleet sees its effect. The lane keeps trying if it fails.
func (e *engine) settled(ctx context.Context, f *flush) {
	if f != nil && e.Mode != LetOffWithAWarning {
		ctx, cancel := e.bounded(ctx)
		defer cancel()
		_ = f.wait(ctx)
	}
}
