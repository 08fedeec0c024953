package race

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func TestDaemonThatQueuesLendsAndParksHasNoRace(t *testing.T) {
	lab.Slow(t)
	node := raceNode(t, "t4")
	node.Sim.Tune((*simgpu.Knobs).SetFastCheckpoints)
	node.Configure(lab.ParkingConfig + "[quota]\nmemory-limit = \"64Gi\"")
	node.StartDaemon()
	repeat(t, node, roomJobs)
	node.CheckKills()
}

// roomJobs returns work that asks for about twice what the card has.
func roomJobs(ctx context.Context, t *testing.T, node *lab.Node) map[string]func() error {
	api := client.New(node.StateDir())
	start := func(keys string) *probe.Probe { return probe.Start(t, node.Exec(lab.Keys(keys))) }
	notebook := start("name=notebook memory=8Gi park-after=1s").Hold(4 * lab.GiB)
	borrower := start("name=borrower memory=1Gi memory-limit=12Gi park-after=1h").Context(0)
	start("name=resized memory=1Gi")

	job := func() error {
		return run(node.Exec(lab.Keys("memory=7Gi wait=1m"), lab.Built(t, "test/probe"), "context 0", fmt.Sprint("alloc ", 6*lab.GiB), "spin 50000000"))
	}
	var sets int
	var seen uint64
	return map[string]func() error{
		"a queued job":       job,
		"another queued job": job,
		"a notebook's cell": func() error {
			time.Sleep(1500 * time.Millisecond) // long enough to be parked
			_, err := notebook.Do("check")
			return err
		},
		"a loan": func() error {
			address, err := borrower.Do("alloc %d", 5*lab.GiB)
			if err != nil {
				return err
			}
			time.Sleep(200 * time.Millisecond) // an owner may want it meanwhile
			_, err = borrower.Do("free %s", address[0])
			return err
		},
		"a park and a resume": func() error {
			time.Sleep(time.Second) // lets it borrow in between
			return errors.Join(run(node.CLI("park", "borrower")), run(node.CLI("resume", "borrower")))
		},
		"a set": func() error {
			sets++
			var change client.Change
			lab.Check(t, errors.Join(change.Request.Set("memory", fmt.Sprint(512*(1+sets%2), "Mi")), change.Request.Set("memory-limit", fmt.Sprint(2+sets%3, "Gi"))))
			_, err := api.Set(ctx, "resized", change)
			return err
		},
		"a stop, in the queue or after it": func() error {
			cmd := node.Exec(lab.Keys("name=stopped memory=4Gi wait=5s"), "sleep", "5")
			ended := make(chan error, 1)
			go func() { ended <- cmd.Run() }()
			for {
				err := run(node.CLI("stop", "stopped"))
				select {
				case <-ended:
					return err
				case <-time.After(200 * time.Millisecond):
				}
			}
		},
		"a status with a queue": func() error {
			status, err := api.Status(ctx)
			if err == nil && len(status.Queue) == 0 {
				return errors.New("nobody waits")
			}
			return err
		},
		"reading of a wake": func() error {
			events, err := api.Events(ctx, seen)
			for _, e := range events {
				if seen = e.Seq; e.Kind == client.EventWake {
					return nil
				}
			}
			return errors.Join(err, errors.New("nobody has woken"))
		},
	}
}
