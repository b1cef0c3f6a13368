package redisstore

import (
	"embed"
	"fmt"
	"strings"

	"github.com/redis/go-redis/v9"
	"github.com/vmihailenco/msgpack/v5"

	"github.com/speedtrap/speedtrap/store"
)

//go:embed lua/*.lua
var sources embed.FS

// Redis has no imports, so a script is its files in order.
var (
	syncScript = link("header", "gate", "window", "bucket", "learned", "counter",
		"scope", "queue", "loss", "report", "decide", "sync")
	controlScript = link("header", "gate", "control")
	pinScript     = link("header", "gate", "pin")
	quotaScript   = link("header", "setquota")
)

func link(files ...string) *redis.Script {
	var src strings.Builder
	for _, name := range files {
		text, err := sources.ReadFile("lua/" + name + ".lua")
		if err != nil {
			panic(err)
		}
		src.Write(text)
	}
	return redis.NewScript(src.String())
}

// common is the input that header.lua and gate.lua read.
type common struct {
	Channel     string
	Cluster     bool
	Born, Until store.Micros
	Clock       store.Micros
	Controls    []string
}

type syncInput struct {
	common        `msgpack:",inline"`
	store.Request `msgpack:",inline"`
	IDs           []string
	Parent        string
	Quotas        bool
}

type controlInput struct {
	common `msgpack:",inline"`
	Order  store.Control
	Path   string
	Token  string
}

type quotaInput struct {
	common `msgpack:",inline"`
	ID     string
	Amount int64
	Token  string
}

// common tells a script what this process remembers of keys: a header, then controls.
func (s *Store) common(sh shard, keys []string) common {
	c := common{Channel: s.channel(sh.trap), Cluster: s.cluster, Clock: s.clock(), Controls: make([]string, len(keys)-1)}
	s.memory(sh.trap).recall(&c, sh, keys[1:])
	return c
}

func newJob[Input *syncInput | *controlInput | *quotaInput | *common](script *redis.Script, keys []string, in Input) (*job, error) {
	arg, err := msgpack.Marshal(in)
	if err != nil {
		return nil, fmt.Errorf("redisstore: encoding a request: %w", err)
	}
	return &job{script: script, keys: keys, arg: arg}, nil
}
