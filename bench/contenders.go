package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	redisrate "github.com/go-redis/redis_rate/v10"
	"github.com/redis/go-redis/v9"
	"github.com/throttled/throttled/v2"
	throttledredis "github.com/throttled/throttled/v2/store/goredisstore.v9"
	ulule "github.com/ulule/limiter/v3"
	ululeredis "github.com/ulule/limiter/v3/drivers/store/redis"
	"golang.org/x/time/rate"

	"github.com/speedtrap/speedtrap"
	"github.com/speedtrap/speedtrap/memstore"
	"github.com/speedtrap/speedtrap/redisstore"
	"github.com/speedtrap/speedtrap/store"
)

// A limit allows max calls in a window. The burst is for limiters that have one.
type limit struct {
	max    int
	window time.Duration
	burst  int
}

func per(n int, window time.Duration) limit { return limit{n, window, n} }

// ample is far above any load. It is per minute because at a billion a second
// redis_rate's arithmetic rounds a call's cost to nothing.
var ample = per(1e9, time.Minute)

// A decider decides one call. It returns zero if the call is allowed, and
// otherwise how long a caller would sleep before asking again.
type decider func(ctx context.Context, key string) (wait time.Duration, err error)

// unknownWait is the mean wait after a refusal that names none.
const unknownWait = 50 * time.Millisecond

type opener func(redis.UniversalClient, trial) (decide decider, stop func(), err error)

// A contender is one way of deciding calls.
type contender struct {
	name string
	open opener
}

func (c contender) label() string { return c.name }

const (
	ours          = "speedtrap"
	usualPeer     = "redis_rate"
	ululePeer     = "ulule/limiter"
	throttledPeer = "throttled"
)

var onRedis = []contender{
	{ours, openSpeedtrap},
	{usualPeer, openRedisRate},
	{usualPeer + ", AutoPipeline", pipelined(openRedisRate)},
	{ululePeer, openUlule},
	{ululePeer + ", AutoPipeline", pipelined(openUlule)},
	{throttledPeer, openThrottled},
	{throttledPeer + ", AutoPipeline", pipelined(openThrottled)},
}

var inProcess = []contender{
	{ours + ", memstore", openMemstore},
	{"x/time/rate", openTimeRate},
}

func nothing() {}

func emptyFn(context.Context) error { return nil }

func newTrap(s store.Store, mode speedtrap.Mode, limits ...speedtrap.Limit) (*speedtrap.Trap, error) {
	return speedtrap.New(speedtrap.Config{Name: "bench", Store: s, Mode: mode, Limits: limits})
}

func view(trap *speedtrap.Trap, key string) *speedtrap.Trap {
	if key == "" {
		return trap
	}
	return trap.For(key)
}

// verdict turns speedtrap's answer into a decider's.
func verdict(err error) (time.Duration, error) {
	if ticket, ok := errors.AsType[*speedtrap.SpeedingError](err); ok {
		return ticket.WaitTime, nil
	}
	return 0, err
}

func running(trap *speedtrap.Trap) decider {
	return func(ctx context.Context, key string) (time.Duration, error) {
		return verdict(view(trap, key).Run(ctx, emptyFn))
	}
}

func openSpeedtrap(rdb redis.UniversalClient, t trial) (decider, func(), error) {
	trap, err := newTrap(redisstore.New(rdb), speedtrap.Reject, speedtrap.SlidingWindow(t.max, t.window))
	return running(trap), func() { trap.Close() }, err
}

func openMemstore(_ redis.UniversalClient, t trial) (decider, func(), error) {
	trap, err := newTrap(memstore.New(), speedtrap.Reject, speedtrap.SlidingWindow(t.max, t.window))
	return running(trap), func() { trap.Close() }, err
}

func openTimeRate(_ redis.UniversalClient, t trial) (decider, func(), error) {
	limiter := rate.NewLimiter(rate.Limit(float64(t.max)/t.window.Seconds()), t.burst)
	return func(context.Context, string) (time.Duration, error) {
		if limiter.Allow() {
			return 0, nil
		}
		return unknownWait, nil
	}, nothing, nil
}

func openRedisRate(rdb redis.UniversalClient, t trial) (decider, func(), error) {
	limiter, limit := redisrate.NewLimiter(rdb), redisrate.Limit{Rate: t.max, Period: t.window, Burst: t.burst}
	return func(ctx context.Context, key string) (time.Duration, error) {
		result, err := limiter.Allow(ctx, key, limit)
		if err != nil || result.Allowed > 0 {
			return 0, err
		}
		return max(1, result.RetryAfter), nil
	}, nothing, nil
}

func openUlule(rdb redis.UniversalClient, t trial) (decider, func(), error) {
	s, err := ululeredis.NewStore(rdb)
	if err != nil {
		return nil, nil, err
	}
	limiter := ulule.New(s, ulule.Rate{Limit: int64(t.max), Period: t.window})
	return func(ctx context.Context, key string) (time.Duration, error) {
		result, err := limiter.Get(ctx, key)
		if err != nil || !result.Reached {
			return 0, err
		}
		// Its Reset is in whole seconds, so callers poll, each at its own moment.
		return 1 + rand.N(2*unknownWait), nil
	}, nothing, nil
}

func openThrottled(rdb redis.UniversalClient, t trial) (decider, func(), error) {
	s, err := throttledredis.NewCtx(rdb, "throttled:")
	if err != nil {
		return nil, nil, err
	}
	// Its burst does not count the first call.
	quota := throttled.RateQuota{MaxRate: throttled.PerDuration(t.max, t.window), MaxBurst: t.burst - 1}
	limiter, err := throttled.NewGCRARateLimiterCtx(s, quota)
	return func(ctx context.Context, key string) (time.Duration, error) {
		limited, result, err := limiter.RateLimitCtx(ctx, key, 1)
		if err != nil || !limited {
			return 0, err
		}
		return max(1, result.RetryAfter), nil
	}, nothing, err
}

// pipelined opens a limiter over go-redis's auto-pipeliner, which closes with
// its client.
func pipelined(open opener) opener {
	return func(rdb redis.UniversalClient, t trial) (decider, func(), error) {
		pipeliner, err := rdb.AutoPipeline()
		if err != nil {
			return nil, nil, err
		}
		return open(pipeliner, t)
	}
}
