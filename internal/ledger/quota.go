package ledger

import (
	"context"

	"github.com/speedtrap/speedtrap/store"
)

type quotaID struct {
	key   store.Key
	limit string
}

// A quota is paid at admission and repaid on release, so that it stays right
// when the record of a dead holder expires.
type quota struct {
	balance int64
	setAt   micros
}

// SetQuotas implements [store.Store].
func (s *Store) SetQuotas(_ context.Context, balances []store.Balance) error {
	for _, b := range balances {
		id := quotaID{b.Key, b.Limit.ID()}
		if b.Limit.Shared {
			id.key = b.Key.Parent()
		}
		s.update(b.Key.Trap, func(now micros) []store.Event {
			if b.Amount == store.NoQuota {
				s.quotas.Delete(id)
			} else {
				s.quotas.Set(id, &quota{balance: b.Amount, setAt: now})
			}
			return nil
		})
	}
	return nil
}

// pay takes n, which may be negative, from the balance.
func (q *quota) pay(n int64) {
	if q != nil && q.balance != store.Unlimited {
		q.balance -= n
	}
}

func (q *quota) left() int64 {
	if q == nil {
		return store.NoQuota
	}
	return max(0, q.balance)
}
