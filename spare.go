package speedtrap

import (
	"sync/atomic"

	"github.com/speedtrap/speedtrap/store"
)

// A process that makes few calls asks the store about each, and so is exact. A
// busy one takes two short cuts, neither of which can exceed a limit: spare
// permits, and remembering a refusal. A key in steady use takes the first.

// busyRate is the calls a second from which a trap counts as busy.
const busyRate = 200

// A pulse tells whether a trap is busy. It may miscount under contention.
type pulse struct{ since, calls, busyUntil atomic.Int64 }

// beat counts calls, and reports whether the trap is busy.
func (p *pulse) beat(calls int, now micros) bool {
	if int64(now-second) > p.since.Load() {
		p.since.Store(int64(now))
		p.calls.Store(0)
	}
	if p.calls.Add(int64(calls)) >= busyRate {
		p.busyUntil.Store(int64(now + 2*second))
	}
	return int64(now) < p.busyUntil.Load()
}

// spare is permits that the store holds for the lane ahead of need. The store
// lends them only far below the limits, and calls them back when a control
// changes or anyone is refused. Each request returns what is left.
type spare struct {
	left  store.Amounts // nil if there are none
	until micros
	used  store.Amounts // cost admitted since the last request, spare or not
	asked store.Amounts // in the last request

	since micros // the start of a run of calls that has kept up steadyGap
	calls int    // in that run
}

// A key is in steady use once its calls have come at most steadyGap apart, on
// average, for steadyFor.
const (
	steadyGap = 200 * millisecond
	steadyFor = second
)

// steady counts the calls since the last request, and reports whether the key
// is in steady use.
func (s *spare) steady(calls int, now micros) bool {
	if s.calls += calls; now-s.since > micros(s.calls)*steadyGap {
		s.since, s.calls = now, 1
	}
	if now-s.since > 4*steadyFor { // a burst long ago is no evidence
		s.since, s.calls = now-2*steadyFor, min(s.calls/2, int(4*steadyFor/steadyGap))
	}
	return now-s.since >= steadyFor
}

// spareLife stays well inside the lease, so that a process that was frozen finds
// its spare permits expired before the store does.
func (e *engine) spareLife() micros { return min(2*second, e.renewal()) }

func (s *spare) drop() { s.left = nil }

// covers reports whether a call can start on spare permits.
func (s *spare) covers(p *plan, now micros) bool {
	return now < s.until && p.headroom == 0 && p.status == nil && p.use != store.Look && s.has(p.cost)
}

func (s *spare) has(cost store.Amounts) bool {
	for i, n := range s.left {
		if n < cost[i] {
			return false
		}
	}
	return s.left != nil
}

func (s *spare) take(cost store.Amounts) {
	for i, n := range cost {
		s.left[i] -= n
		s.used[i] += n
	}
}

// want returns how much to ask for: a multiple of what has been used or is
// being asked for, shrinking only by half at a time.
func (s *spare) want(asks []store.Ask, size int) store.Amounts {
	want := make(store.Amounts, size)
	want.Add(s.used)
	for _, ask := range asks {
		want.Add(ask.Cost)
	}
	for i := range want {
		if want[i] = min(4*want[i], store.MaxAmount); s.asked != nil {
			want[i] = max(want[i], s.asked[i]/2)
		}
	}
	s.asked = want
	return want
}

func (l *lane) startFromSpareLocked(c *call, now micros) {
	l.spare.take(c.cost)
	l.calls++
	l.startLocked(c, now, now+l.main.offset)
	if c.plan.use == store.Arrived {
		l.chargeLocked(c, ratePart|learnedPart, now)
	}
}

// refused is the store's last refusal, which stands for calls like it until it
// could have changed, or for a moment at most.
type refused struct {
	plan      *plan
	verdict   store.Verdict
	status    Status
	at, until micros
}

const refusalLife = 5 * millisecond

func (r *refused) recall(p *plan, now micros) (store.Verdict, bool) {
	if now >= r.until || p.maxWait > 0 || !p.sameAsk(r.plan) || p.status != nil && r.plan.status == nil {
		return store.Verdict{}, false
	}
	if p.status != nil {
		*p.status = r.status.clone()
	}
	v := r.verdict
	v.Wait -= max(0, now-r.at)
	return v, true
}
