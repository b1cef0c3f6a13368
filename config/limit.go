package config

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/speedtrap/speedtrap"
)

// A Limit is a [speedtrap.Limit] that was read from text:
//
//	100/s, 5,000 / hour, 30 per 2s    SlidingWindow
//	1000/day fixed                    FixedWindow
//	1000/day aligned Europe/Paris     FixedWindow, Aligned
//	10/s burst 50                     TokenBucket
//	100 then wait 1 min               RefillWhenEmpty
//	200ms apart                       MinInterval
//	5 at once                         Concurrency
//	quota                             Quota
//	90k tokens/min, tokens quota      Of
//	100/s shared                      Shared
type Limit struct {
	Value speedtrap.Limit
	text  string
}

// String returns the limit as it was written.
func (l Limit) String() string { return l.text }

// MarshalText implements [encoding.TextMarshaler].
func (l Limit) MarshalText() ([]byte, error) { return []byte(l.text), nil }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (l *Limit) UnmarshalText(text []byte) error {
	s := squeeze(text)
	value, err := parseLimit(s)
	if err == nil {
		err = value.Validate()
	}
	if err != nil {
		return fmt.Errorf("%.80q: %w", s, err)
	}
	*l = Limit{value, s}
	return nil
}

// Limits is a list of limits. As text they are separated by commas or semicolons.
type Limits []Limit

// listItem reaches to the next separator that is not within a number or quotes.
var listItem = regexp.MustCompile(`(?:"[^"]*"|\d(?:,\d)+|[^,;])+`)

// UnmarshalText implements [encoding.TextUnmarshaler].
func (ls *Limits) UnmarshalText(text []byte) error {
	items := listItem.FindAllString(squeeze(text), -1)
	if len(items) == 0 {
		return errors.New("want a limit, such as 100/s")
	}
	limits := make(Limits, len(items))
	for i, item := range items {
		if err := limits[i].UnmarshalText([]byte(item)); err != nil {
			return err
		}
	}
	*ls = limits
	return nil
}

// Values returns the limits as a trap takes them.
func (ls Limits) Values() []speedtrap.Limit {
	values := make([]speedtrap.Limit, len(ls))
	for i, l := range ls {
		values[i] = l.Value
	}
	return values
}

// The forms are loose about amounts and spans, so that a bad one is reported as such.
const (
	unitPattern  = `(?P<unit>\pL[\pL\pM\pN_.-]*|"[^"]*")`
	countPattern = `(?P<amount>[-+.\d][^ /]*(?: \d+)*)(?: ` + unitPattern + `)??`
	ratePattern  = countPattern + `(?: ?/ ?| per | every )(?P<span>[^/]+?)`
)

// forms are tried in order.
var forms = []struct {
	pattern *regexp.Regexp
	limit   func(*phrase) speedtrap.Limit
}{
	{form(ratePattern + ` fixed`), func(p *phrase) speedtrap.Limit {
		return speedtrap.FixedWindow(p.amount("amount"), p.span())
	}},
	{form(ratePattern + ` aligned(?: (?P<zone>\S+))??`), func(p *phrase) speedtrap.Limit {
		return speedtrap.FixedWindow(p.amount("amount"), p.span()).Aligned(p.zone())
	}},
	{form(ratePattern + ` burst (?P<burst>\S+)`), func(p *phrase) speedtrap.Limit {
		return speedtrap.TokenBucket(p.amount("burst"), p.amount("amount"), p.span())
	}},
	{form(ratePattern), func(p *phrase) speedtrap.Limit {
		return speedtrap.SlidingWindow(p.amount("amount"), p.span())
	}},
	{form(countPattern + ` then wait (?P<span>.+?)`), func(p *phrase) speedtrap.Limit {
		return speedtrap.RefillWhenEmpty(p.amount("amount"), p.span())
	}},
	{form(`(?P<span>.+) apart`), func(p *phrase) speedtrap.Limit {
		return speedtrap.MinInterval(p.span())
	}},
	{form(countPattern + ` at once`), func(p *phrase) speedtrap.Limit {
		return speedtrap.Concurrency(p.amount("amount"))
	}},
	{form(`(?:` + unitPattern + ` )?quota`), func(*phrase) speedtrap.Limit {
		return speedtrap.Quota()
	}},
}

func form(pattern string) *regexp.Regexp {
	return regexp.MustCompile(`(?i)^` + pattern + `(?P<shared> shared)?$`)
}

// callWords are what people write for the default unit.
var callWords = []string{"", "call", "calls", "request", "requests", "req", "reqs"}

func parseLimit(s string) (speedtrap.Limit, error) {
	for _, f := range forms {
		p := phrase{pattern: f.pattern, parts: f.pattern.FindStringSubmatch(s)}
		if p.parts == nil {
			continue
		}
		l := f.limit(&p)
		switch unit := p.part("unit"); {
		case strings.EqualFold(unit, "shared"):
			p.note(errors.New(`put "shared" last`))
		case !slices.Contains(callWords, strings.ToLower(unit)):
			l = l.Of(strings.Trim(unit, `"`))
		}
		if p.part("shared") != "" {
			l = l.Shared()
		}
		return l, p.err
	}
	return speedtrap.Limit{}, errors.New("want a limit such as 100/s, 30 per 2s, 90k tokens/min, " +
		"1000/day aligned UTC, 10/s burst 50, 200ms apart, 5 at once or quota")
}

// A phrase is text that has matched a form. It keeps the first error in its parts.
type phrase struct {
	pattern *regexp.Regexp
	parts   []string
	err     error
}

func (p *phrase) part(name string) string {
	if i := p.pattern.SubexpIndex(name); i >= 0 {
		return p.parts[i]
	}
	return ""
}

func (p *phrase) note(err error) {
	if p.err == nil {
		p.err = err
	}
}

func (p *phrase) amount(name string) int {
	n, err := parseAmount(p.part(name))
	p.note(err)
	return n
}

func (p *phrase) span() time.Duration {
	d, err := parseDuration(p.part("span"))
	p.note(err)
	return d
}

func (p *phrase) zone() *time.Location {
	name := p.part("zone")
	loc, err := time.LoadLocation(name)
	// Local may differ between the machines of a fleet.
	if err != nil || name == "" || name == "Local" {
		p.note(errors.New(`"aligned" needs the API's time zone, such as UTC or America/Los_Angeles`))
	}
	return loc
}
