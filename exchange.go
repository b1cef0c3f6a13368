package speedtrap

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/speedtrap/speedtrap/store"
)

// A request asks for the first waiters one by one, and for those that need an
// estimate. It sums up the rest, so its size does not grow with the queue.
const (
	minFront = 16
	maxAsks  = 256
)

const (
	// recheckDelay is how long a refused call waits for recalled spare permits.
	recheckDelay = 5 * millisecond
	// deafRetry is how often waiters ask while the store's events are not arriving.
	deafRetry = 100 * millisecond
)

// An exchange is one request of a lane.
type exchange struct {
	account *account
	req     store.Request
	at      micros
	asked   []*waiter // for each ask; nil for a run of waiters
	news    news
	busy    bool
}

// run syncs until the lane has nothing new to say.
func (l *lane) run() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.state != laneQueued && l.state != laneUrgent {
		return // it was in both of the crew's queues
	}
	l.state = laneRunning
	for l.again = true; l.again; {
		f := l.flush
		l.again, l.outdated, l.flush, l.syncAt = false, false, nil, never
		err := l.exchangeLocked(f != nil)
		for err == nil && l.main.lost && l.local == nil {
			err = l.exchangeLocked(f != nil)
		}
		if f != nil {
			f.err = err
			close(f.done)
		}
	}
	l.state = laneResting
	now := l.engine.now()
	if l.changed {
		l.reportLocked(now)
	}
	l.restLocked(now)
}

// unlocked calls the store without the lock, within the store timeout.
func (l *lane) unlocked(f func(context.Context) error) error {
	l.mu.Unlock()
	defer l.mu.Lock()
	ctx, cancel := l.engine.bounded(context.Background())
	defer cancel()
	return f(ctx)
}

func (l *lane) exchangeLocked(flushing bool) error {
	e := l.engine
	a, down := l.accountLocked()
	if a == nil {
		l.failedLocked(down, true)
		return down
	}
	exposed := a.exposed
	x := l.requestLocked(a, flushing)
	var reply *store.Reply
	err := l.unlocked(func(ctx context.Context) (err error) {
		if down == nil {
			defer func() { e.health.record(e, &x.req, x.at, err) }()
			err = x.news.order(ctx, e, l.key)
		}
		if err == nil {
			reply, err = a.store.Sync(ctx, &x.req)
		}
		return err
	})
	now := e.now()
	if err != nil || reply.Lost || down != nil || now > x.at+e.trustedFor() {
		l.news.restore(x.news)
	}
	switch {
	case err != nil:
		if errors.Is(err, store.ErrLasting) { // the store has applied none of it
			a.exposed = exposed
			a.mergeFixes(l.policy)
		}
		l.failedLocked(err, false)
		return err
	case reply.Lost:
		a.lost = true
	case now > x.at+e.trustedFor():
		// The process was frozen, and the grants may have lapsed.
		a.behind, l.again = true, true
	default:
		l.replyLocked(x, reply, now)
	}
	return down
}

func (l *lane) requestLocked(a *account, flushing bool) *exchange {
	e := l.engine
	now := e.now()
	l.chargeLaggingLocked(now)
	l.changed = false
	x := &exchange{account: a, at: now, news: l.news, busy: e.pulse.beat(l.calls, now)}
	x.req = store.Request{
		Key: l.key, Holder: l.holder, Limits: l.policy.rulesNow(), Lease: e.lease, Lag: l.lag,
		StartStopped: e.StartStopped, Held: slices.Clone(l.held), Probe: l.probe.round(now),
	}
	a.fill(&x.req, l.history.entries, now)
	x.news.fill(&x.req, now)
	plain := l.askLocked(x)
	wanted := l.spare.steady(l.calls, now) || x.busy
	inUse := len(x.asked) > 0 || l.calls > 0 && l.spare.left != nil && !flushing
	if a == l.local {
		x.req.Limits, x.req.StartStopped = e.WhenStoreDown.shareOf(x.req.Limits), false
	} else if wanted && inUse && plain && e.listening.Load() && !e.closed() {
		x.req.Spare = l.spare.want(x.req.Asks, len(l.held))
	}
	l.spare.drop()
	clear(l.spare.used)
	l.news, l.calls = news{}, 0
	return x
}

// askLocked puts the line in the request, and reports whether spare permits
// could serve calls like these.
func (l *lane) askLocked(x *exchange) (plain bool) {
	rank := func(w *waiter) store.Rank {
		if w.since == 0 {
			return store.Rank{Priority: w.plan.priority, Since: min(0, w.arrived-x.at)}
		}
		return store.Rank{Priority: w.plan.priority, Since: w.since}
	}
	plain = !l.policy.quota
	asks := make([]store.Ask, 0, min(len(l.line), 2*minFront))
	singles := 0
	for i, w := range l.line {
		p := w.plan
		switch last := len(asks) - 1; {
		case i < max(l.front, minFront) || !w.judged && singles < maxAsks:
			singles++
			ask := store.Ask{Rank: rank(w), Cost: p.cost, Headroom: p.headroom, Use: p.use}
			if w.giveUp > 0 {
				ask.Patience = max(1, w.giveUp-x.at)
			}
			asks, x.asked = append(asks, ask), append(x.asked, w)
			x.req.Report = x.req.Report || p.status != nil
			plain = plain && p.status == nil && p.headroom == 0 && p.use != store.Look
		case !w.judged && !w.listed: // it is not known to have to wait, and is asked for next time
		case asks[last].Bulk > 0:
			asks[last].Bulk++
			asks[last].Last = rank(w)
			asks[last].Cost.Add(p.cost)
		default:
			asks = append(asks, store.Ask{Rank: rank(w), Last: rank(w), Bulk: 1, Cost: slices.Clone(p.cost)})
			x.asked = append(x.asked, nil)
		}
	}
	x.req.Asks = asks
	return plain
}

func (l *lane) replyLocked(x *exchange, r *store.Reply, now micros) {
	e, a := l.engine, x.account
	if a == &l.main {
		if r.Cleared {
			l.history = history{}
			l.eachEndedLocked(func(c *call) {
				// A reset forgives what the call used, but not what it paid.
				if l.releaseLocked(c, ratePart|learnedPart)&ratePart != 0 && l.policy.quota {
					a.charge(l, l.policy.quotaOf(c.cost, 1), ratePart, now)
				}
			})
			l.again = l.again || a.behind
		}
		a.acknowledge(r, now, func(at micros, cost store.Amounts) { l.history.add(l.policy, a.seq, at, cost) })
		a.failing, l.stopped, l.probe.strikes = false, r.Stopped || r.Draining, r.Strikes
		if len(l.news.orders) == 0 {
			l.pausedUntil = now + r.Paused
		}
		e.halted.Store(l.stopped)
	} else {
		a.acknowledge(r, now, func(micros, store.Amounts) {})
	}

	l.unhurried = x.busy && r.Roomy && !e.closed()
	head, lastRefused := l.verdictsLocked(x, r, now)
	if r.Spare != nil {
		a.behind = true // until they are back
		l.syncByLocked(x.at+e.spareLife(), now)
		if l.outdated || e.closed() {
			l.again = true
		} else {
			l.spare.left, l.spare.until = r.Spare, x.at+e.spareLife()
			if l.spare.used == nil {
				l.spare.used = l.policy.zeros()
			}
		}
	}
	l.restOfLineLocked(x, r, head, lastRefused, now)

	if len(l.line) > 0 || l.holding > 0 {
		l.syncByLocked(x.at+e.renewal(), now)
	}
	if head != nil {
		retry := r.Retry
		if head.verdict.Outcome == store.Learning {
			retry = min(retry, head.verdict.Wait)
		}
		if !e.listening.Load() {
			retry = min(retry, deafRetry)
		}
		l.syncByLocked(min(never, now+retry), now)
	}
	if l.news.left {
		l.again = true
	}
	if slices.ContainsFunc(r.Verdicts, func(v store.Verdict) bool { return v.Outcome == store.Probing }) {
		l.probe.electLocked(l, a.store, r.Probe, now)
	}
}

// verdictsLocked acts on the verdicts. It returns the first waiter that the store
// has queued, and the last refusal of a call that does not queue.
func (l *lane) verdictsLocked(x *exchange, r *store.Reply, now micros) (head *waiter, last refused) {
	e := l.engine
	granted := 0
	l.lastWait = 0
	for i, w := range x.asked {
		v := r.Verdicts[i]
		l.lastWait = max(l.lastWait, v.Wait)
		if w == nil {
			continue
		}
		if v.Outcome == store.Granted {
			granted++
			l.grantLocked(x, r, w, now)
			continue
		}
		if w.done {
			l.news.left = l.news.left || v.Queued
			continue
		}
		if w.plan.status != nil {
			*w.plan.status = e.status(l.policy, r, v)
		}
		switch {
		case v.Queued && e.Mode == LetOffWithAWarning && w.call.via != viaReady:
			// Reject would wait for the API's first answer, not refuse.
			l.news.left = true
			l.finishLocked(w, e.refusal(v), false)
		case v.Queued:
			if !w.judged || w.verdict.Outcome != v.Outcome {
				w.wake()
			}
			w.judged, w.cause, w.verdict, w.verdictAt = true, nil, v, now
			l.listLocked(w)
			head = cmp.Or(head, w)
		case v.Outcome == store.Probing && l.probe.mayElect(r.Probe, now):
		case r.Recalled && (w.recheckAt == 0 || x.at < w.recheckAt):
			w.recheckAt = cmp.Or(w.recheckAt, now+recheckDelay)
			l.syncByLocked(w.recheckAt, now)
		default:
			left := l.news.left || w.judged
			l.finishLocked(w, e.refusal(v), true)
			l.news.left = left
			if w.giveUp == 0 && v.Outcome > store.Learning && (!l.policy.quota || v.Outcome == store.Limited) {
				last = refused{plan: w.plan, verdict: v, at: now}
			}
		}
	}
	l.front = min(2*granted, maxAsks)
	if last.plan != nil && last.plan.status != nil {
		last.status = e.status(l.policy, r, last.verdict)
	}
	return head, last
}

// grantLocked starts the call of a waiter that the store has admitted.
func (l *lane) grantLocked(x *exchange, r *store.Reply, w *waiter, now micros) {
	c := w.call
	if p := w.plan; p.use != store.Look {
		storeNow := r.Now
		if x.account == l.local {
			storeNow = 0
		}
		l.startLocked(c, now, storeNow)
		if p.use == store.Arrived && x.account == l.local {
			l.releaseLocked(c, ratePart|learnedPart)
			l.main.charge(l, c.cost, ratePart, now)
		} else if p.use == store.Arrived {
			behind := l.main.behind
			l.releaseLocked(c, ratePart|learnedPart)
			l.main.behind, c.at = behind, now
			l.history.add(p.policy, x.req.Seq, now, c.cost)
		}
		if x.req.Probe != 0 && x.req.Probe == r.Probe.Round {
			l.probe.startedLocked(l, c, now)
		}
	}
	if w.done {
		if c.lane != nil {
			l.withdrawLocked(c)
		}
		return
	}
	if w.plan.status != nil {
		*w.plan.status = l.engine.status(l.policy, r, store.Verdict{})
	}
	w.trustedUntil = x.at + l.engine.trustedFor()
	l.finishLocked(w, nil, false)
}

// restOfLineLocked deals with the waiters that got no verdict: those that came
// during the request, or were too far back.
func (l *lane) restOfLineLocked(x *exchange, r *store.Reply, head *waiter, last refused, now micros) {
	e := l.engine
	if last.plan != nil && !l.outdated {
		last.until = now + min(refusalLife, l.policy.shortest/200+1)
		if last.verdict.Wait > 0 {
			last.until = min(last.until, now+last.verdict.Wait)
		}
	}
	fresh := x.busy && !l.main.behind
	needed, behind := false, false
	for _, w := range l.line {
		if w.done {
			continue
		}
		if w.since == 0 {
			w.since = r.Now + w.arrived - x.at
		}
		behind = behind || w == head
		if behind {
			l.listLocked(w)
		}
		if v, ok := last.recall(w.plan, now); ok && (fresh || w.arrived < x.at) {
			l.finishLocked(w, e.refusal(v), true)
		} else if !needed && l.spare.covers(w.plan, now) {
			w.trustedUntil = x.at + e.trustedFor()
			l.calls--
			l.startFromSpareLocked(w.call, now)
			l.finishLocked(w, nil, false)
		} else if !w.bumped.Load() && (!w.judged || !behind) && (w.recheckAt == 0 || !r.Recalled) {
			needed = true
		}
	}
	l.compactLocked()
	l.again = l.again || needed
	if fresh && !l.again {
		l.refused = last
	}
}
