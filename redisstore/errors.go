package redisstore

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/speedtrap/speedtrap/store"
)

// Redis 6.2 buries the code of an error inside a script in the middle of the text.
var (
	passingCodes = regexp.MustCompile(`(^|[ -])(TRYAGAIN|ASK|MOVED|LOADING|READONLY|NOSCRIPT|CLUSTERDOWN|MASTERDOWN) `)
	outageCodes  = regexp.MustCompile(`(^|[ -])(BUSY|OOM|MISCONF|NOREPLICAS|UNBLOCKED) |max number of clients`)
)

func fromRedis(err error) bool {
	_, ok := errors.AsType[redis.Error](err)
	return ok
}

// passing reports whether Redis has said to try again in a moment.
func passing(err error) bool { return fromRedis(err) && passingCodes.MatchString(err.Error()) }

// classify marks the errors that are Redis's considered answer as lasting.
func classify(err error) error {
	if fromRedis(err) {
		// Redis repeats the arguments of a command that it does not know, AUTH's too.
		if text, _, echoed := strings.Cut(err.Error(), ", with args beginning"); echoed {
			return fmt.Errorf("redis: %s (%w)", text, store.ErrLasting)
		}
	}
	switch {
	case err == nil, errors.Is(err, store.ErrLasting):
		return err
	case errors.Is(err, redis.ErrClosed), fromRedis(err) && !passing(err) && !outageCodes.MatchString(err.Error()):
		return fmt.Errorf("redis: %w (%w)", err, store.ErrLasting)
	}
	return fmt.Errorf("redis: %w", err)
}

func silence(ctx context.Context) error { return fmt.Errorf("redis: no reply: %w", context.Cause(ctx)) }
