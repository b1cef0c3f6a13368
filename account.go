package speedtrap

import (
	"slices"

	"github.com/speedtrap/speedtrap/store"
)

// The most that an account keeps while its store does not answer. Past these,
// entries are merged towards safety.
const (
	maxCharges = 256
	maxFixes   = 256
)

// An account is a lane's standing with one store. Whatever it has sent is sent
// again, under the same number, until a reply acknowledges it.
type account struct {
	store   store.Store
	seq     int64 // of the last request
	receipt store.Receipt
	offset  micros // the store's clock less ours, at least
	charges []charge
	fixes   []store.Correction
	exposed int64 // the last request that the store may have applied

	behind  bool // the store's record of the lane may be out of date
	failing bool // the last request got no reply
	lost    bool // the store wants the lane's history
}

// A charge is cost that the API has counted, between about from and at.
type charge struct {
	seq      int64
	from, at micros
	cost     store.Amounts
}

// charge notes parts of cost for the next request. Charges close in time are
// merged at the later one, which loses less of a window the finer they are.
func (a *account) charge(l *lane, cost store.Amounts, parts part, at micros) {
	n := len(a.charges)
	grain := l.policy.shortest / 1000
	if l.spare.left != nil || n >= maxCharges/4 {
		grain = l.policy.shortest / 8
	}
	if n == 0 || a.charges[n-1].seq <= a.seq || at > a.charges[n-1].from+grain {
		if n == maxCharges {
			oldest := &a.charges[1]
			oldest.cost = slices.Clone(oldest.cost) // a request may be reading it
			oldest.cost.Add(a.charges[0].cost)
			a.charges = a.charges[1:]
		}
		a.charges = append(a.charges, charge{seq: a.seq + 1, from: at, cost: l.policy.zeros()})
	}
	last := &a.charges[len(a.charges)-1]
	last.at = max(last.at, at)
	for i, p := range l.policy.parts {
		if p&parts != 0 {
			last.cost[i] += cost[i]
		}
	}
}

func (a *account) correct(p *policy, fix store.Correction) {
	fix.Seq = a.seq + 1
	if a.fixes = append(a.fixes, fix); a.failing {
		a.mergeFixes(p)
	}
}

// mergeFixes sums up the corrections past maxFixes, except that one which the
// store may have applied has to keep its number. A refund to a window needs its
// own time, and is dropped. Those to a quota take the earliest of their dates.
func (a *account) mergeFixes(p *policy) {
	kept := len(a.fixes)
	for kept > maxFixes && a.fixes[kept-1].Seq > a.exposed {
		kept--
	}
	if len(a.fixes)-kept <= 2 {
		return
	}
	more := store.Correction{Seq: a.seq + 1, From: p.zeros(), To: p.zeros()}
	less := store.Correction{Seq: a.seq + 1, From: p.zeros(), To: p.zeros(), At: never}
	for _, fix := range a.fixes[kept:] {
		more.To.Add(excess(fix.To, fix.From))
		if back := p.quotaOf(excess(fix.From, fix.To), 1); !isZero(back) {
			less.From.Add(back)
			less.At = min(less.At, fix.At)
		}
	}
	a.fixes = append(a.fixes[:kept], more, less)
}

// owes reports whether there is usage that the store has not acknowledged.
func (a *account) owes() bool { return len(a.charges)+len(a.fixes) > 0 }

// excess returns by how much each amount of a is above that of b, or 0.
func excess(a, b store.Amounts) store.Amounts {
	more := make(store.Amounts, len(a))
	for i := range more {
		more[i] = max(0, a[i]-b[i])
	}
	return more
}

func isZero(a store.Amounts) bool {
	return !slices.ContainsFunc(a, func(n int64) bool { return n != 0 })
}

// fill starts the next request.
func (a *account) fill(req *store.Request, history []charge, now micros) {
	a.seq++
	a.behind, a.exposed = false, a.seq
	req.Seq, req.Receipt, req.Restore = a.seq, a.receipt, a.lost
	req.Corrections = slices.Clone(a.fixes)
	charges := a.charges
	if a.lost {
		charges = slices.Concat(history, charges)
	}
	req.Charges = make([]store.Charge, len(charges))
	for i, c := range charges {
		req.Charges[i] = store.Charge{Seq: c.seq, Age: now - c.at, Cost: c.cost}
	}
}

// acknowledge drops what the last request carried, after passing it to keep.
func (a *account) acknowledge(reply *store.Reply, now micros, keep func(at micros, cost store.Amounts)) {
	a.receipt, a.offset, a.lost = reply.Receipt, reply.Now-now, false
	for len(a.charges) > 0 && a.charges[0].seq <= a.seq {
		keep(a.charges[0].at, a.charges[0].cost)
		a.charges = slices.Delete(a.charges, 0, 1)
	}
	for len(a.fixes) > 0 && a.fixes[0].Seq <= a.seq {
		keep(now, excess(a.fixes[0].To, a.fixes[0].From))
		a.fixes = a.fixes[1:]
	}
}
