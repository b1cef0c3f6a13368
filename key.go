package speedtrap

import (
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/speedtrap/speedtrap/store"
)

// A keyPath is a list of nested keys in a form that a map can be keyed by, and
// that costs nothing to make for one key. The zero value is the trap itself.
type keyPath struct {
	above string // each earlier key as its length, a colon and its text
	last  string
	depth int
}

func (k keyPath) child(key string) (keyPath, error) {
	switch {
	case key == "":
		return k, errors.New("speedtrap: the key is empty")
	case len(key) > MaxKeyLen:
		return k, fmt.Errorf("speedtrap: the key has %d bytes; want at most %d", len(key), MaxKeyLen)
	case k.depth == maxKeyDepth:
		return k, fmt.Errorf("speedtrap: keys nest at most %d deep", maxKeyDepth)
	case k.depth > 0:
		k.above += strconv.Itoa(len(k.last)) + ":" + k.last
	}
	return keyPath{k.above, key, k.depth + 1}, nil
}

func (k keyPath) keys() []string {
	keys := make([]string, 0, k.depth)
	for rest := k.above; rest != ""; {
		length, text, _ := strings.Cut(rest, ":")
		n, _ := strconv.Atoi(length)
		keys, rest = append(keys, text[:n]), text[n:]
	}
	if k.depth > 0 {
		keys = append(keys, k.last)
	}
	return keys
}

// joined is the path as a Warning gives it.
func (k keyPath) joined() string {
	if k.depth < 2 {
		return k.last
	}
	return strings.Join(k.keys(), "/")
}

// hashed is the path as a store sees it. The digest is part of the stored format.
func (k keyPath) hashed(trap string) store.Key {
	var path []byte
	for _, key := range k.keys() {
		sum := sha256.Sum256([]byte(key))
		path = base64.RawURLEncoding.AppendEncode(append(path, '/'), sum[:16])
	}
	return store.Key{Trap: trap, Path: string(path)}
}
