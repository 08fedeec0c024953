package watchdog

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

// BenchmarkOverrunToKill times from before the allocation is asked for until the process has ended,
// which is a little more than from the overrun to the signal.
func BenchmarkOverrunToKill(b *testing.B) {
	node := lab.StartNode(b, "rtx2080ti")
	node.Sim.Tune((*simgpu.Knobs).SetRealCosts)
	runc := node.Runc()
	tenant := run(b, runc, "tenant", memory("1Gi"))
	run(b, runc, "neighbour", memory("4Gi")).Context(0).Fill()
	random := rand.New(rand.NewPCG(*seed, 0))
	var times []float64
	for b.Loop() {
		rogue, pid := tenant.rogue()
		pidfd, err := unix.PidfdOpen(pid, 0)
		lab.Check(b, err)
		time.Sleep(time.Duration(random.Int64N(int64(100 * time.Millisecond)))) // to any point between samples

		start := time.Now()
		_, _ = rogue.Do("alloc %d", GiB)
		for ended := 0; ended < 1 && time.Since(start) < lab.Patience; {
			ended, _ = unix.Poll([]unix.PollFd{{Fd: int32(pidfd), Events: unix.POLLIN}}, 1000)
		}
		times = append(times, time.Since(start).Seconds()*1000)
		lab.Check(b, unix.Close(pidfd))
		checkKilled(b, rogue)
	}
	slices.Sort(times)
	b.ReportMetric(times[len(times)/2], "p50-ms")
	b.ReportMetric(times[(len(times)*99+99)/100-1], "p99-ms")
	b.ReportMetric(times[len(times)-1], "max-ms")
	b.ReportMetric(0, "ns/op")
}

// sumOfThreads adds up the first figure after a label, in one of the files that each thread has.
func sumOfThreads(t testing.TB, pid int, file, label string) (sum int64) {
	t.Helper()
	paths, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/%s", pid, file))
	lab.Check(t, err)
	for _, path := range paths {
		text, _ := os.ReadFile(path)
		sum += figureAfter(t, string(text), label)
	}
	return sum
}

func figureAfter(t testing.TB, text, label string) (figure int64) {
	t.Helper()
	_, rest, _ := strings.Cut(text, label)
	_, err := fmt.Sscan(rest, &figure)
	lab.Check(t, err)
	return figure
}

// measureDaemon gives all of the daemon's CPU time, that inside the simulated NVML too.
func measureDaemon(b *testing.B, node *lab.Node, name string, meanwhile func()) {
	daemon := node.Daemon.HostPID()
	b.Run(name, func(b *testing.B) {
		for b.Loop() {
			start, before := time.Now(), sumOfThreads(b, daemon, "schedstat", "")
			for time.Since(start) < 20*time.Second {
				meanwhile()
			}
			b.ReportMetric(100*float64(sumOfThreads(b, daemon, "schedstat", "")-before)/float64(time.Since(start)), "%-of-a-core")
		}
		status := lab.ReadFile(b, fmt.Sprintf("/proc/%d/status", daemon))
		b.ReportMetric(float64(figureAfter(b, status, "VmHWM:"))/1024, "peak-MiB")
		b.ReportMetric(0, "ns/op")
	})
}

func rest() { time.Sleep(time.Second) }

func BenchmarkDaemonAtItsLimits(b *testing.B) {
	node := lab.StartNode(b, strings.Repeat("h100,", 15)+"h100")
	for i := range 1024 {
		_, err := client.New(node.StateDir()).Grant(b.Context(), client.Ask{
			Owner:   share.Owner{Kind: share.KindClaim, ID: fmt.Sprint(i)},
			Request: share.Request{Memory: share.Memory{Bytes: 64 * share.MiB}, GPUs: 16},
		})
		lab.Check(b, err)
	}
	node.Sim.Tune((*simgpu.Knobs).SetRealCosts)
	time.Sleep(3 * time.Second) // to come to rest
	measureDaemon(b, node, "shares=1024/gpus=16/idle", rest)
}

func BenchmarkDaemonWithAFullQueue(b *testing.B) {
	node := lab.StartNode(b, "t4")
	daemon := client.New(node.StateDir())
	for i := range 1 + 2048 {
		go func() {
			_, _ = daemon.Grant(b.Context(), client.Ask{
				Owner:   share.Owner{Kind: share.KindContainer, ID: fmt.Sprint(i)},
				Request: share.Request{Memory: share.Memory{Bytes: 12 * share.GiB}, Wait: new(share.Forever)},
			})
		}()
		time.Sleep(5 * time.Millisecond)
	}
	lab.Await(b, "a full queue", func() bool { return len(node.Status().Queue) == 2048 })
	node.Sim.Tune((*simgpu.Knobs).SetRealCosts)
	last := node.Status().Queue[2047]
	time.Sleep(time.Minute) // until calls that are held for longer than any timeout are answered
	measureDaemon(b, node, "waiting=2048", rest)
	if queue := node.Status().Queue; len(queue) != 2048 || queue[2047].ID != last.ID {
		b.Errorf("requests have lost their places: %d wait", len(queue))
	}
}

func BenchmarkDaemon(b *testing.B) {
	const processesEach = 8
	node := lab.NewNode(b, strings.Repeat("h100,", 7)+"h100")
	node.Sim.Tune(func(k *simgpu.Knobs) { k.SetContextCost(16 * MiB) })
	node.StartDaemon()
	runc := node.Runc()
	script := fmt.Sprintf(`for i in $(seq %d); do probe "context 0" "alloc %d" wait >/dev/null & done; exec probe`, processesEach, 64*MiB)
	var shells []*probe.Probe
	for _, count := range []int{0, 64, 256} {
		for len(shells) < count {
			shells = append(shells, probe.Start(b, runc.Run(lab.Container{Request: memory("2Gi"), Args: []string{"sh", "-c", script}})))
		}
		lab.Await(b, "every process to have allocated", func() bool {
			var used uint64
			for _, card := range node.Sim.Cards() {
				used += card.Used
			}
			return used == uint64(count*processesEach*80*MiB)
		})
		node.Sim.Tune((*simgpu.Knobs).SetRealCosts)
		time.Sleep(3 * time.Second) // to come to rest
		measureDaemon(b, node, fmt.Sprintf("shares=%d/processes=%d", count, count*processesEach), rest)
	}

	// Shares are spread, so the first are one to a card.
	growers := shells[:len(node.Sim.Cards())]
	for _, p := range growers {
		p.Context(0)
	}
	measureDaemon(b, node, "shares=256/every-card-changing", func() {
		for _, p := range growers {
			p.Alloc(2 * MiB)
		}
		time.Sleep(40 * time.Millisecond)
	})
	checkKills(b, node)
}

func TestDaemonWithNoSharesDoesNotPoll(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4,a100+mig")
	runc := node.Runc()
	run(t, runc, "soft", lab.Request{"memory": "1Gi", "compute-limit": "50"}).Context(0).Close()
	run(t, runc, "mig", memory("1Gi")).Context(0).Close()
	node.AwaitEmpty()
	wakes := func() int64 { return sumOfThreads(t, node.Daemon.HostPID(), "status", "\nvoluntary_ctxt_switches:") }
	lab.Await(t, "a time of two seconds in which no thread of the daemon wakes", func() bool {
		before := wakes()
		time.Sleep(2 * time.Second)
		return wakes() == before
	})
}
