package memstore_test

import (
	"testing"

	"github.com/speedtrap/speedtrap/memstore"
	"github.com/speedtrap/speedtrap/store"
	"github.com/speedtrap/speedtrap/store/storetest"
)

func TestConformance(t *testing.T) {
	s := memstore.New()
	storetest.Run(t, func() store.Store { return s })
}
