package speedtrap

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/speedtrap/speedtrap/internal/ledger"
	"github.com/speedtrap/speedtrap/store"
)

// A plan is what a call asks for, once its options are applied. Calls without
// options share one, so it must be cloned to be changed.
type plan struct {
	terms
	lane atomic.Pointer[lane] // the last one used, which may have retired
}

type terms struct {
	trap     *Trap
	base     *policy // the trap's when the plan was made
	err      error   // the call is invalid
	key      keyPath
	policy   *policy
	cost     store.Amounts
	priority int64
	headroom float64
	maxWait  micros // 0 to be rejected
	use      store.Use
	status   *Status // where to put the status that comes with the decision

	sequel     bool // of an earlier call, whose limits may be out of date
	sharesSlot bool // with the Run around it
}

func (p *plan) clone() *plan {
	c := &plan{terms: p.terms}
	c.lane.Store(p.lane.Load())
	return c
}

// sameAsk reports whether a store would give both the same answer.
func (p *plan) sameAsk(q *plan) bool {
	return p == q || p.priority == q.priority && p.headroom == q.headroom && slices.Equal(p.cost, q.cost)
}

// A layer is options from one source. A lenient one may name units that this
// key does not count.
type layer struct {
	options []Option
	lenient bool
}

func (t *Trap) plan(ctx context.Context, opts []Option) *plan {
	if inherited := optionsFrom(ctx); len(inherited)+len(opts) > 0 {
		return t.newPlan(layer{inherited, true}, layer{opts, false})
	}
	p := t.usual.Load()
	if p == nil || p.base != t.engine.policy.Load() {
		p = t.newPlan()
		t.usual.Store(p)
	}
	return p
}

// policy returns the limits in force for t, given those of the trap.
func (t *Trap) policy(base *policy) (*policy, error) {
	if t.parent == nil || t.err != nil {
		return base, t.err
	}
	p, err := t.parent.policy(base)
	if err != nil || len(t.limits) == 0 {
		return p, err
	}
	return p.with(t.limits, &t.engine.Config)
}

func (t *Trap) newPlan(layers ...layer) *plan {
	e := t.engine
	p := &plan{terms: terms{trap: t, base: e.policy.Load(), key: t.key}}
	if p.policy, p.err = t.policy(p.base); p.err == nil {
		p.err = p.apply(&e.Config, layers)
	}
	return p
}

// replan returns p under the trap's present limits, with the same cost in each unit.
func (p *plan) replan() *plan {
	q := &plan{terms: p.terms}
	q.base = p.trap.engine.policy.Load()
	if q.policy, q.err = p.trap.policy(q.base); q.err != nil {
		return q
	}
	q.cost = q.policy.defaultCost()
	for i, r := range p.policy.rules {
		if !perCall(r) && (!p.sharesSlot || r.Kind != store.Concurrency) {
			_ = q.policy.setCost(q.cost, r.Unit, p.cost[i]) // it was valid before
		}
	}
	if q.sharesSlot {
		q.cost = q.policy.only(ratePart|learnedPart, q.cost)
	}
	q.err = q.check()
	return q
}

// unstated marks a unit that no option has given yet.
const unstated = -1

func (p *plan) apply(cfg *Config, layers []layer) error {
	if cfg.Mode == Queue {
		p.maxWait = cfg.patience(never)
	}
	p.cost = p.policy.defaultCost()
	if err := p.applyLayer(layer{cfg.Defaults, true}); err != nil {
		return err
	}
	for _, l := range layers {
		if err := p.applyLayer(l); err != nil {
			return err
		}
	}
	if cfg.Mode == LetOffWithAWarning && p.use != store.Look {
		p.maxWait = 0
	}
	return p.check()
}

func (p *policy) defaultCost() store.Amounts {
	cost := p.zeros()
	for i, r := range p.rules {
		if cost[i] = 1; r.Unit != "" {
			cost[i] = unstated
		}
	}
	return cost
}

func (p *plan) check() error {
	if err := p.policy.fits(p.cost, p.headroom); err != nil {
		return err
	}
	if i := slices.Index(p.cost, unstated); i >= 0 {
		return &unstatedError{p.policy.limits[i]}
	}
	return nil
}

// fits returns an error if cost could not be admitted even with nothing in use.
func (p *policy) fits(cost store.Amounts, headroom float64) error {
	for i, l := range p.limits {
		if most := ledger.Most(p.rules[i], headroom); l.kind != store.Quota && cost[i] > most {
			return fmt.Errorf("%w: it is %d, and %v can give the call at most %d", ErrCostTooHigh, cost[i], l, most)
		}
	}
	return nil
}

// patience is MaxWait, or otherwise if that is not set.
func (c *Config) patience(otherwise micros) micros {
	if c.MaxWait > 0 {
		return store.Span(c.MaxWait)
	}
	return otherwise
}

type unstatedError struct{ limit Limit }

func (e *unstatedError) Error() string {
	return fmt.Sprintf("speedtrap: the call needs Units(%q, n) for %v", e.limit.unit, e.limit)
}

func (p *plan) applyLayer(l layer) (err error) {
	for _, o := range l.options {
		switch o.kind {
		case optCost:
			err = p.policy.setCost(p.cost, "", o.n)
		case optUnits:
			if o.text == "" || !l.lenient && !p.policy.counts(o.text) {
				return fmt.Errorf("speedtrap: no limit counts the unit %.70q", o.text)
			}
			err = p.policy.setCost(p.cost, o.text, o.n)
		case optKey:
			p.key, err = p.key.child(o.text)
		case optMaxWait:
			if p.maxWait = store.Span(time.Duration(o.n)); o.n < 0 {
				err = fmt.Errorf("speedtrap: MaxWait(%v) is negative", time.Duration(o.n))
			}
		case optPriority:
			if p.priority = o.n; o.n < -maxPriority || o.n > maxPriority {
				err = fmt.Errorf("speedtrap: Priority(%d) is not within %d of zero", o.n, maxPriority)
			}
		case optHeadroom:
			if p.headroom = o.f; !(o.f >= 0 && o.f < 1) {
				err = fmt.Errorf("speedtrap: Headroom(%g) is not at least 0 and below 1", o.f)
			}
		case optUse:
			p.use = store.Use(o.n)
		default:
			err = errors.New("speedtrap: an option must come from a constructor such as Cost")
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// setCost sets the amount of a unit, or of calls, in cost.
func (p *policy) setCost(cost store.Amounts, unit string, n int64) error {
	switch {
	case n < 0:
		return fmt.Errorf("speedtrap: the cost %d is negative", n)
	case n > store.MaxAmount:
		return fmt.Errorf("%w: %d is more than a trillion", ErrCostTooHigh, n)
	}
	for i, r := range p.rules {
		if r.Unit == unit && !perCall(r) {
			cost[i] = n
		}
	}
	return nil
}
