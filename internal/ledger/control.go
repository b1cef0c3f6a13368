package ledger

import (
	"context"

	"github.com/speedtrap/speedtrap/store"
)

// strikeLeases is how many leases after its pause a refusal is remembered.
const strikeLeases = 4

// A control is the standing orders for one key and those below it.
type control struct {
	lifetime
	run         store.Op // Stop, Drain, Start, or 0 if never told
	runAt       micros
	drainAt     micros // a second Drain must not let the time since the first refill
	resetAt     micros
	pausedAt    micros
	pausedUntil micros
	refusedTill micros // the end of the pause that refusals caused
	strikes     int64  // above 0 while a probe is owed
}

// Control implements [store.Store].
func (s *Store) Control(_ context.Context, key store.Key, order store.Control) error {
	s.update(key.Trap, func(now micros) []store.Event {
		if order.Op == store.Evict {
			s.evict(key)
			return []store.Event{{Kind: store.Evicted, Path: key.Path}}
		}
		c := s.controls.Get(key)
		if c == nil || c.expires <= now {
			c = &control{}
		}
		// Stamps tell the order of controls given in the same microsecond.
		s.stamp = max(now, s.stamp+1)
		c.apply(order, now, s.stamp)
		keep(s, &s.controls, key, c, now)
		if Repins(key, order.Op, c.drainAt > 0) {
			s.pin(key, now)
		}
		return []store.Event{{Kind: store.Changed, Path: key.Path}}
	})
	return nil
}

// Repins reports whether op calls for a visit to every scope at and below key, to
// keep it from expiring or to let it. That takes a scan, so a key's own Start or
// Reset makes one only if the key has ever been drained.
func Repins(key store.Key, op store.Op, drained bool) bool {
	return op == store.Drain || op == store.Start && drained || op == store.Reset && (drained || key.Path == "")
}

func (c *control) apply(order store.Control, now, stamp micros) {
	// A call admitted before that pause ended belongs to the burst that caused it.
	news := now-order.Age >= c.refusedTill
	switch order.Op {
	case store.Stop, store.Drain:
		if order.Op == store.Drain && c.run != store.Drain {
			c.drainAt = stamp
		}
		c.run, c.runAt = order.Op, stamp
	case store.Start, store.Reset:
		c.run, c.runAt, c.pausedUntil, c.strikes = store.Start, stamp, 0, 0
		c.refusedTill = min(c.refusedTill, now)
		if order.Op == store.Reset {
			c.resetAt = stamp
		}
	case store.Pause:
		c.pausedAt, c.pausedUntil = stamp, max(c.pausedUntil, now+order.Wait)
	case store.Refuse:
		if news {
			c.strikes++
		}
		if news || order.Timed {
			c.pausedAt, c.pausedUntil = stamp, max(c.pausedUntil, now+order.Wait)
			c.refusedTill, c.strikes = max(c.refusedTill, now+order.Wait), max(c.strikes, 1)
		}
	case store.Answer:
		if news {
			c.strikes = 0
		}
	}
	c.expires = max(c.expires, max(now, c.pausedUntil)+strikeLeases*order.Lease)
	if c.run != 0 {
		c.expires = store.Forever
	}
}

// A gate is the combined effect of the controls on a key and its ancestors.
type gate struct {
	started, stopped bool
	frozenAt         micros // when refills ended; Forever unless draining
	resetAt          micros
	pausedUntil      micros
	strikes          int64
	probe            store.Probe
}

// add applies the control of the next key down. A reset further up outdates it.
func (g *gate) add(c *control, path string) {
	g.resetAt = max(g.resetAt, c.resetAt)
	if c.runAt >= g.resetAt {
		switch c.run {
		case store.Start:
			g.started = true
		case store.Stop:
			g.stopped = true
		case store.Drain:
			if c.drainAt >= g.resetAt {
				g.frozenAt = min(g.frozenAt, c.drainAt)
			}
			g.frozenAt = min(g.frozenAt, c.runAt)
		}
	}
	if c.pausedAt >= g.resetAt {
		g.pausedUntil = max(g.pausedUntil, c.pausedUntil)
		g.strikes = max(g.strikes, c.strikes)
		if c.strikes > 0 && g.probe.Round == 0 {
			g.probe = store.Probe{Path: path, Round: c.pausedUntil}
		}
	}
}

// gates returns the gate of key, and that of its parent.
func (s *Store) gates(key store.Key, now micros) (own, parent gate) {
	own.frozenAt = store.Forever
	if s.controls.Len() == 0 {
		return own, own
	}
	for _, k := range key.Lineage() {
		parent = own
		if c := s.controls.Get(k); c != nil && now < c.expires {
			own.add(c, k.Path)
		}
	}
	if key.Path == "" {
		parent = own
	}
	return own, parent
}
