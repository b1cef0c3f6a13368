package fleet

import (
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/speedtrap/speedtrap"
	"github.com/speedtrap/speedtrap/internal/apitest"
)

// slack is what a busy machine may add to a delay of one lease. It is less than
// a second lease.
const slack = 3 * time.Second

func serve(t *testing.T, handler http.HandlerFunc) (url string) {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

func TestKilledWhileWaiting(t *testing.T) {
	t.Parallel()
	api := sliding(t, StrictAPI)
	job := newJob(t, sliding(t, StrictAPI).URL)
	job.Rate.Max = 1 // The victim's callers would take most of a minute.
	trap := join(t, job)

	victim := start(t, 1, job)
	awaitStatus(t, trap, "the victim to queue", func(s speedtrap.Status) bool { return s.Waiting == Callers })
	job.URL, job.Callers = api.URL, 1
	start(t, 1, job)
	awaitStatus(t, trap, "the survivor to queue", func(s speedtrap.Status) bool { return s.Waiting > Callers })
	require.Empty(t, api.Arrivals(), "the survivor is last in the queue")

	victim.Workers[0].Kill()
	killed := time.Now()
	assert.Less(t, awaitArrivals(t, api, 1)[0].At.Sub(killed), defaultLease+job.Rate.Window+slack)
}

func TestKilledWhileHoldingSlots(t *testing.T) {
	t.Parallel()
	var inFlight atomic.Int32
	job := newJob(t, serve(t, func(_ http.ResponseWriter, req *http.Request) {
		inFlight.Add(1)
		<-req.Context().Done()
	}))
	job.Rate, job.InFlight = Rate{}, 2

	victim := start(t, 1, job)
	require.NoError(t, await("the victim to take the slots", func() bool { return inFlight.Load() >= 2 }))
	api := sliding(t, StrictAPI)
	job.URL = api.URL
	start(t, 1, job)
	time.Sleep(defaultLease + time.Second)
	require.Empty(t, api.Arrivals(), "a live process keeps its slots past a lease")
	require.EqualValues(t, 2, inFlight.Load())

	victim.Workers[0].Kill()
	killed := time.Now()
	assert.Less(t, awaitArrivals(t, api, 1)[0].At.Sub(killed), defaultLease+slack)
}

func TestKilledWhileProbing(t *testing.T) {
	t.Parallel()
	var calls atomic.Int32
	job := newJob(t, serve(t, func(w http.ResponseWriter, req *http.Request) {
		if calls.Add(1) > 1 {
			<-req.Context().Done()
			return
		}
		w.Header().Set("Retry-After", "1")
		w.WriteHeader(http.StatusTooManyRequests)
	}))
	job.Callers = 1

	began := time.Now()
	victim := start(t, 1, job)
	require.NoError(t, await("the victim's probe", func() bool { return calls.Load() > 1 }))
	victim.Workers[0].Kill()
	killed := time.Now()

	config := StrictAPI
	config.Latency = 500 * time.Millisecond
	api := sliding(t, config)
	job.URL, job.Callers = api.URL, 5
	start(t, 2, job)
	arrivals := awaitArrivals(t, api, 10)
	assert.Greater(t, arrivals[0].At.Sub(began), defaultLease, "nobody probes during the victim's term")
	assert.Less(t, arrivals[0].At.Sub(killed), defaultLease+slack)
	assert.GreaterOrEqual(t, arrivals[1].At.Sub(arrivals[0].At), config.Latency, "the rest wait for the new probe's answer")
}

func TestFrozenProcessSpendsNoStalePermits(t *testing.T) {
	t.Parallel()
	const limit, window = 1_000_000, 2 * time.Second
	api := sliding(t, apitest.Config{Max: limit, Window: window, MaxLag: apitest.None, Latency: apitest.None})
	job := newJob(t, api.URL)
	job.Callers, job.Rate, job.Lease = 4, Rate{Max: limit, Window: window}, 2*time.Second
	trap := join(t, job)

	worker := start(t, 1, job).Workers[0]
	require.NoError(t, await("the worker to freeze with permits held ahead", func() bool {
		require.NoError(t, worker.Thaw())
		time.Sleep(300 * time.Millisecond)
		require.NoError(t, worker.Freeze())
		status, err := trap.Status(t.Context())
		return err == nil && status.Limits[0].Held > 10*job.Callers
	}))
	awaitStatus(t, trap, "its permits to lapse and age out", func(s speedtrap.Status) bool { return s.Limits[0].Left == limit })

	taken := time.Now()
	_, err := trap.Take(t.Context(), speedtrap.Cost(limit))
	require.NoError(t, err)
	require.NoError(t, worker.Thaw())
	arrivals := awaitArrivals(t, api, len(api.Arrivals())+100)
	// A call that was admitted just before the freeze is beyond recall.
	assert.LessOrEqual(t, between(arrivals, taken, taken.Add(window)), job.Callers, "calls while another had the whole limit")
}
