package redisstore

import (
	"bytes"
	"cmp"
	"fmt"
	"strings"

	"github.com/vmihailenco/msgpack/v5"

	"github.com/speedtrap/speedtrap/store"
)

// A writer writes MessagePack values, and keeps the first error.
type writer struct {
	*msgpack.Encoder
	err error
}

func (w *writer) check(err error) { w.err = cmp.Or(w.err, err) }

func ints[N ~int | ~int64](w *writer, values ...N) {
	for _, n := range values {
		w.check(w.EncodeInt(int64(n)))
	}
}

// list starts a list of n values. An empty one is nil, which saves Lua a table.
func (w *writer) list(n int) {
	if n == 0 {
		w.check(w.EncodeNil())
	} else {
		w.check(w.EncodeArrayLen(n))
	}
}

func (w *writer) amounts(a store.Amounts) {
	w.check(w.EncodeArrayLen(len(a)))
	ints(w, a...)
}

// encodeRequest writes what request.lua reads. What every request has goes by
// position, as Lua is slow to build tables from names.
func encodeRequest(req *store.Request, controls int, quotas bool, known []string) ([]byte, error) {
	limits, err := msgpack.Marshal(req.Limits)
	var shape strings.Builder
	for _, l := range req.Limits {
		shape.WriteString(l.ID() + "\n")
	}
	buf := bytes.NewBuffer(make([]byte, 0, 256+len(limits)))
	w := &writer{msgpack.GetEncoder(), err}
	defer msgpack.PutEncoder(w.Encoder)
	w.Reset(buf)

	ints(w, controls)
	w.check(w.EncodeBool(quotas))
	for _, s := range []string{string(limits), shape.String(), req.Key.Path, req.Key.Parent().Path, req.Holder} {
		w.check(w.EncodeString(s))
	}
	r := req.Receipt
	ints(w, req.Seq, r.Seq, r.First)
	ints(w, r.At, r.Until[0], r.Until[1], req.Lease, req.Lag, req.Probe)
	for _, flag := range []bool{req.StartStopped, req.Heard, req.Left, req.Restore, req.Doubt, req.Report} {
		w.check(w.EncodeBool(flag))
	}
	w.amounts(req.Held)
	if req.Spare == nil {
		w.check(w.EncodeNil())
	} else {
		w.amounts(req.Spare)
	}
	w.list(len(req.Charges))
	for _, c := range req.Charges {
		w.list(2 + len(c.Cost))
		ints(w, c.Seq, int64(c.Age))
		ints(w, c.Cost...)
	}
	w.list(len(req.Asks))
	for _, ask := range req.Asks {
		w.ask(ask)
	}
	if len(known)+len(req.Corrections)+len(req.Budgets) > 0 {
		w.check(w.EncodeMulti(known, req.Corrections, req.Budgets))
	}
	if w.err != nil {
		return nil, fmt.Errorf("redisstore: encoding a request: %w", w.err)
	}
	return buf.Bytes(), nil
}

func (w *writer) ask(ask store.Ask) {
	if ask.Bulk > 0 {
		w.list(9)
	} else {
		w.list(6)
	}
	w.amounts(ask.Cost)
	ints(w, ask.Rank.Priority, int64(ask.Rank.Since), int64(ask.Patience), int64(ask.Use))
	w.check(w.EncodeFloat64(ask.Headroom))
	if ask.Bulk > 0 {
		ints(w, ask.Bulk, ask.Last.Priority, int64(ask.Last.Since))
	}
}
