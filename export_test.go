package speedtrap

// Lanes returns the number of keys that the process keeps state for.
func (t *Trap) Lanes() int {
	t.engine.mu.RLock()
	defer t.engine.mu.RUnlock()
	return t.engine.lanes.Len()
}
