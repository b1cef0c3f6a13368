package speedtrap

import "github.com/speedtrap/speedtrap/store"

// A history is the charges that the store has acknowledged and that still count,
// oldest first, to report again if it forgets them.
//
// A store that has lost only its latest writes takes the entries of later requests
// than it knows, so one that merges several may be counted partly twice. Entries
// therefore merge only when there are many, and the older the more.
type history struct {
	entries []charge
	thinned int // how many the last merge left
}

const (
	historyExact  = 48
	historySlices = 32 // an entry spans at most this part of the longest window
)

func (h *history) add(p *policy, seq int64, at micros, cost store.Amounts) {
	if p.longest == 0 {
		return
	}
	for len(h.entries) > 0 && h.entries[0].at+p.longest < at {
		h.entries = h.entries[1:]
	}
	n := len(h.entries)
	if n == 0 || h.entries[n-1].seq != seq || at > h.entries[n-1].from+p.longest/historySlices {
		if n >= max(historyExact, h.thinned*3/2) {
			h.thin(p, at)
		}
		h.entries = append(h.entries, charge{seq: seq, from: at, cost: p.zeros()})
	}
	last := &h.entries[len(h.entries)-1]
	last.at = max(last.at, at)
	for i, r := range p.rules {
		if r.Window > 0 {
			last.cost[i] += cost[i]
		}
	}
}

func (h *history) thin(p *policy, now micros) {
	kept := h.entries[:1]
	for _, c := range h.entries[1:] {
		last := &kept[len(kept)-1]
		if c.at-last.from > min(p.longest/historySlices, (now-c.at)/2) {
			kept = append(kept, c)
			continue
		}
		last.seq, last.at = c.seq, max(last.at, c.at)
		last.cost.Add(c.cost)
	}
	h.entries, h.thinned = kept, len(kept)
}

// until is when the last entry stops counting, or 0.
func (h *history) until(p *policy) micros {
	if len(h.entries) == 0 {
		return 0
	}
	return h.entries[len(h.entries)-1].at + p.longest
}
