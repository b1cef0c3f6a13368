package redisstore

import (
	"context"
	"crypto/rand"
	"slices"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/speedtrap/speedtrap/internal/ledger"
	"github.com/speedtrap/speedtrap/store"
)

// Control implements [store.Store]. On Cluster it is atomic in each shard, and
// is safe to repeat after an error.
func (s *Store) Control(ctx context.Context, key store.Key, c store.Control) error {
	if c.Op == store.Evict {
		return s.evict(ctx, key, c)
	}
	drained, err := s.order(ctx, s.homes(key), key.Path, c)
	if err != nil || !ledger.Repins(key, c.Op, drained) {
		return err
	}
	return s.scan(ctx, key, func(sh shard, names []string) error { return s.pin(ctx, sh, names) })
}

// order runs control.lua in each shard, and reports whether the key has ever been drained.
func (s *Store) order(ctx context.Context, shards []shard, path string, c store.Control) (drained bool, err error) {
	jobs, sent := make([]*job, len(shards)), make([]string, len(shards))
	for i, sh := range shards {
		keys := sh.controlKeys(store.Key{Trap: sh.trap, Path: path})
		sent[i] = strings.Join(s.memory(sh.trap).recallControls(keys[len(keys)-1:]), "")
		jobs[i] = &job{script: controlScript, shard: sh, keys: keys, arg: encode(controlInput{s.common(sh), c, path, sent[i], rand.Text()})}
	}
	if err := s.batcher.run(ctx, jobs...); err != nil {
		return false, err
	}
	for i, sh := range shards {
		reply := jobs[i].reply
		if len(reply) != 2 {
			return false, errBadReply
		}
		blob, _ := reply[0].(string)
		s.memory(sh.trap).sawControl(sh, sh.key(path, controlKey), sent[i], blob)
		drained = drained || reply[1] == int64(1)
	}
	return drained, nil
}

// evict marks the key as being evicted while it deletes, so that holders do not
// take the gaps for a loss.
func (s *Store) evict(ctx context.Context, key store.Key, c store.Control) error {
	mark := func(shards []shard, wait store.Micros) error {
		_, err := s.order(ctx, shards, key.Path, store.Control{Op: store.Evict, Wait: wait, Lease: c.Lease})
		return err
	}
	if err := mark(s.homes(key), c.Lease); err != nil {
		return err
	}
	err := s.scan(ctx, key, func(sh shard, names []string) error {
		names = slices.DeleteFunc(names, func(name string) bool {
			return name == sh.key("", headerKey) || name == sh.key(key.Path, controlKey)
		})
		if len(names) == 0 {
			return nil
		}
		if err := mark([]shard{sh}, c.Lease); err != nil {
			return err
		}
		return s.client.Unlink(ctx, names...).Err()
	})
	if err != nil {
		return err
	}
	s.memory(key.Trap).evicted(key.Path, true)
	return mark(s.homes(key), 0)
}

func (s *Store) pin(ctx context.Context, sh shard, names []string) error {
	var jobs []*job
	for _, name := range names {
		path, kind := sh.split(name)
		if kind != ownScope && kind != poolScope {
			continue
		}
		keys := sh.appendScope(sh.controlKeys(store.Key{Trap: sh.trap, Path: path}), path, kind, false)
		jobs = append(jobs, &job{script: pinScript, shard: sh, keys: keys, arg: encode(s.common(sh))})
	}
	return s.batcher.run(ctx, jobs...)
}

// scan calls f, perhaps concurrently, with batches of the names in Redis of key
// and those below it. Each batch is from one shard.
func (s *Store) scan(ctx context.Context, key store.Key, f func(shard, []string) error) error {
	pattern := strings.TrimSuffix(s.shard(key.Trap, 0).prefix, "0}") + "*}" + key.Path + "[:/]*"
	scanNode := func(ctx context.Context, node redis.Cmdable) error {
		for cursor := uint64(0); ; {
			names, next, err := node.Scan(ctx, cursor, pattern, 1000).Result()
			if err != nil {
				return err
			}
			batches := map[shard][]string{}
			for _, name := range names {
				sh := shard{key.Trap, name[:strings.IndexByte(name, '}')+1]}
				batches[sh] = append(batches[sh], name)
			}
			for sh, batch := range batches {
				if err := f(sh, batch); err != nil {
					return err
				}
			}
			if cursor = next; cursor == 0 {
				return nil
			}
		}
	}
	each := func(ctx context.Context, node *redis.Client) error { return scanNode(ctx, node) }
	return walkAway(ctx, func() error {
		switch c := s.client.(type) {
		case clusterClient:
			return c.ForEachMaster(ctx, each)
		case *redis.Ring:
			return c.ForEachShard(ctx, each)
		}
		return scanNode(ctx, s.client)
	})
}

// SetQuotas implements [store.Store].
func (s *Store) SetQuotas(ctx context.Context, balances []store.Balance) error {
	for batch := range slices.Chunk(balances, maxPipeline) {
		jobs := make([]*job, len(batch))
		for i, b := range batch {
			sh, path, scope := s.home(b.Key, b.Pooled), b.Key.Path, ownScope
			if b.Limit.Shared {
				path, scope = b.Key.Parent().Path, poolScope
			}
			in := quotaInput{s.common(sh), b.Limit.ID(), b.Amount, rand.Text()}
			jobs[i] = &job{script: quotaScript, shard: sh, keys: []string{sh.key(path, scope+quotaKey)}, arg: encode(in)}
		}
		if err := s.batcher.run(ctx, jobs...); err != nil {
			return err
		}
	}
	return nil
}
