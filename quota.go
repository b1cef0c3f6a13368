package speedtrap

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/speedtrap/speedtrap/store"
)

// Unlimited is a quota that is never spent. The key still obeys its other limits.
const Unlimited = math.MaxInt

// quotaBatch is how many balances are written within one store timeout.
const quotaBatch = 256

// SetQuota sets the balance of t's key to n, from 0 to a trillion, or [Unlimited].
//
// If the trap has more than one [Quota] limit, which names the one that is meant,
// here and in the other quota methods.
func (t *Trap) SetQuota(ctx context.Context, n int, which ...Limit) error {
	b, err := t.balance(n, which)
	if err != nil {
		return err
	}
	return t.setBalances(ctx, b)
}

// SetQuotas sets the balance of t.For(key) for each key. If the store fails,
// some may have been set; repeating the call sets them all.
func (t *Trap) SetQuotas(ctx context.Context, quotas map[string]int, which ...Limit) error {
	balances := make([]store.Balance, 0, len(quotas))
	for key, n := range quotas {
		b, err := t.For(key).balance(n, which)
		if err != nil {
			return err
		}
		balances = append(balances, b)
	}
	return t.setBalances(ctx, balances...)
}

// RemoveQuota removes the balance of t's key, whose calls then get [ErrNoQuota].
func (t *Trap) RemoveQuota(ctx context.Context, which ...Limit) error {
	b, err := t.balance(0, which)
	if err != nil {
		return err
	}
	b.Amount = store.NoQuota
	return t.setBalances(ctx, b)
}

// Quota returns the balance of t's key, [Unlimited], or [ErrNoQuota].
func (t *Trap) Quota(ctx context.Context, which ...Limit) (int, error) {
	key, p, err := t.quotaSubject()
	if err != nil {
		return 0, err
	}
	i, err := p.quotaIndex(which)
	if err != nil {
		return 0, err
	}
	r, err := t.engine.look(ctx, key, p)
	if err != nil {
		return 0, err
	}
	if r.Usage[i].Left == store.NoQuota {
		return 0, ErrNoQuota
	}
	return balance(r.Usage[i].Left), nil
}

// quotaSubject returns the key whose quota t's calls use: t's, and any from
// Config.Defaults.
func (t *Trap) quotaSubject() (keyPath, *policy, error) {
	p := t.newPlan()
	if p.policy == nil || t.err != nil {
		return keyPath{}, nil, p.err
	}
	return p.key, p.policy, nil
}

// balance converts what a store says is left.
func balance(left int64) int {
	if left == store.Unlimited {
		return Unlimited
	}
	return int(max(0, left))
}

func (t *Trap) balance(n int, which []Limit) (store.Balance, error) {
	key, p, err := t.quotaSubject()
	if err != nil {
		return store.Balance{}, err
	}
	i, err := p.quotaIndex(which)
	if err != nil {
		return store.Balance{}, err
	}
	b := store.Balance{Key: key.hashed(t.engine.Name), Limit: p.rules[i], Amount: int64(n), Pooled: p.pooled}
	if n == Unlimited {
		b.Amount = store.Unlimited
	} else if !isAmount(n, 0) {
		return b, fmt.Errorf("speedtrap: the quota is %d; want 0 to a trillion, or Unlimited", n)
	}
	return b, nil
}

func (p *policy) quotaIndex(which []Limit) (int, error) {
	matches := func(l Limit) bool { return l.kind == store.Quota && (len(which) == 0 || l == which[0]) }
	switch i := slices.IndexFunc(p.limits, matches); {
	case len(which) > 1:
		return 0, errors.New("speedtrap: name one quota at a time")
	case i < 0 && len(which) == 1:
		return 0, fmt.Errorf("speedtrap: %v is not a Quota limit of the trap", which[0])
	case i < 0:
		return 0, errors.New("speedtrap: the trap has no Quota limit")
	case slices.ContainsFunc(p.limits[i+1:], matches):
		return 0, errors.New("speedtrap: the trap has several Quota limits; name one")
	default:
		return i, nil
	}
}

func (t *Trap) setBalances(ctx context.Context, balances ...store.Balance) error {
	e := t.engine
	for batch := range slices.Chunk(balances, quotaBatch) {
		if err := e.withStore(ctx, func(ctx context.Context) error { return e.Store.SetQuotas(ctx, batch) }); err != nil {
			return err
		}
	}
	return nil
}
