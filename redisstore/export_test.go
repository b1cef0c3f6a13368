package redisstore

import "github.com/speedtrap/speedtrap/store"

// SetClock makes the scripts read clock instead of Redis's TIME.
func (s *Store) SetClock(clock func() store.Micros) { s.clock = clock }
