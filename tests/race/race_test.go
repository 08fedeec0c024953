// Package race runs the daemon, `exec` and the other commands under Go's race detector.
package race

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func TestMain(m *testing.M) {
	lab.Sandbox()
	m.Run()
}

// metricsAddress is in the sandbox's own network.
const metricsAddress = "127.0.0.1:9835"

// raceNode returns a node whose gpu-shared has the race detector. A report fails the test.
func raceNode(t *testing.T, models string) *lab.Node {
	reports := lab.TempDir(t)
	t.Setenv("GORACE", "atexit_sleep_ms=0 log_path="+reports+"/race")
	t.Cleanup(func() {
		files, _ := filepath.Glob(reports + "/*")
		for _, file := range files {
			t.Error(lab.ReadFile(t, file))
		}
	})
	node := lab.NewNode(t, models)
	node.Install()
	lab.Output(t, exec.Command("cp", lab.Built(t, "test/race/gpu-shared"), node.Program("gpu-shared")))
	return node
}

// keepBusy runs a tenant that launches kernels until the test ends, so that it is throttled.
func keepBusy(t *testing.T, node *lab.Node, request lab.Request) {
	cmd := node.Exec(request, lab.Built(t, "test/load"), "--kernel", "2000000")
	input, err := cmd.StdinPipe()
	lab.Check(t, err)
	load := lab.Start(t, cmd)
	t.Cleanup(func() { input.Close() })
	lab.Await(t, "the load's context", func() bool { return load.Stdout() != "" })
	fmt.Fprintln(input, "run")
}

// overrun has a probe go around the library and pass a cap of 1Gi, and waits for its death.
func overrun(t *testing.T, cmd *exec.Cmd, driver string) error {
	p := probe.Launch(t, cmd)
	defer p.Close()
	for _, command := range []string{"driver " + driver, "context 0", fmt.Sprint("alloc ", lab.GiB), "wait"} {
		if _, err := p.Do("%s", command); err != nil {
			break
		}
	}
	if status := p.Close(); status != 128+9 {
		return fmt.Errorf("status %d: %s", status, p.Stderr())
	}
	return nil
}

func TestStandaloneExecHasNoRace(t *testing.T) {
	node := raceNode(t, "t4")
	keepBusy(t, node, lab.Request{"memory": "1Gi", "compute-limit": "30%"})
	lab.Check(t, overrun(t, node.Exec(lab.Request{"memory": "1Gi"}), node.CopyOfDriver()))
}

func TestLoadedDaemonHasNoRace(t *testing.T) {
	lab.Slow(t)
	node := raceNode(t, "h100,a100+mig,t4")
	node.Configure(fmt.Sprintf("[metrics]\naddress = %q", metricsAddress))
	node.StartDaemon()
	keepBusy(t, node, lab.Request{"memory": "2Gi", "devices": "0", "compute": "20%"})
	keepBusy(t, node, lab.Request{"memory": "2Gi", "devices": "0", "compute-limit": "30%"})
	repeat(t, node, jobs)
}

// repeat runs jobs all at once, again and again, across two restarts of the daemon.
func repeat(t *testing.T, node *lab.Node, jobs func(context.Context, *testing.T, *lab.Node) map[string]func() error) {
	ctx, stop := context.WithCancel(t.Context())
	var workers sync.WaitGroup
	defer workers.Wait()
	defer stop()
	type tally struct {
		done      atomic.Int64
		lastError atomic.Pointer[error]
	}
	tallies := map[string]*tally{}
	for name, job := range jobs(ctx, t, node) {
		count := new(tally)
		tallies[name] = count
		workers.Go(func() {
			// A job may fail while the daemon is away. It must succeed again afterwards.
			for ctx.Err() == nil {
				if err := job(); err != nil {
					count.lastError.Store(&err)
				} else {
					count.done.Add(1)
				}
				time.Sleep(20 * time.Millisecond) // leaves the CPU to other tests
			}
		})
	}
	t.Cleanup(func() {
		for name, count := range tallies {
			if err := count.lastError.Load(); err != nil && t.Failed() {
				t.Logf("%s last failed with: %v", name, *err)
			}
		}
	})

	for _, endDaemon := range []func(){node.StopDaemon, node.KillDaemon, nil} {
		for _, count := range tallies {
			count.done.Store(0)
		}
		for name, count := range tallies {
			lab.Await(t, name+" to succeed three times", func() bool { return count.done.Load() >= 3 })
		}
		if endDaemon != nil {
			endDaemon()
			node.StartDaemon()
		}
	}
}

// run fails if the command does, or if a probe in it reports an error.
func run(cmd *exec.Cmd) error {
	if out, err := cmd.CombinedOutput(); err != nil || strings.Contains(string(out), "error") {
		return errors.Join(err, errors.New(string(out)))
	}
	return nil
}

// jobs returns what is done to the daemon, all at once and again and again.
func jobs(ctx context.Context, t *testing.T, node *lab.Node) map[string]func() error {
	api, runc := client.New(node.StateDir()), node.Runc()
	busy := string(node.AwaitShares(2).Shares[0].ID)
	small := func(gpu string) lab.Request { return lab.Request{"memory": "1Gi", "devices": gpu} }
	allocate := []string{"context 0", fmt.Sprint("alloc ", 64*lab.MiB)}
	container := func(gpu string) func() error {
		return func() error {
			return run(runc.Run(lab.Container{Request: small(gpu), Args: append([]string{lab.ProbePath}, allocate...)}))
		}
	}
	var claims, sets int
	var seen uint64
	return map[string]func() error{
		"a container": container("0"),
		"a partition": container("1"),
		"an exec": func() error {
			return run(node.Exec(small("0"), append([]string{lab.Built(t, "test/probe")}, allocate...)...))
		},
		"a kill": func() error {
			return overrun(t, runc.Run(lab.Container{Request: small("0")}), "/.gpu-shared/driver/libcuda.so")
		},
		"a claim": func() error {
			claims++
			ask := client.Ask{Owner: share.Owner{Kind: share.KindClaim, ID: fmt.Sprint(claims)}}
			lab.Check(t, errors.Join(ask.Request.Set("memory", "1Gi"), ask.Request.Set("devices", "0")))
			grant, err := api.Grant(ctx, ask)
			if err != nil {
				return err
			}
			return api.Release(ctx, grant.Share.ID)
		},
		"a set": func() error {
			sets++
			var change client.Change
			lab.Check(t, errors.Join(change.Request.Set("memory", fmt.Sprint(2+sets%2, "Gi")), change.Request.Set("compute", fmt.Sprint(10+sets%10, "%"))))
			_, err := api.Set(ctx, busy, change)
			return err
		},
		"a status": func() error {
			_, err := api.Status(ctx)
			return err
		},
		"reading events": func() error {
			events, err := api.Events(ctx, seen)
			if len(events) > 0 {
				seen = events[len(events)-1].Seq
			}
			return err
		},
		"a scrape": func() error {
			response, err := http.Get("http://" + metricsAddress + "/metrics")
			if err != nil {
				return err
			}
			defer response.Body.Close()
			_, err = io.Copy(io.Discard, response.Body)
			return err
		},
		"a card's loss or return": func() error {
			status, err := api.Status(ctx)
			if err != nil {
				return err
			}
			health := simgpu.Healthy
			if status.GPUs[2].Healthy {
				health = simgpu.Lost
			}
			node.Sim.Tune(func(k *simgpu.Knobs) { k.Cards[2].Health = health })
			return nil
		},
	}
}
