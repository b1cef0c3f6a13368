package otelspeedtrap_test

import (
	"log/slog"

	"github.com/speedtrap/speedtrap"
	"github.com/speedtrap/speedtrap/memstore"
	"github.com/speedtrap/speedtrap/otelspeedtrap"
)

func ExampleHooks() {
	hooks, err := otelspeedtrap.Hooks(otelspeedtrap.Config{}) // the global providers
	if err != nil {
		panic(err)
	}
	trap, err := speedtrap.New(speedtrap.Config{
		Name:   "github",
		Store:  memstore.New(),
		Limits: []speedtrap.Limit{speedtrap.PerHour(5000)},
		Logger: slog.Default(),
		Hooks:  hooks,
	})
	if err != nil {
		panic(err)
	}
	defer trap.Close()
	// Output:
}
