package examples_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/speedtrap/speedtrap"
	"github.com/speedtrap/speedtrap/memstore"
	"github.com/speedtrap/speedtrap/store/storetest"
)

// send stands for the code under test.
func send(context.Context) error { return nil }

func TestTheThirdCallWaitsAnHour(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		trap, err := speedtrap.New(speedtrap.Config{
			Name: "mail", Store: memstore.New(), Mode: speedtrap.Queue,
			Limits: []speedtrap.Limit{speedtrap.PerHour(2)},
		})
		require.NoError(t, err)
		defer trap.Close()

		start := time.Now()
		for range 3 {
			require.NoError(t, trap.Run(t.Context(), send))
		}
		assert.WithinDuration(t, start.Add(time.Hour), time.Now(), time.Second)
	})
}

func TestTheStoreGoesDown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := storetest.NewFaulty(memstore.New())
		trap, err := speedtrap.New(speedtrap.Config{
			Name: "mail", Store: store,
			Limits: []speedtrap.Limit{speedtrap.PerHour(2)},
		})
		require.NoError(t, err)
		defer trap.Close()

		store.Fail(errors.New("connection refused"))
		assert.ErrorIs(t, trap.Run(t.Context(), send), speedtrap.ErrStoreUnavailable)

		store.Heal()
		time.Sleep(time.Second) // for the trap to notice
		assert.NoError(t, trap.Run(t.Context(), send))
	})
}
