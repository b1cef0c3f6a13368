package redisstore_test

import (
	"testing"

	"github.com/speedtrap/speedtrap/internal/redistest"
	"github.com/speedtrap/speedtrap/redisstore"
	"github.com/speedtrap/speedtrap/store"
	"github.com/speedtrap/speedtrap/store/storetest"
)

func TestConformance(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client()
	storetest.Run(t, func() store.Store { return redisstore.New(client) })
}

func TestConformanceOnCluster(t *testing.T) {
	t.Parallel()
	client := redistest.StartCluster(t).Client()
	storetest.Run(t, func() store.Store { return redisstore.New(client) })
}
