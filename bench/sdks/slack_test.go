package sdks

import (
	"context"
	"net/http"
	"net/url"
	"sync"
	"testing"
	"time"

	"github.com/slack-go/slack"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/speedtrap/speedtrap"
)

func (m *mock) slack(trap *speedtrap.Trap, workspace string, allPosts speedtrap.Limit) *slack.Client {
	return newSlack(trap, workspace, "token-"+workspace, allPosts, slack.OptionAPIURL(m.url+"/api/"))
}

func post(ctx context.Context, client *slack.Client, channel string) error {
	_, _, err := client.PostMessageContext(ctx, channel, slack.MsgOptionText("Hello", false))
	return err
}

func (c call) field(name string) string {
	form, _ := url.ParseQuery(c.body)
	return form.Get(name)
}

func TestSlackChannelAndWorkspaceLimitsApplyTogether(t *testing.T) {
	t.Parallel()
	const perWorkspace = 3
	api := newMock(t, func(w http.ResponseWriter, c call, earlier []call) {
		recent := func(e call) bool { return c.at.Sub(e.at) < time.Second }
		assert.Less(t, count(earlier, recent), perWorkspace)
		assert.Zero(t, count(earlier, func(e call) bool { return recent(e) && e.field("channel") == c.field("channel") }))
		assert.Equal(t, "Hello", c.field("text"))
		reply(w, http.StatusOK, `{"ok": true}`)
	})
	a, b := twoProcesses(t)
	var posting sync.WaitGroup
	for _, trap := range []*speedtrap.Trap{a, b} {
		client := api.slack(trap, "T1", speedtrap.PerSecond(perWorkspace))
		for _, channel := range []string{"C1", "C1", "C2", "C3", "C4"} {
			posting.Go(func() { assert.NoError(t, post(t.Context(), client, channel)) })
		}
	}
	posting.Wait()
	assert.Len(t, api.calls(), 10)
}

func TestSlackSpentWorkspaceHoldsUpOnlyItsPosts(t *testing.T) {
	t.Parallel()
	api := newMock(t, func(w http.ResponseWriter, _ call, _ []call) { reply(w, http.StatusOK, `{"ok": true}`) })
	a, b := twoProcesses(t)
	client := func(trap *speedtrap.Trap, workspace string) *slack.Client {
		return api.slack(trap, workspace, speedtrap.PerHour(2))
	}
	require.NoError(t, post(impatient(t), client(a, "T1"), "C1"))
	atOnce := speedtrap.WithOptions(t.Context(), speedtrap.MaxWait(0))
	require.NoError(t, post(atOnce, client(b, "T1"), "C2"), "one channel does not hold up another")

	requireSpeeding(t, post(impatient(t), client(a, "T1"), "C3"), speedtrap.ReasonLimit)
	assert.NoError(t, post(impatient(t), client(a, "T2"), "C1"))
	_, err := client(a, "T1").AuthTestContext(impatient(t))
	assert.NoError(t, err)
}

func TestSlackRefusalPausesOneMethod(t *testing.T) {
	t.Parallel()
	api := newMock(t, func(w http.ResponseWriter, c call, _ []call) {
		if c.path == "/api/users.info" {
			w.Header().Set("Retry-After", "60")
			w.WriteHeader(http.StatusTooManyRequests)
			return
		}
		reply(w, http.StatusOK, `{"ok": true}`)
	})
	a, b := twoProcesses(t)
	_, err := api.slack(a, "T1", speedtrap.PerSecond(5)).GetUserInfoContext(impatient(t), "U1")
	var refusal *slack.RateLimitedError
	require.ErrorAs(t, err, &refusal, "the retry could not wait that long")

	other := api.slack(b, "T1", speedtrap.PerSecond(5))
	_, err = other.GetUserInfoContext(impatient(t), "U1")
	requireSpeeding(t, err, speedtrap.ReasonPause)
	_, err = other.AuthTestContext(impatient(t))
	assert.NoError(t, err)
}
