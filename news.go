package speedtrap

import (
	"context"
	"slices"

	"github.com/speedtrap/speedtrap/store"
)

// news is what a lane has to tell the store besides its holds and charges. All
// of it is safe to tell twice.
type news struct {
	budgets []sighting
	orders  []order
	heard   bool
	left    bool
	doubt   bool
}

// A sighting is a budget as responses have reported it.
type sighting struct {
	store.Budget
	resetAt micros
}

// An order is a control that a response calls for.
type order struct {
	op       store.Op
	path     string
	until    micros
	timed    bool
	admitted micros // the call that got the response
}

func (n *news) any() bool { return len(n.budgets)+len(n.orders) > 0 || n.heard || n.left }

// sight merges s with what is known of its budget, keeping the less hopeful.
func (n *news) sight(s sighting) {
	i := slices.IndexFunc(n.budgets, func(b sighting) bool { return b.Name == s.Name })
	if i < 0 {
		if len(n.budgets) < maxLimits {
			n.budgets = append(n.budgets, s)
		}
		return
	}
	b := &n.budgets[i]
	switch dated := s.Window > 0 && b.Window > 0; {
	case dated && s.Window > b.Window+store.ResetWobble:
		*b = s
		return
	case dated && s.Window < b.Window-store.ResetWobble:
		return
	case dated && s.Window == b.Window:
		b.resetAt = min(b.resetAt, s.resetAt)
	case s.Remaining <= b.Remaining:
		b.resetAt, b.Window = s.resetAt, s.Window
	}
	b.Remaining, b.Sent, b.Cost = min(b.Remaining, s.Remaining), min(b.Sent, s.Sent), b.Cost+s.Cost
}

// add merges o with any order like it, so that a burst of refusals costs one write.
func (n *news) add(o order) {
	i := slices.IndexFunc(n.orders, func(p order) bool { return p.op == o.op && p.path == o.path && p.timed == o.timed })
	if i < 0 {
		n.orders = append(n.orders, o)
		return
	}
	p := &n.orders[i]
	p.until, p.admitted = max(p.until, o.until), max(p.admitted, o.admitted)
}

// restore takes back news that may not have arrived.
func (n *news) restore(sent news) {
	for _, s := range sent.budgets {
		n.sight(s)
	}
	for _, o := range sent.orders {
		n.add(o)
	}
	n.heard, n.left, n.doubt = n.heard || sent.heard, n.left || sent.left, n.doubt || sent.doubt
}

func (n *news) fill(req *store.Request, now micros) {
	req.Heard, req.Left, req.Doubt = n.heard, n.left, n.doubt
	for _, s := range n.budgets {
		s.Reset = max(1, s.resetAt-now)
		req.Budgets = append(req.Budgets, s.Budget)
	}
}

// order gives the store the orders, dropping each one that it takes.
func (n *news) order(ctx context.Context, e *engine, key store.Key) error {
	for ; len(n.orders) > 0; n.orders = n.orders[1:] {
		o, now := n.orders[0], e.now()
		key.Path = o.path
		c := store.Control{Op: o.op, Wait: max(0, o.until-now), Timed: o.timed, Age: now - o.admitted, Lease: e.lease}
		if err := e.Store.Control(ctx, key, c); err != nil {
			return err
		}
	}
	return nil
}
