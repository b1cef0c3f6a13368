package redisstore

import (
	"fmt"

	"github.com/speedtrap/speedtrap/store"
)

// A reader takes values off the front of an array from a script. A value that
// is missing or of the wrong type reads as zero, and sets *bad.
type reader struct {
	values []any
	bad    *bool
}

func next[T any](r *reader) (v T) {
	ok := len(r.values) > 0
	if ok {
		v, ok = r.values[0].(T)
		r.values = r.values[1:]
	}
	*r.bad = *r.bad || !ok
	return v
}

func (r *reader) array() reader        { return reader{next[[]any](r), r.bad} }
func (r *reader) int() int64           { return next[int64](r) }
func (r *reader) micros() store.Micros { return store.Micros(r.int()) }
func (r *reader) flag() bool           { return r.int() == 1 }

var errBadReply = fmt.Errorf("redisstore: a script's reply is malformed: %w", store.ErrLasting)

// readReply reads what sync.lua returns, and remembers the header and controls.
func (s *Store) readReply(req *store.Request, sent *common, sh shard, keys []string, values []any) (*store.Reply, error) {
	var bad bool
	all := reader{values, &bad}
	n, controls, verdicts, spare, usage := all.array(), all.array(), all.array(), all.array(), all.array()

	r := &store.Reply{Now: n.micros()}
	born, until := n.micros(), n.micros()
	r.Lost, r.Cleared, r.Recalled, r.Retry, r.Waiting = n.flag(), n.flag(), n.flag(), n.micros(), n.int()
	r.Stopped, r.Draining, r.Paused, r.Strikes = n.flag(), n.flag(), n.micros(), n.int()
	if depth, round := n.int(), n.micros(); round > 0 {
		r.Probe = store.Probe{Path: req.Key.Lineage()[depth].Path, Round: round}
	}
	r.Receipt = store.Receipt{Seq: n.int(), First: n.int(), At: n.micros(), Until: [2]store.Micros{n.micros(), n.micros()}}
	if n.flag() {
		r.Spare = make(store.Amounts, len(req.Limits))
		for i := range r.Spare {
			r.Spare[i] = spare.int()
		}
	}
	if !r.Lost {
		r.Verdicts = make([]store.Verdict, len(req.Asks))
		for i := range r.Verdicts {
			v := verdicts.array()
			r.Verdicts[i] = store.Verdict{Outcome: store.Outcome(v.int()), Queued: v.flag(), Limit: int(v.int()), Wait: v.micros()}
		}
	}
	if req.Report && !r.Lost {
		r.Usage = make([]store.Usage, len(req.Limits))
		for i := range r.Usage {
			u := usage.array()
			r.Usage[i] = store.Usage{Used: u.int(), Held: u.int(), Left: u.int(), More: u.micros()}
		}
	}
	if bad {
		return nil, errBadReply
	}

	m := s.memory(sh.trap)
	m.sawHeader(sh, born, until)
	for i, c := range controls.values {
		if blob, changed := c.(string); changed {
			m.sawControl(sh, keys[i+1], sent.Controls[i], blob)
		}
	}
	return r, nil
}
