package speedtrap

import (
	"errors"
	"fmt"
	"time"

	"github.com/speedtrap/speedtrap/store"
)

// A Limit is one rule that calls must keep to. Amounts are 1 to a trillion, and
// windows at most 400 days.
//
// Usage belongs to a limit's kind, unit, sharing and window. Changing its
// amount keeps the usage so far; changing anything else starts a new count.
type Limit struct {
	kind        store.Kind
	max, refill int
	window      time.Duration
	unit        string
	hasUnit     bool
	shared      bool
	aligned     bool
	zone        *time.Location
}

// SlidingWindow allows no more than max in any span of window. It is also safe
// against an API that counts in fixed windows of that size.
//
// A call's cost is held until the API has surely counted it, so about
// window / (window + min(latency, MaxLag)) of the limit is usable. For a short
// window on a slow API, a smaller [Config.MaxLag] wins some of it back.
func SlidingWindow(max int, window time.Duration) Limit {
	return Limit{kind: store.Sliding, max: max, window: window}
}

// PerSecond is a [SlidingWindow] of one second.
func PerSecond(n int) Limit { return SlidingWindow(n, time.Second) }

// PerMinute is a [SlidingWindow] of one minute.
func PerMinute(n int) Limit { return SlidingWindow(n, time.Minute) }

// PerHour is a [SlidingWindow] of one hour.
func PerHour(n int) Limit { return SlidingWindow(n, time.Hour) }

// FixedWindow allows max in a window that starts at first use. The API does not
// share that timer, so to be sure of no refusal use [Limit.Aligned] or a
// [SlidingWindow].
func FixedWindow(max int, window time.Duration) Limit {
	return Limit{kind: store.Fixed, max: max, window: window}
}

// TokenBucket starts with size and regains refill, smoothly, in each span of
// every. It also serves as a leaky bucket.
//
// Tokens do not refill while a call holds them, so a bucket that is small
// beside the calls in flight runs well below its rate. Use the API's whole
// burst as size, or a smaller [Config.MaxLag].
func TokenBucket(size, refill int, every time.Duration) Limit {
	return Limit{kind: store.Bucket, max: size, refill: refill, window: every}
}

// RefillWhenEmpty starts with size, and is whole again once after has passed
// since it ran out, could not cover a call, or was last used. The API does not
// share that timer.
func RefillWhenEmpty(size int, after time.Duration) Limit {
	return Limit{kind: store.Refill, max: size, window: after}
}

// MinInterval keeps calls at least d apart, whatever their cost.
//
// The interval runs from when the API has surely counted the last call, so
// calls are d + min(latency, MaxLag) apart. If d is small beside that, use a
// smaller [Config.MaxLag] or a [TokenBucket].
func MinInterval(d time.Duration) Limit { return Limit{kind: store.Interval, max: 1, window: d} }

// Concurrency allows n calls in flight, whatever their cost. Through a
// [Transport], a call lasts until its response body ends or is closed.
func Concurrency(n int) Limit { return Limit{kind: store.Concurrency, max: n} }

// Quota takes each call's cost from a balance that never expires, and that only
// [Trap.SetQuota] tops up.
func Quota() Limit { return Limit{kind: store.Quota} }

// Of makes the limit count a unit, such as "tokens", instead of calls. Each
// call states its amount with [Units].
func (l Limit) Of(unit string) Limit {
	l.unit, l.hasUnit = unit, true
	return l
}

// Shared counts the limit at the key's parent: once for a key and its siblings.
//
// On Redis Cluster, a first-level key with any shared limit lives in the trap's
// own slot. Adding the first or removing the last one starts its counts afresh,
// and its quota must be set again.
func (l Limit) Shared() Limit {
	l.shared = true
	return l
}

// Aligned starts a [FixedWindow] on the clock of loc: on the minute, or at
// midnight. The window must divide a day. It reopens MaxLag late, in case the
// API's clock is behind.
func (l Limit) Aligned(loc *time.Location) Limit {
	l.aligned, l.zone = true, loc
	return l
}

// Kind returns which arithmetic l uses.
func (l Limit) Kind() store.Kind {
	if l.aligned {
		return store.Aligned
	}
	return l.kind
}

// String returns the call that makes l.
func (l Limit) String() string {
	var s string
	switch l.kind {
	case store.Sliding:
		s = fmt.Sprintf("SlidingWindow(%d, %v)", l.max, l.window)
	case store.Fixed:
		s = fmt.Sprintf("FixedWindow(%d, %v)", l.max, l.window)
	case store.Bucket:
		s = fmt.Sprintf("TokenBucket(%d, %d, %v)", l.max, l.refill, l.window)
	case store.Refill:
		s = fmt.Sprintf("RefillWhenEmpty(%d, %v)", l.max, l.window)
	case store.Interval:
		s = fmt.Sprintf("MinInterval(%v)", l.window)
	case store.Concurrency:
		s = fmt.Sprintf("Concurrency(%d)", l.max)
	case store.Quota:
		s = "Quota()"
	default:
		s = "Limit{}"
	}
	if l.aligned {
		s += fmt.Sprintf(".Aligned(%v)", l.zone)
	}
	if l.hasUnit {
		s += fmt.Sprintf(".Of(%.70q)", l.unit)
	}
	if l.shared {
		s += ".Shared()"
	}
	return s
}

// Validate returns what is wrong with l, if anything. [New] does this too.
func (l Limit) Validate() error {
	timed := l.kind != store.Concurrency && l.kind != store.Quota
	switch {
	case l.kind == 0:
		return errors.New("a limit must come from a constructor such as PerSecond")
	case l.kind != store.Quota && !isAmount(l.max, 1), l.kind == store.Bucket && !isAmount(l.refill, 1):
		return errors.New("an amount must be 1 to a trillion")
	case timed && (l.window < time.Microsecond || l.window > maxWindow):
		return errors.New("a window must be 1µs to 400 days")
	case l.kind == store.Bucket && l.fillTime() > float64(maxWindow):
		return errors.New("a bucket must fill within 400 days")
	case l.hasUnit && !printable(l.unit, maxUnitLen):
		return errors.New("a unit must be printable text of 1 to 64 bytes")
	case l.hasUnit && l.kind == store.Interval:
		return errors.New("MinInterval counts calls, not a unit")
	case l.aligned && l.kind != store.Fixed:
		return errors.New("only a FixedWindow can be aligned")
	case l.aligned && l.zone == nil:
		return errors.New("the location is nil")
	case l.aligned && 24*time.Hour%l.window != 0:
		return errors.New("an aligned window must divide a day")
	}
	return nil
}

func isAmount(n int, least int64) bool { return int64(n) >= least && int64(n) <= store.MaxAmount }

// fillTime is the nanoseconds that an empty bucket takes to fill.
func (l Limit) fillTime() float64 { return float64(l.max) / float64(l.refill) * float64(l.window) }

// memory is how long a charge counts, or 0 if time plays no part.
func (l Limit) memory() micros {
	if l.kind == store.Bucket {
		return max(1, store.Span(time.Duration(l.fillTime())))
	}
	return store.Span(l.window)
}

// rule is l as a store takes it, but for the zone, which depends on the date.
func (l Limit) rule() store.Limit {
	return store.Limit{
		Kind: l.Kind(), Unit: l.unit, Shared: l.shared,
		Window: store.Span(l.window), Max: int64(l.max), Refill: int64(l.refill),
	}
}

// zoneAt describes loc around now. It starts an hour back, so that a store whose
// clock is behind still gets both sides of a change of offset.
func zoneAt(loc *time.Location, now time.Time) store.Zone {
	offset := func(t time.Time) micros {
		_, seconds := t.Zone()
		return micros(seconds) * second
	}
	t := now.Add(-time.Hour).In(loc)
	if _, change := t.ZoneBounds(); !change.IsZero() {
		return store.Zone{Before: offset(t), Change: micros(change.UnixMicro()), After: offset(change)}
	}
	return store.Zone{Before: offset(t), Change: store.Forever}
}
