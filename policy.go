package speedtrap

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/speedtrap/speedtrap/store"
)

// Inside the package, times are microseconds: spans, or instants since New.
type micros = store.Micros

const (
	millisecond micros = 1000
	second             = 1000 * millisecond
	never              = store.Forever
)

// A part is the limits whose holds end at the same moment of a call.
type part uint8

const (
	ratePart    part = 1 << iota // when the API has surely counted it
	learnedPart                  // when its response has been read for budgets
	slotPart                     // when it is over
	allParts    = ratePart | learnedPart | slotPart
)

// A policy is a checked list of limits, and all that follows from it. It never changes.
type policy struct {
	limits []Limit
	// rules are the limits, and then a Learned one for each unit.
	// Every store.Amounts follows this order.
	rules []store.Limit
	parts []part
	shape string // the rules' IDs

	slots, quota, pooled, aligned bool

	shortest, longest micros    // that a charge counts; never and 0 if time plays no part
	lags              [2]micros // by lagKind
	// reportDelay is how long a charge may wait for another request to ride on. It
	// is back-dated, so nothing is lost unless it would have aged out meanwhile.
	reportDelay micros
	// A busy trap waits longer on a key far from its limits, if every window slides.
	// Other processes then overestimate a wait, but find no less room.
	busyReportDelay micros
}

// newPolicy's error continues a sentence that begins with the name of the list.
func newPolicy(limits []Limit, cfg *Config) (*policy, error) {
	if len(limits) > maxLimits {
		return nil, fmt.Errorf(" has %d limits; want at most %d", len(limits), maxLimits)
	}
	ids := make([]string, len(limits))
	for i, l := range limits {
		if err := l.Validate(); err != nil {
			return nil, fmt.Errorf("[%d] is %v: %w", i, l, err)
		}
		ids[i] = l.rule().ID()
		if twin := slices.Index(ids, ids[i]); twin < i {
			return nil, fmt.Errorf("[%d] is %v, which has the same kind, unit and window as %v; keep one", i, l, limits[twin])
		}
	}
	p := &policy{limits: slices.Clone(limits), shortest: never, reportDelay: 50 * millisecond}
	for _, l := range limits {
		p.add(l.rule())
		p.slots, p.quota = p.slots || l.kind == store.Concurrency, p.quota || l.kind == store.Quota
		p.pooled, p.aligned = p.pooled || l.shared, p.aligned || l.aligned
		if memory := l.memory(); memory > 0 {
			p.shortest, p.longest = min(p.shortest, memory), max(p.longest, memory)
			p.reportDelay = min(p.reportDelay, memory/8)
		}
		if l.kind == store.Bucket {
			p.reportDelay = min(p.reportDelay, l.memory()/micros(l.max)/2) // half a token
		}
	}
	p.busyReportDelay = p.reportDelay
	if !slices.ContainsFunc(limits, func(l Limit) bool { return l.window > 0 && l.kind != store.Sliding }) {
		p.busyReportDelay = min(second, p.shortest*9/20)
	}
	if !cfg.NoLearning {
		calls := store.Limit{Kind: store.Learned}
		if len(limits) == 0 {
			calls.Max = 1
		}
		p.add(calls)
		for _, l := range limits {
			if p.learned(l.unit) < 0 {
				p.add(store.Limit{Kind: store.Learned, Unit: l.unit})
			}
		}
	}
	p.shape = strings.Join(ids, "\n")

	p.lags = [2]micros{lagFromAdmission: second, lagFromWrite: 250 * millisecond}
	for i := range p.lags {
		if cfg.MaxLag > 0 {
			p.lags[i] = store.Span(cfg.MaxLag)
		} else if p.shortest != never {
			p.lags[i] = max(p.lags[i], p.shortest/50)
		}
	}
	return p, nil
}

func (p *policy) add(r store.Limit) {
	part := ratePart
	switch r.Kind {
	case store.Concurrency:
		part = slotPart
	case store.Learned:
		part = learnedPart
	}
	p.rules, p.parts = append(p.rules, r), append(p.parts, part)
}

// with returns the policy of a key that has limits of its own.
func (p *policy) with(own []Limit, cfg *Config) (*policy, error) {
	limits := slices.Clone(own)
	for _, l := range p.limits {
		replaces := func(o Limit) bool { return o.rule().ID() == l.rule().ID() }
		if (l.shared || l.kind == store.Quota) && !slices.ContainsFunc(own, replaces) {
			limits = append(limits, l)
		}
	}
	q, err := newPolicy(limits, cfg)
	if err != nil {
		return nil, fmt.Errorf("speedtrap: For: limits%w", err)
	}
	return q, nil
}

// learned returns the index of the Learned rule for unit, or -1.
func (p *policy) learned(unit string) int {
	return slices.IndexFunc(p.rules, func(r store.Limit) bool { return r.Kind == store.Learned && r.Unit == unit })
}

// counts reports whether any limit counts unit.
func (p *policy) counts(unit string) bool {
	return slices.ContainsFunc(p.limits, func(l Limit) bool { return l.unit == unit })
}

// perCall reports whether r takes 1 from each call, whatever its cost.
func perCall(r store.Limit) bool {
	return r.Kind == store.Interval || r.Kind == store.Concurrency && r.Unit == ""
}

// rulesNow returns the rules as they go to a store.
func (p *policy) rulesNow() []store.Limit {
	if !p.aligned {
		return p.rules
	}
	rules, now := slices.Clone(p.rules), time.Now()
	for i, l := range p.limits {
		if l.aligned {
			rules[i].Zone = zoneAt(l.zone, now)
		}
	}
	return rules
}

func (p *policy) zeros() store.Amounts { return make(store.Amounts, len(p.rules)) }

// only returns those parts of cost.
func (p *policy) only(parts part, cost store.Amounts) store.Amounts {
	kept := p.zeros()
	for i, part := range p.parts {
		if part&parts != 0 {
			kept[i] = cost[i]
		}
	}
	return kept
}

// quotaOf returns the part of cost that quotas count, times sign.
func (p *policy) quotaOf(cost store.Amounts, sign int64) store.Amounts {
	kept := p.zeros()
	for i, r := range p.rules {
		if r.Kind == store.Quota {
			kept[i] = sign * cost[i]
		}
	}
	return kept
}
