package redisstore

import (
	"maps"
	"sync"
	"time"

	"github.com/vmihailenco/msgpack/v5"

	"github.com/speedtrap/speedtrap/store"
)

// maxRemembered bounds the controls that a process keeps for one trap.
const maxRemembered = 100_000

// A memory is what this process has seen of one trap in Redis. Scripts compare
// it with what they find, and so notice a loss and put the controls back. A nil
// memory knows nothing.
type memory struct {
	watchers int // guarded by Store.mu

	mu       sync.RWMutex // guards the rest
	headers  map[shard]knownHeader
	controls map[string]knownControl // by name in Redis
}

type knownHeader struct{ born, until store.Micros }

type knownControl struct {
	place
	blob    string
	Version store.Micros `msgpack:"version"`
	Expires store.Micros `msgpack:"expires"`
}

// A place is where one copy of a control is kept.
type place struct {
	shard shard
	path  string
}

func (s *Store) memory(trap string) *memory {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.memories[trap]
}

// remember keeps a memory of trap until release is called.
func (s *Store) remember(trap string) (m *memory, release func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if m = s.memories[trap]; m == nil {
		m = &memory{headers: map[shard]knownHeader{}, controls: map[string]knownControl{}}
		s.memories[trap] = m
	}
	m.watchers++
	return m, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if m.watchers--; m.watchers == 0 {
			delete(s.memories, trap)
		}
	}
}

func (m *memory) recallHeader(sh shard) knownHeader {
	if m == nil {
		return knownHeader{}
	}
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.headers[sh]
}

// recallControls returns the stored form of each control, or nil if none is known.
func (m *memory) recallControls(names []string) (blobs []string) {
	if m == nil {
		return nil
	}
	m.mu.RLock()
	defer m.mu.RUnlock()
	for i, name := range names {
		if c, ok := m.controls[name]; ok {
			if blobs == nil {
				blobs = make([]string, len(names))
			}
			blobs[i] = c.blob
		}
	}
	return blobs
}

func (m *memory) sawHeader(sh shard, h knownHeader) {
	if m == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.headers[sh] = h
}

// sawControl records that a script which was told of sent found blob.
func (m *memory) sawControl(sh shard, name, sent, blob string) {
	if m == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	old, known := m.controls[name]
	var c knownControl
	switch {
	case blob == "" || msgpack.Unmarshal([]byte(blob), &c) != nil:
		if old.blob == sent {
			delete(m.controls, name)
		}
	case known && (c.Version > old.Version || old.blob == sent), !known && len(m.controls) < maxRemembered:
		path, _ := sh.split(name)
		c.place, c.blob = place{sh, path}, blob
		m.controls[name] = c
	}
}

// places returns where the known controls belong.
func (m *memory) places() []place {
	m.mu.RLock()
	defer m.mu.RUnlock()
	places := make([]place, 0, len(m.controls))
	for _, c := range m.controls {
		places = append(places, c.place)
	}
	return places
}

// evicted reports whether any known control lay below an evicted path, and if
// sure drops them. An event is not sure: it may be about another database.
func (m *memory) evicted(path string, sure bool) (known bool) {
	if m == nil {
		return false
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if path == "" {
		clear(m.headers) // they will now expire early
	}
	maps.DeleteFunc(m.controls, func(_ string, c knownControl) bool {
		below := store.Key{Path: path}.Covers(store.Key{Path: c.path})
		known = known || below
		return below && sure
	})
	return known
}

// prune drops the pauses that are over. This clock need not agree with Redis's:
// at worst a pause is not put back after a loss.
func (m *memory) prune(now time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	maps.DeleteFunc(m.controls, func(_ string, c knownControl) bool { return int64(c.Expires) < now.UnixMicro() })
}
