package otelspeedtrap

import (
	"context"
	"errors"

	"github.com/speedtrap/speedtrap"
)

var outcomes = []struct {
	err  error
	name string
}{
	{nil, "admitted"},
	{speedtrap.ErrSpeeding, "speeding"},
	{speedtrap.ErrStopped, "stopped"},
	{speedtrap.ErrNoQuota, "no_quota"},
	{speedtrap.ErrQuotaSpent, "quota_spent"},
	{speedtrap.ErrCostTooHigh, "cost_too_high"},
	{speedtrap.ErrStoreUnavailable, "store_unavailable"}, // its cause may be a context's error
	{speedtrap.ErrClosed, "closed"},
	{context.Canceled, "cancelled"},
	{context.DeadlineExceeded, "cancelled"},
}

// outcome names a decision's error, from a fixed set.
func outcome(err error) string {
	if ticket, ok := errors.AsType[*speedtrap.SpeedingError](err); ok && ticket.Reason == speedtrap.ReasonQueueFull {
		return "queue_full"
	}
	for _, o := range outcomes {
		if errors.Is(err, o.err) {
			return o.name
		}
	}
	return "invalid"
}
