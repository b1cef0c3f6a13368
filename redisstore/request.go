package redisstore

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"math"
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
	var shape strings.Builder
	limits := make([]byte, 0, 64*len(req.Limits))
	for _, l := range req.Limits {
		shape.WriteString(l.ID())
		shape.WriteByte('\n')
		limits = appendLimit(limits, l)
	}
	buf := bytes.NewBuffer(make([]byte, 0, 256+len(limits)))
	w := &writer{Encoder: msgpack.GetEncoder()}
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

// appendLimit packs l as doubles.
func appendLimit(b []byte, l store.Limit) []byte {
	var shared int64
	if l.Shared {
		shared = 1
	}
	z := l.Zone
	for _, n := range [...]int64{int64(l.Kind), shared, int64(l.Window), l.Max, l.Refill, int64(z.Before), int64(z.Change), int64(z.After)} {
		b = binary.LittleEndian.AppendUint64(b, math.Float64bits(float64(n)))
	}
	return b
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
