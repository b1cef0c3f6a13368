package speedtrap_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func manualPages(t *testing.T) map[string]string {
	names, err := filepath.Glob("docs/*.md")
	require.NoError(t, err)
	pages := map[string]string{}
	for _, name := range append(names, "README.md", "CHANGELOG.md") {
		text, err := os.ReadFile(name)
		require.NoError(t, err)
		pages[name] = string(text)
	}
	return pages
}

// Each sample names a file that is compiled, and stands in it word for word.
func TestManualSamplesAreCompiled(t *testing.T) {
	sample := regexp.MustCompile("(?s)(?:<!-- from: (\\S+) -->\n)?```go\n(.*?)```")
	words := func(s string) string { return strings.Join(strings.Fields(s), " ") }
	found := 0
	for name, text := range manualPages(t) {
		for _, m := range sample.FindAllStringSubmatch(text, -1) {
			found++
			source, err := os.ReadFile(m[1])
			if assert.NoError(t, err, "%s has a sample from no file:\n%s", name, m[2]) {
				assert.True(t, strings.Contains(words(string(source)), words(m[2])), "%s has a sample that is not in %s:\n%s", name, m[1], m[2])
			}
		}
	}
	assert.Positive(t, found)
}

func TestManualLinksLeadSomewhere(t *testing.T) {
	link := regexp.MustCompile(`\]\(([^):#\s]+)(?:#[^)]*)?\)`)
	code := regexp.MustCompile("(?s)```.*?```")
	for name, text := range manualPages(t) {
		for _, m := range link.FindAllStringSubmatch(code.ReplaceAllString(text, ""), -1) {
			_, err := os.Stat(filepath.Join(filepath.Dir(name), m[1]))
			assert.NoError(t, err, "a link in %s", name)
		}
	}
}
