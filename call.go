package speedtrap

import (
	"cmp"
	"context"
	"sync/atomic"

	"github.com/speedtrap/speedtrap/store"
)

// A lagKind is what a call's MaxLag is measured from.
type lagKind uint8

const (
	lagFromAdmission lagKind = iota
	lagFromWrite
)

// A call is an admitted call and what it holds. It is also the context given to
// the function that Run calls, which saves an allocation.
type call struct {
	context.Context
	engine *engine
	plan   *plan
	lane   *lane // nil until it starts, and for good if it was let off

	latest atomic.Pointer[call] // of the round trips inside it: this call itself, for the first

	// The rest is guarded by lane.mu.
	cost       store.Amounts // replaced, never changed in place
	admitted   micros
	admittedAt micros   // the same on the store's clock, no later; 0 if the store had no part
	at         micros   // when its rate part is, or was, charged
	paid       *payment // nil if its quotas have taken nothing since admission
	prev, next *call    // in lane.lagging[lag], while lagging
	slotUsers  int32    // Run and the round trips inside it
	via        door
	held       part
	lag        lagKind
	lagging    bool
	sending    bool // a round trip has taken over its rate and learned parts
	ended      bool // without an answer, so it only waits to be charged
}

type callKey struct{}

func (c *call) Value(key any) any {
	if key == (callKey{}) {
		return c
	}
	return c.Context.Value(key)
}

// String keeps a printed context from showing the key.
func (c *call) String() string { return "speedtrap.Run(" + c.engine.Name + ")" }

// enclosing returns the innermost Run around ctx for which match is true, or nil.
func enclosing(ctx context.Context, match func(*call) bool) *call {
	for {
		c, _ := ctx.Value(callKey{}).(*call)
		if c == nil || match(c) {
			return c
		}
		ctx = c.Context
	}
}

// latestTrip returns the call that the API has most recently been sent for c.
func (c *call) latestTrip() *call { return cmp.Or(c.latest.Load(), c) }

// newCall makes a call that holds nothing yet. It is kept apart from startLocked
// so that a busy lane is not locked while memory is allocated.
func (e *engine) newCall(ctx context.Context, p *plan, via door) *call {
	return &call{Context: ctx, engine: e, plan: p, via: via, cost: p.cost, sending: via == viaTransport}
}

// startLocked makes c hold its cost.
func (l *lane) startLocked(c *call, now, storeNow micros) {
	c.lane, c.admitted, c.admittedAt, c.held, c.slotUsers = l, now, storeNow, allParts, 1
	if c.via == viaTake {
		c.held &^= slotPart
	}
	l.held.Add(c.cost)
	l.holding++
	l.usedAt = now
}

// beginLocked starts c's MaxLag, as nothing more stands between c and its caller.
// A Transport's starts when the request is written.
func (l *lane) beginLocked(c *call, now micros) {
	if !c.sending && c.held&ratePart != 0 {
		l.lagLocked(c, lagFromAdmission, now)
	}
}

// lagLocked starts c's MaxLag, at the end of which it is charged.
func (l *lane) lagLocked(c *call, kind lagKind, now micros) {
	l.unlagLocked(c)
	c.lag, c.lagging, c.at = kind, true, now+l.policy.lags[kind]
	l.lagging[kind].push(c)
	l.wakeByLocked(c.at, now)
}

func (l *lane) unlagLocked(c *call) {
	if c.lagging {
		c.lagging = false
		l.lagging[c.lag].remove(c)
	}
}

func (l *lane) chargeLaggingLocked(now micros) {
	for i := range l.lagging {
		for list := &l.lagging[i]; list.due() <= now; {
			c, parts := list.first, ratePart|learnedPart
			if c.sending && !c.ended {
				parts = ratePart // its response is still to come
			}
			l.chargeLocked(c, parts, c.at)
			l.reportLocked(now)
		}
	}
}

// eachEndedLocked calls f for the calls that only wait for their MaxLag to pass.
func (l *lane) eachEndedLocked(f func(*call)) {
	for i := range l.lagging {
		for c := l.lagging[i].first; c != nil; {
			next := c.next
			if c.ended {
				f(c)
			}
			c = next
		}
	}
}

// chargeLocked ends c's hold on those of parts that it has, and charges them at at.
func (l *lane) chargeLocked(c *call, parts part, at micros) {
	parts = l.releaseLocked(c, parts)
	if parts&ratePart != 0 {
		c.at = at
	}
	if parts &^= slotPart; parts != 0 {
		l.main.charge(l, c.cost, parts, at)
		if l.local != nil {
			l.local.charge(l, c.cost, parts, at)
		}
	}
}

// releaseLocked ends c's hold on those of parts that it has, and returns them.
func (l *lane) releaseLocked(c *call, parts part) part {
	if parts &= c.held; parts == 0 {
		return 0
	}
	for i, p := range l.policy.parts {
		if p&parts != 0 {
			l.held[i] -= c.cost[i]
		}
	}
	if c.held &^= parts; c.held == 0 {
		l.holding--
	}
	if c.held&(ratePart|learnedPart) == 0 || parts&ratePart != 0 {
		l.unlagLocked(c)
	}
	l.main.behind = true
	return parts
}

// countedLocked charges c, which the API has answered.
func (l *lane) countedLocked(c *call, parts part, now micros) {
	at := now
	if c.lagging {
		at = min(now, c.at)
	}
	l.chargeLocked(c, parts, at)
}

// unansweredLocked leaves c, which may still reach the API, to its MaxLag.
func (l *lane) unansweredLocked(c *call, now micros) {
	c.ended = true
	if !c.lagging && c.held&ratePart != 0 {
		l.lagLocked(c, lagFromWrite, now)
	}
	switch {
	case !c.lagging:
		l.chargeLocked(c, learnedPart, now)
	case l.engine.closed():
		l.chargeLocked(c, ratePart|learnedPart, c.at)
	}
}

// leaveSlotLocked ends one use of c's concurrency slot. If that frees the slot
// for others, it returns the request that will say so.
func (l *lane) leaveSlotLocked(c *call, now micros) *flush {
	if c.slotUsers--; c.slotUsers == 0 {
		if freed := l.releaseLocked(c, slotPart) != 0 && l.policy.slots; freed && l.spare.left == nil {
			return l.flushLocked()
		} else if freed {
			l.spare.left.Add(l.policy.only(slotPart, c.cost)) // the store still holds it for us
		}
	}
	l.reportLocked(now)
	return nil
}

// returned ends a call made by Run.
func (c *call) returned(answered bool) {
	l := c.lane
	if l == nil {
		return
	}
	now := c.engine.now()
	l.mu.Lock()
	if !c.sending {
		if answered {
			l.countedLocked(c, ratePart|learnedPart, now)
		} else {
			l.unansweredLocked(c, now)
		}
		l.probe.endedLocked(l, c, answered)
	}
	f := l.leaveSlotLocked(c, now)
	l.mu.Unlock()
	c.engine.settled(context.Background(), f)
}

// taken ends a call made by Take, of which nothing more will be heard.
func (c *call) taken() {
	if c.lane == nil {
		return
	}
	c.lane.locked(func(l *lane, now micros) {
		l.unansweredLocked(c, now)
		l.probe.endedLocked(l, c, true)
		if l.engine.closed() {
			l.syncLocked()
		}
		l.restLocked(now)
	})
}

// withdraw gives back all that c holds or was charged, as it will not be made.
func (c *call) withdraw() {
	if c != nil && c.lane != nil {
		c.lane.locked(func(l *lane, _ micros) { l.withdrawLocked(c) })
	}
}

func (l *lane) withdrawLocked(c *call) {
	l.recostLocked(c, l.policy.zeros())
	l.releaseLocked(c, allParts)
	l.probe.endedLocked(l, c, false)
	l.syncLocked()
}

// A callList is calls in the order of their at, linked through the calls.
type callList struct{ first, last *call }

func (q *callList) due() micros {
	if q.first == nil {
		return never
	}
	return q.first.at
}

func (q *callList) push(c *call) {
	if c.prev = q.last; q.last == nil {
		q.first = c
	} else {
		q.last.next = c
	}
	q.last = c
}

func (q *callList) remove(c *call) {
	if c.prev == nil {
		q.first = c.next
	} else {
		c.prev.next = c.next
	}
	if c.next == nil {
		q.last = c.prev
	} else {
		c.next.prev = c.prev
	}
	c.prev, c.next = nil, nil
}
