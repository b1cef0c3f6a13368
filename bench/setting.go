package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
)

var reportedModules = []string{
	"github.com/redis/go-redis/v9",
	"github.com/go-redis/redis_rate/v10",
	"github.com/ulule/limiter/v3",
	"github.com/throttled/throttled/v2",
	"golang.org/x/time",
}

// setting describes the machine and the versions that the figures belong to.
func (b *bench) setting() (*table, error) {
	info, err := b.redis.Client().InfoMap(context.Background(), "server").Result()
	if err != nil {
		return nil, err
	}
	server := info["Server"]

	t := newTable("Setting", "", "What", "Which")
	t.add("Command", "`"+strings.Join(append([]string{"go run ."}, os.Args[1:]...), " ")+"`")
	t.add("Timed runs", fmt.Sprintf("median of %d, each %v after %v of warm-up", b.Repeats, b.Duration, warmUp(b.Duration)))
	t.add("Machine", fmt.Sprintf("%s, %d cores shared by all processes, %s", processor(), runtime.NumCPU(), runtime.GOOS))
	t.add("Go", runtime.Version())
	t.add(cmp.Or(server["server_name"], "Redis"), cmp.Or(server["valkey_version"], server["redis_version"])+", on loopback")
	if build, ok := debug.ReadBuildInfo(); ok {
		for _, dep := range build.Deps {
			if slices.Contains(reportedModules, dep.Path) {
				t.add(dep.Path, dep.Version)
			}
		}
	}
	return t, nil
}

// processor returns the model where Linux tells it, and else the architecture.
func processor() string {
	cpuinfo, _ := os.ReadFile("/proc/cpuinfo")
	if model := regexp.MustCompile(`model name\s*: (.+)`).FindSubmatch(cpuinfo); model != nil {
		return string(model[1])
	}
	return runtime.GOARCH
}
