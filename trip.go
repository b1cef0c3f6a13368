package speedtrap

import (
	"context"
	"io"
	"net/http"
	"net/http/httptrace"
	"sync"

	"github.com/speedtrap/speedtrap/internal/headers"
	"github.com/speedtrap/speedtrap/store"
)

// retryPatience bounds a retry's wait on a trap that does not queue.
const retryPatience = 60 * second

// A trip is one attempt of a Transport.
type trip struct {
	*call
	run    *call // whose concurrency slot it shares, if not its own call's
	cancel context.CancelFunc
	once   sync.Once
	hooks  httptrace.ClientTrace

	// Guarded by lane.mu.
	dialed, connected, finished bool
}

// startTrip admits an attempt, or takes over the hold of the Run around it.
func (e *engine) startTrip(ctx context.Context, p *plan, retry bool) (*trip, error) {
	run := enclosing(ctx, func(c *call) bool { return c.engine == e })
	var shared *call
	if run != nil {
		var first bool
		if first, shared = run.join(); first {
			return &trip{call: run}, nil
		}
		p = run.plan
	}
	if (run != nil || retry) && p.err == nil {
		p = p.clone()
		p.sequel = true
		if shared != nil && p.policy.slots {
			// Calls that wait for the slot must not hold up the call that has it.
			p.sharesSlot, p.priority, p.cost = true, maxPriority+1, p.policy.only(ratePart|learnedPart, p.cost)
		}
		if retry && p.maxWait == 0 {
			p.maxWait = e.patience(retryPatience)
		}
	}
	t := &trip{run: shared}
	defer func() {
		if t.call == nil {
			t.run.leaveSlot()
		}
	}()
	c, err := e.admit(ctx, p, viaTransport)
	if err != nil {
		return nil, err
	}
	if t.call = c; run != nil {
		run.latest.Store(c)
	}
	return t, nil
}

// join makes a round trip part of the Run c. The first one, if c is still held,
// takes over the hold. Otherwise it returns c if there is a slot to share.
func (c *call) join() (first bool, shared *call) {
	first = c.latest.CompareAndSwap(nil, c)
	l := c.lane
	if l == nil {
		return first, nil // it was let off, and has had its warning
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if c.slotUsers == 0 {
		return false, nil
	}
	c.slotUsers++
	if first && c.lagging && c.engine.now() < c.at {
		c.sending = true
		l.unlagLocked(c)
		return true, nil
	}
	if !c.sending {
		l.probe.endedLocked(l, c, false) // the round trip can be the probe instead
	}
	if first && l.policy.quota { // and pays in its place
		cost := l.policy.quotaOf(c.cost, -1)
		cost.Add(c.cost)
		l.recostLocked(c, cost)
	}
	return false, c
}

func (c *call) leaveSlot() {
	if c == nil || c.lane == nil {
		return
	}
	c.lane.mu.Lock()
	f := c.lane.leaveSlotLocked(c, c.engine.now())
	c.lane.mu.Unlock()
	c.engine.settled(context.Background(), f)
}

// locked calls f under the lane's lock while the attempt is under way. The hooks
// of httptrace can come at any time, and on other goroutines.
func (t *trip) locked(f func(l *lane)) {
	if l := t.lane; l != nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		if !t.finished {
			f(l)
		}
	}
}

// trace returns a context that tells the trip how far its request has got.
func (t *trip) trace(ctx context.Context) context.Context {
	t.hooks = httptrace.ClientTrace{GetConn: t.getConn, GotConn: t.gotConn, WroteRequest: t.wroteRequest}
	return httptrace.WithClientTrace(ctx, &t.hooks)
}

// getConn comes again when net/http resends a request whose connection broke.
// The API may have counted the earlier write, and will count this one later.
func (t *trip) getConn(string) {
	t.locked(func(l *lane) {
		t.dialed = true
		if t.lagging {
			l.countedLocked(t.call, ratePart, t.engine.now())
		}
		if t.connected && t.held&ratePart == 0 && t.plan.use == store.Hold {
			l.holdAgainLocked(t.call)
		}
	})
}

func (l *lane) holdAgainLocked(c *call) {
	l.held.Add(l.policy.only(ratePart, c.cost))
	c.held |= ratePart
	if l.policy.quota { // which pays for a call once
		l.main.charge(l, l.policy.quotaOf(c.cost, -1), ratePart, l.engine.now())
	}
	l.syncLocked()
}

func (t *trip) gotConn(httptrace.GotConnInfo) { t.locked(func(*lane) { t.connected = true }) }

func (t *trip) wroteRequest(httptrace.WroteRequestInfo) {
	t.locked(func(l *lane) {
		if t.connected = true; t.held&ratePart != 0 {
			l.lagLocked(t.call, lagFromWrite, t.engine.now())
		}
	})
}

// answered ends the holds that last until the response headers, which came at at.
func (t *trip) answered(budgets []headers.Budget, status int, at micros) {
	t.locked(func(l *lane) {
		t.finished = true
		l.learnLocked(t.call, budgets, status, at)
		l.countedLocked(t.call, ratePart|learnedPart, at)
		l.probe.endedLocked(l, t.call, true)
		l.reportLocked(at)
	})
}

// failed ends an attempt that got no response. Only one that never had a
// connection has surely not been sent.
func (t *trip) failed() {
	t.locked(func(l *lane) {
		t.finished = true
		now := t.engine.now()
		if t.dialed && !t.connected {
			l.recostLocked(t.call, l.policy.only(slotPart, t.cost))
			l.releaseLocked(t.call, ratePart|learnedPart)
			l.syncLocked()
		} else {
			l.unansweredLocked(t.call, now)
			l.reportLocked(now)
		}
		l.probe.endedLocked(l, t.call, false)
	})
}

// over ends the attempt's use of its concurrency slot.
func (t *trip) over() {
	t.once.Do(func() {
		if t.cancel != nil {
			t.cancel()
		}
		t.leaveSlot()
		t.run.leaveSlot()
	})
}

// overWith ends the attempt when the response's body does, if that matters.
func (t *trip) overWith(req *http.Request, resp *http.Response) {
	slots := t.plan.policy != nil && t.plan.policy.slots
	empty := resp.Body == nil || resp.Body == http.NoBody || req.Method == http.MethodHead ||
		resp.StatusCode == http.StatusNoContent || resp.StatusCode == http.StatusNotModified
	w, writable := resp.Body.(io.Writer)
	switch {
	case empty || !slots && t.cancel == nil:
		t.over()
	case writable && resp.StatusCode == http.StatusSwitchingProtocols:
		// The connection outlives the request's context.
		resp.Body = upgradedBody{&body{resp.Body, t, func() bool { return false }}, w}
	default:
		// A body that is dropped unread ends with that context.
		resp.Body = &body{resp.Body, t, context.AfterFunc(req.Context(), t.over)}
	}
}

type body struct {
	io.ReadCloser
	trip *trip
	stop func() bool
}

type upgradedBody struct {
	*body
	io.Writer
}

func (b *body) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err != nil {
		b.end()
	}
	return n, err
}

func (b *body) Close() error {
	defer b.end()
	return b.ReadCloser.Close()
}

func (b *body) end() {
	b.stop()
	b.trip.over()
}
