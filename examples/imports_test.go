package examples_test

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A program that uses only these packages compiles no Redis client, YAML,
// OpenTelemetry or command-line library.
func TestTheLibraryBringsFewModules(t *testing.T) {
	const root = "github.com/speedtrap/speedtrap"
	out, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "-f", "{{with .Module}}{{.Path}}{{end}}",
		root, root+"/memstore", root+"/middleware").Output()
	require.NoError(t, err)
	modules := slices.Compact(slices.Sorted(strings.FieldsSeq(string(out))))
	assert.Equal(t, []string{"github.com/cenkalti/backoff/v4", "github.com/dunglas/httpsfv", root}, modules)
}
