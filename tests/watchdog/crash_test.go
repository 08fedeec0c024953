package watchdog

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/simgpu"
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
		// The wrapper lives only at the start, and a hook for moments.
		if program != "gpu-shared-runtime" {
			pause(b.random, usual)
		}
		if hit = strike(b.random, program, usual/10, done, func(pid int) bool { return !slices.Contains(b.spared, pid) }); hit {
			b.kills++
		}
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

func pause(random *rand.Rand, most time.Duration) {
	time.Sleep(time.Duration(random.Int64N(int64(most))))
}

// strike kills the next process of a program that is fair game, up to delay after it has seen it.
// It gives up when done is closed.
func strike(random *rand.Rand, program string, delay time.Duration, done <-chan struct{}, fair func(pid int) bool) bool {
	for ; ; time.Sleep(500 * time.Microsecond) {
		select {
		case <-done:
			return false
		default:
		}
		pids := lab.Running(program)
		random.Shuffle(len(pids), func(i, j int) { pids[i], pids[j] = pids[j], pids[i] })
		for _, pid := range pids {
			if !fair(pid) {
				continue
			}
			if pause(random, delay); lab.Runs(pid, program) && syscall.Kill(pid, syscall.SIGKILL) == nil {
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
		records = slices.DeleteFunc(records, func(e os.DirEntry) bool { return e.Name() == "all.usage" })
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
	for program, kills := range map[string]int{"gpu-shared": 50, "gpu-shared-runtime": 25, "gpu-shared-hook": 25, "runc": 13} {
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

// chaosCap is the cap of each tenant that comes and goes. Four fit beside the old soft tenant.
const chaosCap = 2560 * MiB

// Six clients compete for four places, and each tenant takes nearly all of its cap. So a place that
// is booked twice, or handed on too early, shows on the simulated card.
func TestKillsAtRandomUnderLoadNeverLiftACapOrOverbookACard(t *testing.T) {
	b := newBattlefield(t)
	each := 125 * *scale
	ctx, stop := context.WithCancel(t.Context())
	var load, killers sync.WaitGroup
	defer func() { stop(); killers.Wait(); load.Wait() }()
	fail := func(err error) {
		if err != nil {
			t.Error(err)
			stop()
		}
	}
	stream := uint64(100)
	newRandom := func() *rand.Rand { stream++; return rand.New(rand.NewPCG(*seed, stream)) }

	old := b.Sim.Cards()[0].Processes[0].PID
	load.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(2 * time.Millisecond) {
			fail(checkCard(b.Sim.Cards()[0], old))
		}
	})
	load.Go(func() {
		for daemon := client.New(b.StateDir()); ctx.Err() == nil; time.Sleep(50 * time.Millisecond) {
			if status, err := daemon.Status(ctx); err == nil && status.GPUs[0].Booked > status.GPUs[0].Usable {
				fail(fmt.Errorf("%v is booked of %v", status.GPUs[0].Booked, status.GPUs[0].Usable))
			}
		}
	})
	var served [2]atomic.Int64 // containers, execs
	for i := range 6 {
		random, kind := newRandom(), i%2
		start := []func() func() *exec.Cmd{b.containers, b.execs}[kind]()
		load.Go(func() {
			for ctx.Err() == nil {
				started, err := visit(random, start())
				if fail(err); started {
					served[kind].Add(1)
				}
				pause(random, 100*time.Millisecond)
			}
		})
	}

	var kills atomic.Int64
	for _, v := range []struct {
		program, argument string
		life              time.Duration
	}{
		{"gpu-shared", "exec", 100 * time.Millisecond},
		{"gpu-shared-runtime", "run", 5 * time.Millisecond},
		{"gpu-shared-hook", "", 3 * time.Millisecond},
	} {
		random := newRandom()
		killers.Go(func() {
			for range each {
				if pause(random, 400*time.Millisecond); strike(random, v.program, v.life, ctx.Done(), b.owns(v.argument)) {
					kills.Add(1)
				}
			}
		})
	}
	for i := 0; i < each && ctx.Err() == nil; i++ {
		pause(b.random, 600*time.Millisecond)
		b.KillDaemon()
		kills.Add(1)
		pause(b.random, 50*time.Millisecond)
		b.StartDaemon()
	}
	// If no tenant gets through any more, there are no hooks to kill.
	defer time.AfterFunc(5*lab.Patience*time.Duration(*scale), stop).Stop()
	killers.Wait()
	stop()
	load.Wait()

	t.Logf("%d kills, while %d containers and %d execs ran", kills.Load(), served[0].Load(), served[1].Load())
	if t.Failed() {
		return
	}
	if int(kills.Load()) != 4*each || int(min(served[0].Load(), served[1].Load())) < each/10 {
		t.Error("too little happened for the test to show anything")
	}
	for _, name := range b.runc.Containers() {
		if strings.HasPrefix(name, "chaos") {
			lab.Output(t, b.runc.Plain("delete", "--force", name))
		}
	}
	b.settle()
	checkKills(t, b.Node)
}

// owns gives a test for this node's processes that have an argument, if one is given.
func (b *battlefield) owns(argument string) func(pid int) bool {
	has := func(pid int, file, entry string) bool {
		data, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, file))
		return slices.Contains(strings.Split(string(data), "\x00"), entry)
	}
	return func(pid int) bool {
		return has(pid, "environ", "GPU_SHARED_STATE_DIR="+b.StateDir()) && (argument == "" || has(pid, "cmdline", argument))
	}
}

var chaosRequest = lab.Request{"memory": fmt.Sprint(chaosCap/MiB, "Mi"), "isolation": "soft"}

// containers gives a source of commands, each of which runs one container anew, as an engine restarts it.
func (b *battlefield) containers() func() *exec.Cmd {
	bundle := b.runc.Bundle(lab.Container{Name: fmt.Sprint("chaos", b.random.Uint32()), Request: chaosRequest})
	spec := lab.ReadFile(b.t, bundle.Config())
	return func() *exec.Cmd {
		if slices.Contains(b.runc.Containers(), bundle.Name) {
			_ = b.runc.Plain("delete", "--force", bundle.Name).Run() // the next run fails if this did
		}
		lab.WriteFile(b.t, bundle.Config(), spec, 0o644)
		return bundle.Run()
	}
}

// execs is the same for `exec`. The probe starts late, and so at times after its exec was killed.
func (b *battlefield) execs() func() *exec.Cmd {
	probe := lab.Built(b.t, "test/probe")
	return func() *exec.Cmd { return b.Exec(chaosRequest, "sh", "-c", `sleep 0.05; "$0"; true`, probe) }
}

// visit runs a tenant, which may be refused or killed before it starts. One that starts must get
// what is inside its cap, and no more.
func visit(random *rand.Rand, cmd *exec.Cmd) (started bool, err error) {
	// A pipe of cmd's own would be closed when `exec` is killed, though its children still use it.
	theirs, ours, err := socketPair()
	if err != nil {
		return false, err
	}
	defer ours.Close()
	var stderr strings.Builder
	cmd.Stdin, cmd.Stdout, cmd.Stderr = theirs, theirs, &stderr
	if err := errors.Join(cmd.Start(), theirs.Close(), ours.SetDeadline(time.Now().Add(lab.Patience))); err != nil {
		return false, err
	}
	_, _ = fmt.Fprintf(ours, "context 0\nalloc %d\nalloc %d\n", chaosCap-512*MiB, GiB) // it may have gone already
	var replies []string
	for lines := bufio.NewScanner(ours); len(replies) < 3 && lines.Scan(); {
		replies = append(replies, lines.Text())
	}
	if started = len(replies) > 0; started {
		pause(random, 200*time.Millisecond)
	}
	_ = ours.CloseWrite()
	if _, err := io.Copy(io.Discard, ours); errors.Is(err, os.ErrDeadlineExceeded) {
		return started, errors.Join(fmt.Errorf("%v hangs", cmd), cmd.Process.Kill())
	}
	_ = cmd.Wait() // any status can follow a kill
	if started && (len(replies) < 3 || replies[0] != "ok" || !strings.HasPrefix(replies[1], "ok") || replies[2] != "error 2") {
		return true, fmt.Errorf("%v: a context, an allocation inside the cap and one past it gave %q; stderr: %s", cmd, replies, &stderr)
	}
	return started, nil
}

func socketPair() (*os.File, *net.UnixConn, error) {
	fds, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, err
	}
	ours := os.NewFile(uintptr(fds[1]), "ours")
	defer ours.Close()
	conn, err := net.FileConn(ours)
	if err != nil {
		return nil, nil, err
	}
	return os.NewFile(uintptr(fds[0]), "theirs"), conn.(*net.UnixConn), nil
}

// checkCard goes by the simulator's figures, in which each tenant is one process. old has a cap of 4Gi.
func checkCard(card simgpu.Card, old int) error {
	var promised uint64
	for _, p := range card.Processes {
		limit := uint64(chaosCap)
		if p.PID == old {
			limit = 4 * GiB
		}
		if p.Memory > limit {
			return fmt.Errorf("process %d holds %d MiB, past its cap of %d", p.PID, p.Memory/MiB, limit/MiB)
		}
		if p.Dead {
			promised += p.Memory
		} else if p.Memory > 0 {
			promised += limit
		}
	}
	if usable := card.Total - card.Reserved; promised > usable {
		return fmt.Errorf("the running tenants' caps and the dead ones' memory come to %d MiB of %d: %+v", promised/MiB, usable/MiB, card.Processes)
	}
	return nil
}

func TestKillsUnderContainerdLeaveNoShareNoPartitionAndNoShim(t *testing.T) {
	for program, kills := range map[string]int{shim: 25, "containerd": 5} {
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
