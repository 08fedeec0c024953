package watchdog

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/limiter/share"
	"gpu-shared.io/gpu-shared/tests/lab"
)

// These tests run alone: they find their victims by program, among all that the sandbox has started.

const shim = "containerd-shim-gpu-shared-v2"

// battlefield is a node with a soft and a partitioned tenant, which no crash may disturb.
type battlefield struct {
	*lab.Node
	t      *testing.T
	runc   *lab.Runc
	random *rand.Rand
	old    []container
	shares []share.Share

	spared []int                    // the old tenants' runc
	usual  map[string]time.Duration // how long each kind of work takes
	kills  int
}

func newBattlefield(t *testing.T) *battlefield {
	lab.Slow(t)
	b := &battlefield{Node: lab.StartNode(t, "t4,a100+mig"), t: t, random: rand.New(rand.NewPCG(*seed, 4))}
	b.runc = b.Runc()
	for _, isolation := range []string{"soft", "mig"} {
		c := run(t, b.runc, isolation, lab.Request{"memory": "4Gi", "isolation": isolation})
		c.Context(0)
		b.old, b.shares = append(b.old, c), append(b.shares, shareOf(t, b.Node, isolation).Share)
	}
	b.spared, b.usual = lab.Running("runc"), map[string]time.Duration{}
	return b
}

// request gives one that fits only if nothing has leaked.
func (b *battlefield) request() lab.Request {
	if b.random.IntN(2) == 0 {
		return lab.Request{"memory": "11Gi", "isolation": "soft"}
	}
	return lab.Request{"memory": "19Gi", "compute": "50", "isolation": "mig"}
}

// during runs work, and meanwhile tries to kill a program at a random point of it. The first work
// of each kind runs undisturbed, to show how long it takes.
func (b *battlefield) during(kind, program string, work func()) (hit bool) {
	start, done := time.Now(), make(chan struct{})
	go func() {
		defer close(done)
		work()
	}()
	if usual, known := b.usual[kind]; known {
		hit = b.strike(program, usual, done)
	} else {
		<-done
		b.usual[kind] = time.Since(start)
	}
	if hit && program == "gpu-shared" {
		b.Daemon.Wait()
		b.StartDaemon()
	}
	<-done
	return hit
}

func (b *battlefield) strike(program string, usual time.Duration, done <-chan struct{}) bool {
	pause := func(most time.Duration) { time.Sleep(time.Duration(b.random.Int64N(int64(most)))) }
	// The wrapper lives only at the start, and a hook for moments.
	if program != "gpu-shared-runtime" {
		pause(usual)
	}
	for ; ; time.Sleep(200 * time.Microsecond) {
		select {
		case <-done:
			return false
		default:
		}
		for _, pid := range lab.Running(program) {
			if slices.Contains(b.spared, pid) {
				continue
			}
			if pause(usual / 10); lab.Runs(pid, program) && syscall.Kill(pid, syscall.SIGKILL) == nil {
				b.kills++
				return true
			}
		}
	}
}

// settle waits until the node holds the old tenants' shares, one for each named container, and no more.
func (b *battlefield) settle(containers ...string) {
	t := b.t
	t.Helper()
	status := b.AwaitShares(len(b.shares) + len(containers))
	partitions := 0
	for i, s := range status.Shares {
		if i < len(b.shares) && (s.ID != b.shares[i].ID || !slices.Equal(s.GPUs, b.shares[i].GPUs)) ||
			i >= len(b.shares) && s.Owner.ID != containers[i-len(b.shares)] || !s.Bound {
			t.Fatalf("the shares are %+v, want %+v and those of %v", status.Shares, b.shares, containers)
		}
		if s.Partitioned() {
			partitions++
		}
	}
	lab.Await(t, "spare partitions to go", func() bool { return len(b.Sim.Cards()[1].Instances) == partitions })
	lab.Await(t, "spare files to go", func() bool {
		records, _ := os.ReadDir(b.StateDir() + "/ledger")
		pages, _ := os.ReadDir(b.StateDir() + "/shares")
		return len(records) == len(status.Shares)+partitions && len(pages) == len(status.Shares)-partitions
	})
	for _, c := range b.old {
		c.Free(c.Alloc(GiB))
	}
}

// fight repeats round until it has killed that many times.
func (b *battlefield) fight(kills int, round func(name string)) {
	rounds := 0
	for ; b.kills < kills**scale; rounds++ {
		if round(fmt.Sprint("round", rounds)); rounds > 50+20*b.kills {
			b.t.Fatalf("only %d kills in %d rounds", b.kills, rounds)
		}
	}
	b.t.Logf("%d kills in %d rounds", b.kills, rounds)
	checkKills(b.t, b.Node)
}

func TestKillsUnderRuncLoseLeakAndDoubleNothing(t *testing.T) {
	for program, kills := range map[string]int{"gpu-shared": 200, "gpu-shared-runtime": 100, "gpu-shared-hook": 100, "runc": 50} {
		t.Run(program, func(t *testing.T) {
			b := newBattlefield(t)
			b.fight(kills, func(name string) {
				bundle := b.runc.Bundle(lab.Container{Name: name, Request: b.request()})
				defer bundle.Remove()
				var err error
				if hit := b.during("create", program, func() { err = bundle.Create() }); err == nil {
					b.settle(name)
					b.during("delete", program, func() { _ = b.runc.Command("delete", "--force", name).Run() })
				} else if !hit {
					t.Fatalf("an undisturbed create failed: %v", err)
				}
				_ = b.runc.Plain("delete", "--force", name).Run() // as an engine does after a failure
				b.settle()
			})
		})
	}
}

func TestKillsUnderContainerdLeaveNoShareNoPartitionAndNoShim(t *testing.T) {
	for program, kills := range map[string]int{shim: 100, "containerd": 20} {
		t.Run(program, func(t *testing.T) {
			b := newBattlefield(t)
			engine := b.Containerd("2")
			b.fight(kills, func(name string) {
				cmd := engine.Run(lab.Container{Name: name, Request: b.request(), Args: []string{"true"}})
				var out []byte
				var err error
				hit := b.during("run", program, func() { out, err = cmd.CombinedOutput() })
				if err != nil && !hit {
					t.Fatalf("an undisturbed run failed: %v: %s", err, out)
				}
				if hit && program == "containerd" {
					engine.Daemon.Wait()
					engine.Start()
				}
				lab.Await(t, "the container and its shim to go", func() bool {
					_ = engine.Command("tasks", "delete", "--force", name).Run()
					_ = engine.Command("containers", "delete", name).Run()
					return len(lab.Running(shim)) == 0
				})
				b.settle()
			})
		})
	}
}

// When `start` is killed just after it has forked, containerd closes the log and removes the
// bundle. Random kills seldom fall so that the new shim comes to the log between the two.
func TestAShimEndsThoughNobodyEverReadsItsLog(t *testing.T) {
	lab.NeedSandbox(t)
	bundle := lab.TempDir(t)
	log := filepath.Join(bundle, "log")
	lab.WriteFile(t, filepath.Join(bundle, "config.json"), "{}", 0o644)
	lab.Check(t, syscall.Mkfifo(log, 0o600))
	start := exec.Command(lab.Built(t, "bin/"+shim), "-namespace", "lab", "-id", "unread", "-address", bundle+"/containerd.sock", "start")
	start.Dir = bundle
	lab.Output(t, start)

	pids := lab.Running(shim)
	if len(pids) != 1 {
		t.Fatalf("the shims are %v, want one", pids)
	}
	lab.Await(t, "the shim to come to its log", func() bool {
		descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pids[0]))
		return slices.ContainsFunc(descriptors, func(path string) bool {
			target, _ := os.Readlink(path)
			return target == log
		})
	})
	lab.Check(t, os.RemoveAll(bundle))
	lab.Await(t, "the shim to go", func() bool { return !lab.Runs(pids[0], shim) })
}
