package speedtrap

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/speedtrap/speedtrap/store"
)

// A waiter is a call that needs the store's answer, or its turn.
type waiter struct {
	call    *call
	plan    *plan
	order   int64 // of arrival in this process
	arrived micros
	joined  micros        // this line; later than arrived if it had to ask again
	giveUp  micros        // when it stops queueing; 0 if it does not queue
	signal  chan struct{} // something below has changed
	bumped  atomic.Bool   // from a full queue

	// The rest is guarded by the lane's mu.
	since     micros // arrived, on the store's clock; 0 until a reply tells
	judged    bool   // it is known to have to wait, and needs no estimate
	listed    bool   // in the engine's backlog
	recheckAt micros // if it was refused while spare permits were being recalled
	verdict   store.Verdict
	verdictAt micros
	cause     error // of the store's failure, if that is why it waits

	done bool // it has left the line, with err or a started call
	// trustedUntil is when its grant may have lapsed, if the process was frozen.
	trustedUntil micros
	err          error
	over         bool // as in admission
}

func (w *waiter) wake() {
	select {
	case w.signal <- struct{}{}:
	default:
	}
}

// A line is waiters in the order of service.
type line []*waiter

func (q line) search(w *waiter) (int, bool) {
	return slices.BinarySearchFunc(q, w, func(a, b *waiter) int {
		return cmp.Or(cmp.Compare(b.plan.priority, a.plan.priority), cmp.Compare(a.order, b.order))
	})
}

func (q *line) insert(w *waiter) int {
	i, _ := q.search(w)
	*q = slices.Insert(*q, i, w)
	return i
}

func (q *line) remove(w *waiter) {
	switch i, found := q.search(w); {
	case !found:
	case len(*q) == 1:
		*q = nil
	case i == 0:
		(*q)[0], *q = nil, (*q)[1:]
	default:
		*q = slices.Delete(*q, i, i+1)
	}
}

// A backlog is the waiters of all keys, to keep them within MaxQueue.
type backlog struct {
	mu   sync.Mutex
	line line // guarded by mu
}

// add lists w, and bumps the last waiter, which may be w, if there are too many.
func (b *backlog) add(w *waiter, most int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.line.insert(w); len(b.line) > most {
		last := b.line[most]
		b.line.remove(last)
		last.bumped.Store(true)
		last.wake()
	}
}

func (b *backlog) remove(w *waiter) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.line.remove(w)
}

func (l *lane) enqueueLocked(c *call, first *waiter, now micros) *waiter {
	e, p := l.engine, c.plan
	w := &waiter{call: c, plan: p, order: e.serial.Add(1), arrived: now, joined: now, signal: make(chan struct{}, 1)}
	if first != nil {
		w.order, w.arrived, w.giveUp = first.order, first.arrived, first.giveUp
	} else if p.maxWait > 0 {
		w.giveUp = min(never, now+p.maxWait)
		// Give up a little before the deadline: after it, http.Client and most
		// SDKs replace the typed error with their own.
		if deadline, ok := c.Deadline(); ok {
			left := max(0, store.Span(time.Until(deadline)))
			w.giveUp = min(w.giveUp, now+left-min(left/10, 50*millisecond))
		}
	}
	l.usedAt = now
	l.calls++
	if c.via == viaTransport {
		l.lag = max(l.lag, l.policy.lags[lagFromWrite])
	} else if p.use == store.Hold {
		l.lag = max(l.lag, l.policy.lags[lagFromAdmission])
	}
	if e.closed() {
		l.finishLocked(w, ErrClosed, false)
		l.restLocked(now)
		return w
	}
	if err := l.policy.fits(p.cost, p.headroom); err != nil { // a sequel, under lower limits
		l.finishLocked(w, err, true)
		l.restLocked(now)
		return w
	}
	i := l.line.insert(w)
	if w.giveUp > 0 && i > 0 && l.line[i-1].listed {
		// It is sure to wait. Unless someone wants to know for how long, the store
		// can hear of it later.
		l.listLocked(w)
		if w.bumped.Load() {
			return w
		}
		if w.giveUp == never && e.OnExceeded == nil && p.status == nil && i == len(l.line)-1 {
			w.judged, w.verdict, w.verdictAt = true, store.Verdict{Outcome: store.Behind, Wait: l.lastWait}, now
			w.wake()
			l.reportLocked(now)
			return w
		}
	}
	if l.state != laneRunning { // else the reply may settle it, and otherwise asks again
		l.syncLocked()
	}
	return w
}

func (l *lane) listLocked(w *waiter) {
	if !w.listed && w.giveUp > 0 {
		w.listed = true
		l.engine.backlog.add(w, l.engine.MaxQueue)
	}
}

// finishLocked gives w its result. The caller takes it out of the line.
func (l *lane) finishLocked(w *waiter, err error, over bool) {
	w.done, w.err, w.over = true, err, over
	if w.listed {
		l.engine.backlog.remove(w)
	}
	if err != nil && (w.judged || l.state == laneRunning) {
		l.news.left = l.news.left || w.giveUp > 0 || w.judged
	}
	w.wake()
}

func (l *lane) compactLocked() {
	if l.line = slices.DeleteFunc(l.line, func(w *waiter) bool { return w.done }); len(l.line) == 0 {
		l.line = nil
	}
}

// dismissLocked ends the waiters for which why returns an error.
func (l *lane) dismissLocked(why func(*waiter) error, over bool) {
	for _, w := range l.line {
		if err := why(w); err != nil {
			l.finishLocked(w, err, over)
		}
	}
	l.compactLocked()
}

// leaveLocked ends a waiter from its own side. Its place goes to others at once
// if it was near the front, where it could be holding them up.
func (l *lane) leaveLocked(w *waiter, err error, over bool, now micros) {
	i, _ := l.line.search(w)
	l.finishLocked(w, err, over)
	l.line.remove(w)
	if i < minFront && w.judged {
		l.syncLocked()
	} else if l.news.left {
		l.reportLocked(now)
	}
	l.restLocked(now)
}

// await runs on the caller's goroutine until w has a result, which it puts in a.
// If it leaves a without one, the call has to ask again.
func (l *lane) await(w *waiter, a *admission) {
	e := l.engine
	defer func() {
		if a.call == nil && a.err == nil { // a hook panicked, or the grant came too late
			l.abandon(w)
		}
	}()
	l.wait(w, a)
	switch {
	case w.err != nil:
		a.err, a.over = w.err, w.over
	case w.call.Err() == nil && e.now() <= w.trustedUntil:
		a.call = w.call
	}
}

// wait returns once w is done. It runs the hooks for a call that has to queue,
// even if its turn comes before it has woken.
func (l *lane) wait(w *waiter, a *admission) {
	e := l.engine
	var alarm *time.Timer
	var rang <-chan time.Time
	counted := false
	defer func() {
		if alarm != nil {
			alarm.Stop()
		}
		if counted {
			a.waited += e.now() - w.joined
			e.queueChanged(w, -1)
		}
	}()
	for {
		l.mu.Lock()
		now := e.now()
		wakeAt := l.checkLocked(w, now)
		done, queued, v := w.done, w.judged && w.giveUp > 0 && w.err == nil, w.verdict
		l.mu.Unlock()
		if queued && !counted {
			counted = true
			e.queueChanged(w, 1)
		}
		if queued && !a.announced && w.call.via != viaReady && v.Outcome != store.Granted && v.Outcome != store.Learning {
			a.announced = true
			e.exceeded(w.call.Context, w.plan, Queue, e.refusal(v))
			continue
		}
		if done {
			return
		}
		if wakeAt != never && alarm == nil {
			alarm = time.NewTimer((wakeAt - now).Duration())
			rang = alarm.C
		} else if wakeAt != never {
			alarm.Reset((wakeAt - now).Duration())
		}
		select {
		case <-w.signal:
		case <-rang:
		case <-w.call.Done():
		}
	}
}

func (e *engine) queueChanged(w *waiter, by int) {
	if e.Hooks.QueueChanged != nil {
		e.Hooks.QueueChanged(w.call.Context, e.Name, by)
	}
}

// abandon gives up w's place, or the call that it was granted.
func (l *lane) abandon(w *waiter) {
	l.locked(func(l *lane, now micros) {
		if !w.done {
			l.leaveLocked(w, context.Canceled, false, now)
		} else if w.call.lane != nil {
			l.withdrawLocked(w.call)
		}
	})
}

// checkLocked ends w if its time or its place is gone. Otherwise it returns when
// to check again.
func (l *lane) checkLocked(w *waiter, now micros) (wakeAt micros) {
	e := l.engine
	switch {
	case !w.judged:
		wakeAt = max(w.giveUp, w.joined+e.timeout)
	case w.giveUp == 0:
		wakeAt = w.joined + e.lease + e.timeout // for the API's first answer
	default:
		wakeAt = w.giveUp
	}
	switch {
	case w.done:
	case w.call.Err() != nil:
		l.leaveLocked(w, w.call.Err(), false, now)
	case w.bumped.Load():
		l.leaveLocked(w, e.speeding(ReasonQueueFull, max(w.verdict.Wait, l.lastWait, millisecond)), true, now)
	case now >= w.joined+e.timeout && !w.judged && e.WhenStoreDown.open && !w.listed:
		l.grantOfflineLocked(w, now)
		l.line.remove(w)
	case now < wakeAt:
		if !w.judged && e.WhenStoreDown.open && !w.listed {
			return w.joined + e.timeout
		}
	case w.cause != nil || !w.judged:
		l.leaveLocked(w, unavailable(cmp.Or(w.cause, errStoreTimeout)), false, now)
	default:
		v := w.verdict
		v.Wait = max(millisecond, v.Wait-(now-w.verdictAt))
		l.leaveLocked(w, e.refusal(v), true, now)
	}
	return wakeAt
}
