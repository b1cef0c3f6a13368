package speedtrap

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/speedtrap/speedtrap/store"
)

// An Option describes one call. It can be given to the call, put in its context
// with [WithOptions], or set in [Config.Defaults], in falling order of precedence.
type Option struct {
	kind optionKind
	text string
	n    int64
	f    float64
}

// Format prints no more than the type, as a [Key] may be a credential.
func (Option) Format(f fmt.State, _ rune) { fmt.Fprint(f, "speedtrap.Option") }

type optionKind uint8

const (
	optCost optionKind = iota + 1
	optUnits
	optKey
	optMaxWait
	optPriority
	optHeadroom
	optUse
)

// Cost makes the call count as n calls. The default is 1.
func Cost(n int) Option { return Option{kind: optCost, n: int64(n)} }

// Units says how much the call uses of a unit that a limit counts (see
// [Limit.Of]). An estimate can be corrected with [Settle].
//
// Leaving out a unit that a limit counts is an error. So is naming one that
// none counts, unless it comes from the context, which other traps may share.
func Units(unit string, n int) Option { return Option{kind: optUnits, text: unit, n: int64(n)} }

// Key counts the call under key, as [Trap.For] does. Several keys nest.
func Key(key string) Option { return Option{kind: optKey, text: key} }

// MaxWait lets the call queue for up to d, in Reject and Queue mode alike. With
// 0 it is rejected if it does not fit.
func MaxWait(d time.Duration) Option { return Option{kind: optMaxWait, n: int64(d)} }

// Priority puts the call ahead of all waiters with a lower one. The default is
// 0, and the range is a million either way.
func Priority(n int) Option { return Option{kind: optPriority, n: int64(n)} }

// Headroom admits the call only if that fraction of each limit stays free, so
// that batch work leaves room for other calls. Give such work a lower
// [Priority] too: nobody overtakes a waiter of equal priority.
func Headroom(fraction float64) Option { return Option{kind: optHeadroom, f: fraction} }

// Arrived charges the call at admission, as suits a request that your own
// server has received.
func Arrived() Option { return Option{kind: optUse, n: int64(store.Arrived)} }

type optionsKey struct{}

// WithOptions returns a context whose calls have opts, after any that ctx has.
// It is how options pass through an SDK to a [Transport].
func WithOptions(ctx context.Context, opts ...Option) context.Context {
	all := slices.Concat(optionsFrom(ctx), opts)
	return context.WithValue(ctx, optionsKey{}, &all)
}

func optionsFrom(ctx context.Context) []Option {
	if opts, ok := ctx.Value(optionsKey{}).(*[]Option); ok {
		return *opts
	}
	return nil
}
