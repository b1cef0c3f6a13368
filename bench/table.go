package main

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"text/tabwriter"
	"time"
)

// A table is one section's result. It prints as Markdown that also lines up in
// a terminal.
type table struct {
	title, about string
	rows         [][]string
}

func newTable(title, about string, columns ...string) *table {
	return &table{title, about, [][]string{columns, slices.Repeat([]string{"---"}, len(columns))}}
}

func (t *table) add(name string, cells ...string) {
	t.rows = append(t.rows, append([]string{name}, cells...))
}

func (t *table) String() string {
	var s strings.Builder
	fmt.Fprintf(&s, "## %s\n\n", t.title)
	if t.about != "" {
		fmt.Fprintf(&s, "%s\n\n", t.about)
	}
	w := tabwriter.NewWriter(&s, 0, 0, 1, ' ', 0)
	for _, row := range t.rows {
		for _, cell := range row {
			fmt.Fprintf(w, "| %s\t", strings.ReplaceAll(cell, "|", `\|`))
		}
		fmt.Fprintln(w, "|")
	}
	_ = w.Flush() // A Builder takes everything.
	return s.String()
}

// count gives three significant digits.
func count(n float64) string {
	switch {
	case math.IsNaN(n) || math.IsInf(n, 0):
		return "-"
	case n >= 999_500:
		return fmt.Sprintf("%.3gM", n/1e6)
	case n >= 999.5:
		return fmt.Sprintf("%.3gk", n/1e3)
	default:
		return fmt.Sprintf("%.3g", n)
	}
}

func percent(share float64) string {
	if math.IsNaN(share) {
		return "-"
	}
	return fmt.Sprintf("%.1f%%", 100*share)
}

func micros(d time.Duration) string { return fmt.Sprintf("%.0f µs", d.Seconds()*1e6) }

// ratio has no value if either side was not measured.
func ratio[N ~int64 | ~float64](a, b N) string {
	if a == 0 || b == 0 {
		return "-"
	}
	return fmt.Sprintf("%.2f×", float64(a)/float64(b))
}
