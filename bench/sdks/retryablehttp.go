package sdks

import (
	"context"
	"errors"
	"net/http"

	"github.com/hashicorp/go-retryablehttp"

	"github.com/speedtrap/speedtrap"
)

func newRetryable(trap *speedtrap.Trap) *retryablehttp.Client {
	client := retryablehttp.NewClient()
	client.HTTPClient.Transport = &speedtrap.Transport{Trap: trap, Base: client.HTTPClient.Transport}
	client.ErrorHandler = retryablehttp.PassthroughErrorHandler
	client.CheckRetry = func(ctx context.Context, resp *http.Response, err error) (bool, error) {
		if errors.Is(err, speedtrap.ErrSpeeding) {
			return false, nil // the trap has already waited as long as it may
		}
		return retryablehttp.DefaultRetryPolicy(ctx, resp, err)
	}
	return client
}
