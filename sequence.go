package speedtrap

import "sync/atomic"

// A sequence runs functions in the background, one after another.
type sequence struct {
	last atomic.Pointer[chan struct{}] // closed once the latest has returned
}

func (s *sequence) add(f func()) {
	done := make(chan struct{})
	previous := s.last.Swap(&done)
	go func() {
		defer close(done)
		if previous != nil {
			<-*previous
		}
		f()
	}()
}

// wait returns once all that were added before it have.
func (s *sequence) wait() {
	if last := s.last.Load(); last != nil {
		<-*last
	}
}
