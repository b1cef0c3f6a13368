package speedtrap

import (
	"slices"

	"github.com/speedtrap/speedtrap/store"
)

// A payment is what a call's quotas took after its admission: its raised cost, or
// all of it if the store did not admit the call. It has its own date, as a refund
// goes back only to the balance that paid, and not to one that was set since.
type payment struct {
	amounts store.Amounts // less what has been refunded
	at      micros        // the store took none of it earlier
}

// rebillLocked changes what c's quotas have taken from one cost to another.
func (l *lane) rebillLocked(c *call, from, to store.Amounts, now micros) {
	p, a := l.policy, &l.main
	from, to = p.quotaOf(from, 1), p.quotaOf(to, 1)
	if slices.Equal(from, to) {
		return
	}
	if c.held&ratePart != 0 { // the change in the hold must not count too
		a.charge(l, from, ratePart, now)
		a.charge(l, p.quotaOf(to, -1), ratePart, now)
	}
	refund := func(amounts store.Amounts, at micros) {
		if !isZero(amounts) {
			a.correct(p, store.Correction{From: amounts, To: p.zeros(), At: at})
		}
	}
	saved := excess(from, to)
	if paid := c.paid; paid != nil {
		older := excess(saved, paid.amounts)
		refund(excess(saved, older), storeTime(paid.at, a, &c.lane.main))
		saved, paid.amounts = older, excess(paid.amounts, saved)
	}
	refund(saved, c.admittedAt)

	if owed := excess(to, from); !isZero(owed) {
		a.correct(p, store.Correction{From: p.zeros(), To: owed})
		if c.paid == nil || isZero(c.paid.amounts) {
			c.paid = &payment{p.zeros(), now}
		}
		c.paid.amounts.Add(owed)
	}
}

// storeTime returns t on the store's clock, no later. If the store has answered
// none of the accounts, what happened at t has yet to reach it.
func storeTime(t micros, accounts ...*account) micros {
	for _, a := range accounts {
		if a.receipt.Seq > 0 {
			return t + a.offset
		}
	}
	return never
}
