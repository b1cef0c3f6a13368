package sdks

import (
	"context"
	"net/http"
	"time"

	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"

	"github.com/speedtrap/speedtrap"
)

// openAILimits are those of each model.
var openAILimits = []speedtrap.Limit{speedtrap.PerMinute(500), speedtrap.PerMinute(30_000).Of("tokens")}

func newOpenAI(trap *speedtrap.Trap, opts ...option.RequestOption) openai.Client {
	transport := &speedtrap.Transport{Trap: trap, Timeout: 10 * time.Minute}
	return openai.NewClient(append(opts, option.WithHTTPClient(&http.Client{Transport: transport}))...)
}

// chat holds an estimate of the tokens, and then settles what was used.
func chat(ctx context.Context, trap *speedtrap.Trap, client openai.Client, params openai.ChatCompletionNewParams, estimate int) (*openai.ChatCompletion, error) {
	return speedtrap.Do(ctx, trap.For(params.Model), func(ctx context.Context) (*openai.ChatCompletion, error) {
		answer, err := client.Chat.Completions.New(ctx, params)
		if err != nil {
			return nil, err
		}
		return answer, speedtrap.Settle(ctx, "tokens", int(answer.Usage.TotalTokens))
	}, speedtrap.Units("tokens", estimate))
}
