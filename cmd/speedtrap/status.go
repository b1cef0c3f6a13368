package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/speedtrap/speedtrap"
	"github.com/speedtrap/speedtrap/config"
)

type statusCmd struct {
	Traps []string `arg:"" optional:"" name:"trap" help:"The traps to show. By default, all in the file."`
	remote
	Watch bool            `short:"w" help:"Keep showing it until interrupted."`
	Every config.Duration `default:"1s" help:"How often --watch looks."`
}

func (*statusCmd) Help() string {
	return `Redis keeps usage and not limits, so they must come from the file or --limit. Usage and waiting calls are counted per key: a trap's own figures leave out those of its keys. Examples:

  speedtrap status --config speedtrap.yaml --watch
  speedtrap status github --limit 5000/hour --json
  speedtrap status search --key-file token.txt --plan pro`
}

func (c *statusCmd) Run(ctx context.Context, a *app) error {
	if c.Every <= 0 {
		return errors.New("--every must be more than 0")
	}
	return c.open(a, c.Traps, func(targets []openTarget) error {
		if c.Watch {
			return c.watch(ctx, a, targets)
		}
		reports, err := survey(ctx, targets)
		return errors.Join(err, printAll(a, reports))
	})
}

// watch carries on through an outage, which is when it is most wanted.
func (c *statusCmd) watch(ctx context.Context, a *app, targets []openTarget) error {
	for tick := time.Tick(time.Duration(c.Every)); ; {
		reports, err := survey(ctx, targets)
		if ctx.Err() != nil {
			return nil
		}
		if err != nil && !errors.Is(err, speedtrap.ErrStoreUnavailable) {
			return err
		}
		if !a.JSON {
			a.stdout.clear()
		}
		if err := printAll(a, reports); err != nil {
			return err
		}
		if err != nil {
			fmt.Fprintln(a.stderr, "speedtrap:", explain(err))
		}
		select {
		case <-tick:
		case <-ctx.Done():
			return nil
		}
	}
}

// survey returns a report on each target, up to the first that fails.
func survey(ctx context.Context, targets []openTarget) ([]report, error) {
	var reports []report
	for _, t := range targets {
		status, err := t.trap.Status(ctx)
		if err != nil {
			return reports, err
		}
		reports = append(reports, newReport(t.target, status))
	}
	return reports, nil
}

func printAll(a *app, reports []report) error {
	for _, r := range reports {
		if err := a.print(r); err != nil {
			return err
		}
	}
	return nil
}
