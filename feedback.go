package speedtrap

import (
	"context"
	"log/slog"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/speedtrap/speedtrap/internal/headers"
	"github.com/speedtrap/speedtrap/store"
)

// Feedback is what the API's answer to one call means for the calls to come.
type Feedback struct {
	// Refused means that the API turned the call down for its rate. The key is
	// paused for the whole fleet, and then one call tests the API before the rest follow.
	Refused bool

	// RetryAfter is how long the API asked for, at most 7 days. Zero, for a
	// refusal, backs off from about 1 s, doubling up to a minute. Without a
	// refusal it is a plain pause.
	RetryAfter time.Duration

	// Parent widens the pause to the key's parent, and so to all its siblings.
	Parent bool
}

const maxRetryAfter = 7 * 24 * time.Hour

// ReportRefusal tells the fleet that the API refused the call of a [Trap.Run] or
// [Do], from which ctx must come. It has the effect of a 429 on a [Transport];
// f.Refused is taken as true.
func ReportRefusal(ctx context.Context, f Feedback) error {
	c := enclosing(ctx, func(*call) bool { return true })
	if c == nil {
		return errOutsideRun
	}
	f.Refused = true
	c.latestTrip().heed(f)
	return nil
}

// heed pauses the key as f says, and returns once the fleet has been told.
func (c *call) heed(f Feedback) {
	e := c.engine
	if !f.Refused && f.RetryAfter <= 0 {
		return
	}
	if c.plan.err == nil {
		l := e.lockLane(c.plan)
		flush := l.pauseLocked(c, f, e.now())
		l.mu.Unlock()
		e.settled(c, flush)
	}
	if f.Refused {
		e.Logger.LogAttrs(c.Context, slog.LevelWarn, "speedtrap: the API refused a call",
			slog.String("trap", e.Name), slog.Duration("retry_after", f.RetryAfter))
		if e.Hooks.Refused != nil {
			e.Hooks.Refused(c.Context, e.Name)
		}
	}
}

func (l *lane) pauseLocked(c *call, f Feedback, now micros) *flush {
	o := order{op: store.Pause, path: l.key.Path, timed: f.RetryAfter > 0, admitted: c.admitted}
	wait := min(f.RetryAfter, maxRetryAfter)
	if f.Refused {
		if o.op = store.Refuse; !o.timed {
			wait = backOff(l.probe.strikes)
		}
	}
	if f.Parent {
		o.path = l.key.Parent().Path
	}
	o.until = now + store.Span(wait)
	l.news.add(o)
	if l.probe.call == c && l.probe.Path == o.path && f.Refused {
		l.probe.call, l.probe.until = nil, 0 // its round is over
	}
	l.pausedUntil, l.usedAt, l.outdated = max(l.pausedUntil, o.until), now, true
	l.spare.drop()
	return l.flushLocked()
}

// backOff is the pause after a refusal that names no time, when the fleet has
// had that many bursts of them in a row.
func backOff(strikes int64) (wait time.Duration) {
	b := backoff.NewExponentialBackOff(backoff.WithInitialInterval(time.Second), backoff.WithMultiplier(2),
		backoff.WithRandomizationFactor(0.25), backoff.WithMaxInterval(time.Minute), backoff.WithMaxElapsedTime(0))
	for range min(strikes, 10) + 1 {
		wait = b.NextBackOff()
	}
	return wait
}

// learnLocked ends c's hold on the API's budgets, which the response has reported.
func (l *lane) learnLocked(c *call, budgets []headers.Budget, status int, now micros) {
	p := l.policy
	calls := p.learned("")
	if calls < 0 {
		return
	}
	// With spare permits the news can wait, unless it says that they are too many.
	urgent := l.spare.left == nil && (len(budgets) > 0 || len(p.limits) == 0)
	// A bare server error may come from a gateway, and not show what the API would.
	l.news.heard = l.news.heard || status < 500 || len(budgets) > 0
	if len(budgets) > 0 {
		l.releaseLocked(c, learnedPart)
	}
	for _, b := range budgets {
		i := p.learned(b.Unit)
		s := sighting{resetAt: now + store.Span(b.Reset), Budget: store.Budget{
			Limit: i, Name: b.Name, Remaining: min(b.Remaining, store.MaxAmount), Window: b.Window, Sent: c.admittedAt,
		}}
		if i < 0 {
			s.Limit, s.Opaque = calls, true
		}
		s.Cost = c.cost[s.Limit]
		l.news.sight(s)
		urgent = urgent || l.spare.left != nil && b.Remaining/4 <= l.spare.left[s.Limit]+l.held[s.Limit]
	}
	if urgent {
		l.outdated = l.outdated || l.spare.left != nil
		l.spare.drop()
		l.syncLocked()
	}
}
