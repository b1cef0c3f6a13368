package speedtrap

import "sync"

// maxCrew bounds the requests that a trap has with the store at once, and so
// its goroutines, however many keys it has.
const maxCrew = 512

// A crew runs the lanes that have to sync, those with callers waiting first.
// Its goroutines exit when there are none.
type crew struct {
	mu           sync.Mutex // guards the rest
	size         int
	urgent, rest []*lane // each lane is in each at most once
}

// assign reports whether l was given a goroutine at once.
func (c *crew) assign(l *lane, urgent bool) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.size < maxCrew:
		c.size++
		go c.work(l)
		return true
	case urgent:
		c.urgent = append(c.urgent, l)
	default:
		c.rest = append(c.rest, l)
	}
	return false
}

func (c *crew) work(l *lane) {
	for turn := 1; l != nil; turn++ {
		l.run()
		l = c.next(turn)
	}
}

func (c *crew) next(turn int) *lane {
	c.mu.Lock()
	defer c.mu.Unlock()
	queue := &c.urgent
	// The rest renew leases, so they must not starve.
	if len(c.urgent) == 0 || len(c.rest) > 0 && turn%2 == 0 {
		queue = &c.rest
	}
	if len(*queue) == 0 {
		c.size--
		c.urgent, c.rest = nil, nil
		return nil
	}
	l := (*queue)[0]
	(*queue)[0], *queue = nil, (*queue)[1:]
	return l
}
