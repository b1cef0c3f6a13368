package speedtrap

import (
	"slices"

	"github.com/speedtrap/speedtrap/store"
)

// A quota is paid at admission. A refund goes back only to the balance that paid,
// and not to one that was set since, so whatever is paid later has its own date.

// A payment is a raised cost, or the whole cost of a call that the store did not admit.
type payment struct {
	amounts store.Amounts // less what has been refunded
	day     *payday
	earlier *payment // of the same call
}

// A payday is when the store took the payments of one request, on its clock.
type payday struct {
	seq int64
	at  micros // never, until it has
}

// payday returns that of the next request. While requests fail, they share one.
func (a *account) payday() *payday {
	if n := len(a.paydays); n == 0 || a.paydays[n-1].seq <= a.exposed && !a.failing {
		a.paydays = append(a.paydays, &payday{at: never})
	}
	day := a.paydays[len(a.paydays)-1]
	day.seq = a.seq + 1
	return day
}

// rebillLocked changes what c's quotas have taken from one cost to another.
func (l *lane) rebillLocked(c *call, from, to store.Amounts, now micros) {
	p, a := l.policy, &l.main
	saved := p.quotaOf(from, 1)
	saved.Add(p.quotaOf(to, -1))
	if isZero(saved) {
		return
	}
	if c.held&ratePart != 0 {
		a.charge(l, saved, ratePart, now) // so that the change in the hold does not count too
	}
	owed := p.zeros()
	for i, n := range saved {
		owed[i], saved[i] = max(0, -n), max(0, n)
	}
	refund := func(amounts store.Amounts, at micros) {
		if !isZero(amounts) {
			a.correct(p, store.Correction{From: amounts, To: p.zeros(), At: at})
		}
	}
	for paid := c.paid; paid != nil && !isZero(saved); paid = paid.earlier {
		back := p.zeros()
		for i := range back {
			back[i] = min(saved[i], paid.amounts[i])
			saved[i] -= back[i]
			paid.amounts[i] -= back[i]
		}
		refund(back, paid.day.at)
	}
	refund(saved, c.admittedAt)
	if !isZero(owed) {
		a.correct(p, store.Correction{From: p.zeros(), To: owed})
		c.paid = &payment{slices.Clone(owed), a.payday(), c.paid}
	}
}

func isZero(a store.Amounts) bool {
	return !slices.ContainsFunc(a, func(n int64) bool { return n != 0 })
}
