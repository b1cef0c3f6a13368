package speedtrap

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"
)

// A Warning describes a call that did not fit: one that Reject would refuse.
// Printing, logging or marshalling it leaves out the key.
type Warning struct {
	Name     string        // of the trap
	Key      string        `json:"-"` // nested keys are joined with "/"; it may be a credential
	WaitTime time.Duration // zero if time alone would not help
	Action   Mode          // what was done with the call
	Err      error         // what Reject returns
}

func (w Warning) String() string {
	return fmt.Sprintf("%v (trap %s, action %v)", w.Err, w.Name, w.Action)
}

// Format prints [Warning.String] for every verb.
func (w Warning) Format(f fmt.State, _ rune) { fmt.Fprint(f, w.String()) }

// LogValue implements [slog.LogValuer].
func (w Warning) LogValue() slog.Value {
	return slog.GroupValue(
		slog.String("trap", w.Name), slog.String("action", w.Action.String()),
		slog.Duration("wait", w.WaitTime), slog.Any("error", w.Err))
}

// Hooks are told what a trap does. Any may be nil. They run with no lock held,
// may run concurrently, and should be quick. Package otelspeedtrap makes a set.
type Hooks struct {
	// Decided is called once for each call, when it starts or is refused.
	Decided func(context.Context, Decision)

	// QueueChanged is called with 1 when a call starts to wait in this process,
	// and with -1 when it stops.
	QueueChanged func(ctx context.Context, trap string, by int)

	// Refused is called when the API refuses a call.
	Refused func(ctx context.Context, trap string)

	// StoreChanged is called once with the cause when the store goes down or
	// gives a lasting error, and once with nil when it works again. It runs on a
	// goroutine of its own.
	StoreChanged func(trap string, err error)
}

// A Decision is how the admission of one call ended.
type Decision struct {
	Name   string        // of the trap
	Err    error         // why it was not admitted, or nil
	LetOff bool          // it ran in spite of Err
	Waited time.Duration // in the queue; zero if it never had to
}

// exceeded reports a call that did not fit.
func (e *engine) exceeded(ctx context.Context, p *plan, action Mode, err error) {
	level := slog.LevelDebug
	if action == LetOffWithAWarning {
		level = slog.LevelWarn
	}
	logged := e.Logger.Enabled(ctx, level)
	if !logged && e.OnExceeded == nil {
		return
	}
	w := Warning{Name: e.Name, Key: p.key.joined(), Action: action, Err: err}
	if ticket, ok := errors.AsType[*SpeedingError](err); ok {
		w.WaitTime = ticket.WaitTime
	}
	if logged {
		e.Logger.LogAttrs(ctx, level, "speedtrap: a call did not fit", w.LogValue().Group()...)
	}
	if e.OnExceeded != nil {
		e.OnExceeded(ctx, w)
	}
}
