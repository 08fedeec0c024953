package park

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

// The simulated driver breaks a process whose checkpoint it refuses, so each case shows that none was tried.
func TestWhereParkingIsNotSafeTheTenantStaysAndStatusSaysWhy(t *testing.T) {
	t.Parallel()
	const keys = "name=p memory=10Gi park-after=1s"
	restart := func(r rig, driver, config string) {
		r.StopDaemon()
		r.Configure(config)
		if driver != "" {
			lab.Check(t, r.Sim.UpgradeDriver(driver))
		}
		r.StartDaemon()
	}
	after := func(command string) func(rig) *probe.Probe {
		return func(r rig) *probe.Probe { p := r.start(keys, GiB); p.Must("%s", command); return p }
	}
	under := func(driver, config string) func(rig) *probe.Probe {
		return func(r rig) *probe.Probe {
			restart(r, driver, config)
			return probe.Start(r.t, r.Runc().Run(lab.Container{Request: lab.Keys(keys)})).Hold(GiB)
		}
	}
	for why, start := range map[string]func(rig) *probe.Probe{
		"managed memory":                  after("managed 4096"),
		"shared GPU memory":               after("call cuIpcGetMemHandle"),
		"parking is off":                  under("", ""),
		"left of parking's host-memory":   under("", "[parking]\nhost-memory = \"1 GiB\""),
		"driver 575.57.08 cannot move it": under("575.57.08", "[parking]\nhost-memory = \"8Gi\""),
		"graphics or MPS": func(r rig) *probe.Probe {
			cmd := r.Exec(lab.Keys(keys))
			cmd.Env = append(cmd.Env, "SIMGPU_LISTS=graphics")
			return probe.Start(r.t, cmd).Hold(GiB)
		},
		"goes around the intercept library": func(r rig) *probe.Probe {
			p := probe.Start(r.t, r.Exec(lab.Keys(keys)))
			p.Must("driver %s", r.CopyOfDriver())
			return p.Hold(GiB)
		},
		"its memory cgroup has": func(r rig) *probe.Probe {
			bundle := r.Runc().Bundle(lab.Container{Request: lab.Keys(keys)})
			bundle.Edit(func(s *specs.Spec) { s.Linux.Resources.Memory = &specs.LinuxMemory{Limit: new(int64(GiB))} })
			return probe.Start(r.t, bundle.Run()).Hold(GiB)
		},
	} {
		t.Run(why, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, "t4")
			p := start(r)
			r.AwaitIdle("p", 1)
			lab.Fails(t, r.Exec(lab.Keys("memory=10Gi"), "true"), "no GPU has 10Gi free")
			lab.Fails(t, r.CLI("park", "p"), why)
			lab.CheckHas(t, r.run("status"), "stays on its GPU", why)
			p.Must("check")
			r.checkNoHarm()
		})
	}
}

func TestRequestsThatCannotBeParked(t *testing.T) {
	t.Parallel()
	r := newRig(t, "a100+mig,t4")
	r.start("name=plain memory=1Gi isolation=soft", 16*MiB)
	probe.Start(t, r.Exec(lab.Keys("name=partition memory=4Gi isolation=mig park-after=5m")))
	lab.Fails(t, r.CLI("park", "plain"), "has no park-after")
	lab.Fails(t, r.CLI("park", "partition"), "MIG partition")
	lab.Fails(t, lab.AsUser(r.CLI("park", "plain"), 4242), "not yours to park")
	lab.Fails(t, r.Exec(lab.Keys("memory=1Gi park-after=5"), "true"), "like 90m")
	lab.Fails(t, lab.NewNode(t, "t4").Exec(lab.Keys("memory=1Gi park-after=5m"), "true"), "takes the daemon")
}

func TestATenantWithNoContextIsParkedOnAnyDriver(t *testing.T) {
	t.Parallel()
	r := newRig(t, "t4", func(c *simgpu.Config) {
		c.Without = strings.Fields("cuCheckpointProcessLock cuCheckpointProcessCheckpoint cuCheckpointProcessRestore cuCheckpointProcessUnlock")
	})
	p := probe.Start(t, r.Exec(lab.Keys("name=p memory=10Gi park-after=1h")))
	p.Must("count")
	r.run("park", "p")
	p.Hold(GiB)
	r.await("p", client.StateRunning)
	lab.Fails(t, r.CLI("park", "p"), "CUDA error 801")
	p.Must("check")
}

func TestIfOneProcessCannotLeaveAllOfThemStay(t *testing.T) {
	t.Parallel()
	for why, hinder := range map[string]func(rig, *probe.Probe, int){
		"still computing":   func(_ rig, p *probe.Probe, _ int) { p.Must("queue 4000000000") },
		"CUDA error 304":    func(r rig, _ *probe.Probe, _ int) { r.Sim.Tune(func(k *simgpu.Knobs) { k.CheckpointsFail = true }) },
		"paused or stopped": func(_ rig, _ *probe.Probe, pid int) { lab.Check(t, syscall.Kill(pid, syscall.SIGSTOP)) },
	} {
		t.Run(why, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, "t4")
			runc := r.Runc()
			first := probe.Start(t, runc.Run(lab.Container{Name: "c", Request: lab.Keys("name=c memory=4Gi park-after=1h")})).Hold(GiB)
			cmd, pid := runc.Enter("c", lab.ProbePath)
			second := probe.Start(t, cmd).Hold(GiB)
			hinder(r, second, pid())
			lab.Fails(t, r.CLI("park", "c"), why)
			first.Must("check")
			lab.Check(t, syscall.Kill(pid(), syscall.SIGCONT))
			second.Must("check")
			r.await("c", client.StateRunning)
			if status := r.Status(); status.Parking.Used != 0 || status.Shares[0].Parking.Obstacle == "" {
				t.Errorf("%v of host memory is booked, and the share is %+v", status.Parking.Used, status.Shares[0].Parking)
			}
		})
	}
}

func TestARestoreThatLosesItsRoomToAnOutsiderFailsLoudly(t *testing.T) {
	t.Parallel()
	r := newRig(t, "t4")
	p := r.start("name=p memory=6Gi park-after=1h", 4*GiB)
	r.run("park", "p")
	r.Sim.Tune(func(k *simgpu.Knobs) { k.RestorePerGiB = time.Second })
	s := r.Share("p")
	lab.Start(t, r.CLI("resume", "p"))
	r.AwaitOrder(s, lab.OrderRun)
	_, err := r.Sim.Hold(0, 1, 14*GiB, simgpu.Compute)
	lab.Check(t, err)
	if _, err := p.Do("check"); err != probe.Code(401) { //nolint:errorlint // Never wrapped.
		t.Errorf("a call gave %v", err)
	}
	lab.AwaitHas(t, p.Stderr, "could not restore this process (CUDA error 2)", "could not bring back")
}

func TestTheDaemonMayDieAtEachStep(t *testing.T) {
	t.Parallel()
	slow := func(r rig) {
		r.Sim.Tune(func(k *simgpu.Knobs) { k.CheckpointTime, k.RestorePerGiB = 700*time.Millisecond, 150*time.Millisecond })
	}
	parkUntil := func(r rig, step lab.Order) {
		s := r.Share("p")
		lab.Start(r.t, r.CLI("park", "p"))
		r.AwaitOrder(s, step)
	}
	// Each gives a function that frees the room, if it has taken that.
	for name, c := range map[string]struct {
		reach func(rig, *probe.Probe) (free func())
		alone bool // the tenant goes on with no daemon
	}{
		"locking": {func(r rig, p *probe.Probe) func() {
			p.Must("queue 1000000000")
			parkUntil(r, lab.OrderLock)
			return nil
		}, true},
		"copying": {func(r rig, _ *probe.Probe) func() { parkUntil(r, lab.OrderLeave); return nil }, true},
		"parked":  {func(r rig, _ *probe.Probe) func() { r.run("park", "p"); return nil }, false},
		"waiting for room": {func(r rig, _ *probe.Probe) func() {
			r.run("park", "p")
			other := r.start("memory=12Gi", 11*GiB)
			lab.Start(r.t, r.CLI("resume", "p"))
			r.AwaitCalled("p")
			return func() { other.Close() }
		}, false},
		"waiting for a loan": {func(r rig, _ *probe.Probe) func() {
			r.run("park", "p")
			r.Sim.Tune(func(k *simgpu.Knobs) { k.ReturnDelay = 1500 * time.Millisecond })
			borrower := r.start("memory=1Gi memory-limit=100%", 13*GiB)
			lab.Start(r.t, r.CLI("resume", "p"))
			lab.AwaitHas(r.t, borrower.Stderr, "killed")
			return nil
		}, false},
		"restoring": {func(r rig, _ *probe.Probe) func() {
			r.run("park", "p")
			s := r.Share("p")
			lab.Start(r.t, r.CLI("resume", "p"))
			r.AwaitOrder(s, lab.OrderRun)
			return nil
		}, true},
	} {
		for _, away := range map[bool][]bool{true: {true, false}, false: {false}}[c.alone] {
			t.Run(fmt.Sprint(name, "/away=", away), func(t *testing.T) {
				t.Parallel()
				r := newRig(t, "t4")
				slow(r)
				p := r.start("name=p memory=6Gi park-after=1h", 5*GiB)
				free := c.reach(r, p)
				r.KillDaemon()
				if away {
					p.Must("check")
				}
				woken := p.Later("check")
				r.StartDaemon()
				if r.Share("p"); free != nil {
					r.AwaitCalled("p")
					free()
				}
				woken()
				r.await("p", client.StateRunning)
				if status := r.Status(); status.Parking.Used != 0 {
					t.Errorf("%v of host memory is still booked", status.Parking.Used)
				}
			})
		}
	}
}

// A tenant of eight busy threads is parked by force, again and again, while three others take turns and the daemon is killed.
func TestNoCallIsLostOrFailsWhateverIsParkedWhen(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	r := newRig(t, "t4")
	churn := r.Exec(lab.Keys("name=churn memory=2Gi park-after=1s compute-limit=90%"), lab.Built(t, "test/intercept/plain/churn"), "8", "100000000", "1", "unmanaged")
	busy := lab.Start(t, churn)
	lab.AwaitHas(t, busy.Stdout, "ready")
	var done atomic.Bool
	var tenants sync.WaitGroup
	names := []string{"churn", "churn"}
	for i := range 3 {
		names = append(names, fmt.Sprint("t", i))
		p, random := r.start("memory=6Gi park-after=1s wait=1m name="+names[i+2], 5*GiB), rand.New(rand.NewPCG(1, uint64(i)))
		defer func() { p.Must("check") }()
		tenants.Go(func() {
			for ; !done.Load(); time.Sleep(time.Duration(1300+random.IntN(1000)) * time.Millisecond) {
				if _, err := p.Do("check"); err != nil {
					t.Errorf("t%d: %v", i, err)
				}
			}
		})
	}
	random := rand.New(rand.NewPCG(1, 9))
	for range 30 {
		park := lab.Start(t, r.CLI("park", names[random.IntN(len(names))]))
		if time.Sleep(time.Duration(random.IntN(400)) * time.Millisecond); random.IntN(2) == 0 {
			r.KillDaemon()
			r.StartDaemon()
		}
		r.Share("churn")
		park.Signal(syscall.SIGTERM)
	}
	done.Store(true)
	tenants.Wait()
	if parks := r.Share("churn").Parking.Parks; busy.Exited() || parks == 0 {
		t.Errorf("the busy tenant has exited, or its %d parks show nothing", parks)
	}
	r.checkNoHarm()
}
