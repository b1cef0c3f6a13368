package sdks

import (
	"net/http"

	"github.com/slack-go/slack"

	"github.com/speedtrap/speedtrap"
)

// newSlack returns a client for one workspace, where allPosts limits the messages
// to all channels together. The trap needs no Limits.
func newSlack(trap *speedtrap.Trap, workspace, token string, allPosts speedtrap.Limit, opts ...slack.Option) *slack.Client {
	methods := trap.For(workspace)
	posts := methods.For("chat.postMessage", speedtrap.PerSecond(1), allPosts.Shared())
	transport := &speedtrap.Transport{
		Trap: methods,
		Routes: []speedtrap.Route{
			{Pattern: "/api/{method}", Key: speedtrap.ByPath("method")},
			{Pattern: "/api/chat.postMessage", Trap: posts, Key: channelOf},
		},
		Retries: 2,
	}
	return slack.New(token, append(opts, slack.OptionHTTPClient(&http.Client{Transport: transport}))...)
}

// channelOf reads the channel from a copy of the form.
func channelOf(req *http.Request) string {
	if req.GetBody == nil {
		return ""
	}
	body, err := req.GetBody()
	if err != nil {
		return ""
	}
	defer body.Close()
	form := req.Clone(req.Context())
	form.Body = body
	return form.PostFormValue("channel")
}
