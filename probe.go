package speedtrap

import (
	"context"

	"github.com/speedtrap/speedtrap/store"
)

// A probe is a lane's part in testing an API after a refusal. One lane in the
// fleet is elected for a lease, and sends one call at a time. If it gets an
// answer, or is still waiting for one as its term ends, it lets the rest follow.
// If it dies, its term runs out and another is elected.
type probe struct {
	store.Probe        // the last that the lane stood for
	until       micros // the end of its term, if it won
	standAt     micros // when it may stand again
	call        *call  // under way
	strikes     int64  // as the store last told
}

// round is what the lane may probe now, or 0.
func (p *probe) round(now micros) micros {
	if p.call == nil && now < p.until {
		return p.Round
	}
	return 0
}

func (p *probe) mayElect(due store.Probe, now micros) bool {
	return p.call == nil && (due != p.Probe || now >= p.standAt)
}

func (p *probe) electLocked(l *lane, s store.Store, due store.Probe, now micros) {
	e := l.engine
	if p.mayElect(due, now) {
		var won bool
		_ = l.unlocked(func(ctx context.Context) (err error) { // a failure is a lost election
			won, err = s.Elect(ctx, e.Name, due, e.lease)
			return err
		})
		p.Probe, p.until, p.standAt = due, 0, e.now()+e.lease/5
		if won {
			// Its term ends before its lock does, so that nobody is elected in between.
			p.until, p.standAt = now+e.lease*19/20, e.now()+e.lease
		}
		l.again = true
	} else if len(l.line) > 0 && p.call == nil {
		l.syncByLocked(p.standAt, now)
	}
}

func (p *probe) startedLocked(l *lane, c *call, now micros) {
	p.call = c
	l.wakeByLocked(p.until, now)
}

func (p *probe) endedLocked(l *lane, c *call, answered bool) {
	if p.call != c {
		return
	}
	if p.call = nil; answered {
		p.until = 0
		l.news.add(order{op: store.Answer, path: p.Path, admitted: c.admitted})
	}
	l.syncLocked()
}

func (p *probe) due() micros {
	if p.call == nil {
		return never
	}
	return p.until
}

func (p *probe) tickLocked(l *lane, now micros) {
	if p.due() <= now {
		p.endedLocked(l, p.call, true)
	}
}
