package redisstore

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v4"
)

const (
	// With two pipelines out, Redis works on one while Go works on the other.
	maxPipelines = 2
	maxPipeline  = 256
)

// A pipeline is one round trip.
type pipeline struct {
	cancel context.CancelFunc
	wanted int // jobs whose callers are still waiting; guarded by batcher.mu
}

// A batcher sends the jobs that are waiting at one moment in one pipeline. A
// lone job goes at once, and callers can leave while Redis hangs.
type batcher struct {
	send func(context.Context, []*job)

	mu      sync.Mutex // guards the rest
	queue   []*job     // at most the jobs of callers that are waiting
	workers int        // not counting those whose pipeline nobody waits for
}

// run runs the jobs, which must be safe to repeat, and returns the first error.
// It retries while Redis itself says to: a slot is moving, a replica is being
// promoted, data is loading.
func (b *batcher) run(ctx context.Context, jobs ...*job) error {
	var pause backoff.BackOff
	for {
		if err := b.try(ctx, jobs); err != nil {
			return err
		}
		var again []*job
		for _, j := range jobs {
			switch {
			case j.err == nil:
			case passing(j.err):
				again = append(again, j)
			default:
				return classify(j.err)
			}
		}
		if again == nil {
			return nil
		}
		if pause == nil {
			pause = newBackOff(2*time.Millisecond, 50*time.Millisecond)
		}
		if jobs = again; !sleep(ctx, pause.NextBackOff()) {
			return classify(jobs[0].err)
		}
	}
}

func (b *batcher) try(ctx context.Context, jobs []*job) error {
	b.mu.Lock()
	for _, j := range jobs {
		j.done, j.pipeline = make(chan struct{}), nil
	}
	b.queue = append(b.queue, jobs...)
	b.hireLocked()
	b.mu.Unlock()

	for i, j := range jobs {
		select {
		case <-j.done:
		case <-ctx.Done():
			b.abandon(jobs[i:])
			return silence(ctx)
		}
	}
	return nil
}

func (b *batcher) hireLocked() {
	if len(b.queue) > 0 && b.workers < maxPipelines {
		b.workers++
		go b.work()
	}
}

// abandon withdraws jobs. A worker that nobody waits for may be stuck on a dead
// connection until go-redis times out, so it is replaced.
func (b *batcher) abandon(jobs []*job) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, j := range jobs {
		p := j.pipeline
		if p == nil {
			i := slices.Index(b.queue, j)
			b.queue = slices.Delete(b.queue, i, i+1)
		} else if p.wanted--; p.wanted == 0 {
			p.cancel()
			b.workers--
		}
	}
	b.hireLocked()
}

// work sends pipelines until the queue is empty or the worker is replaced.
func (b *batcher) work() {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	b.mu.Lock()
	defer b.mu.Unlock()
	for len(b.queue) > 0 {
		n := min(len(b.queue), maxPipeline)
		jobs, p := b.queue[:n:n], &pipeline{cancel: cancel, wanted: n}
		if b.queue = b.queue[n:]; len(b.queue) == 0 {
			b.queue = nil
		}
		for _, j := range jobs {
			j.pipeline = p
		}
		b.mu.Unlock()
		b.send(ctx, jobs)
		b.mu.Lock()
		replaced := p.wanted == 0
		p.wanted = -1 // no later abandon can bring it to zero
		for _, j := range jobs {
			close(j.done)
		}
		if replaced {
			return
		}
	}
	b.workers--
}

func newBackOff(first, longest time.Duration) backoff.BackOff {
	return backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(first), backoff.WithMaxInterval(longest), backoff.WithMaxElapsedTime(0))
}

// sleep reports whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
