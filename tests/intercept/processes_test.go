package intercept

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func TestAKilledProcessReturnsItsMemoryAndTheOthersChargesStand(t *testing.T) {
	eachBuild(t, oneCard, func(t *testing.T, r *rig) {
		first, middle, last := r.process(), r.process(), r.process()
		first.alloc(100 * MiB)
		middle.alloc(400 * MiB)
		last.alloc(200 * MiB)
		middle.Stop(syscall.SIGKILL)

		// A live process that bears the dead one's pid must not keep its slot alive.
		rewrite(t, r.path("usage"), int64(r.slotOffset(1)), binary.NativeEndian.AppendUint32(nil, uint32(last.pid))...)
		first.alloc(ceiling - 2*contextCost - 300*MiB)
		first.refused(2 * MiB)
		r.holds(last, contextCost+200*MiB)
	})
}

func TestAForkedChildNeitherKeepsNorTouchesItsParentsSlot(t *testing.T) {
	eachBuild(t, oneCard, func(t *testing.T, r *rig) {
		parent, other := r.process(), r.process()
		address := parent.alloc(512 * MiB)
		parent.Must("fork")
		if _, err := parent.try("cuMemFree_v2", address); err == nil {
			t.Error("a forked child freed its parent's memory")
		}
		_, _ = parent.try("cuDevicePrimaryCtxReset_v2", 0) // Only its effect matters.
		parent.Must("leave")
		r.holds(parent, contextCost+512*MiB)
		other.refused(512 * MiB)

		parent.Must("orphan")
		parent.Stop(syscall.SIGKILL)
		other.alloc(room)
	})
}

func TestAChildForkedBeforeCUDAStartsHasItsOwnSlot(t *testing.T) {
	eachBuild(t, oneCard, func(t *testing.T, r *rig) {
		c := r.start()
		c.symbol("cuInit")
		c.nvml(0)
		c.Must("fork")
		c.context(0)
		c.alloc(512 * MiB)
		equal(t, "the child's charge", r.charge(0, c.PID()), contextCost+512*MiB)
		c.Must("leave")
		c.context(0)
		c.alloc(room)
	})
}

func TestExecGivesUpTheSlotAndClosingDescriptorsDoesNot(t *testing.T) {
	eachBuild(t, oneCard, func(t *testing.T, r *rig) {
		c, other := r.process(), r.process()
		c.alloc(512 * MiB)
		c.Must("close-all")
		other.refused(512 * MiB)
		c.Must("exec")
		c.context(0)
		equal(t, "the charge", r.charge(0, c.pid), contextCost)
		equal(t, "free memory", other.free(), room-contextCost)
	})
}

func TestAProcessStoppedWhileClearingASlotHoldsNobodyUp(t *testing.T) {
	r := newRig(t, plain, oneCard)
	dead, c := r.process(), r.process()
	dead.alloc(512 * MiB)
	dead.Stop(syscall.SIGKILL)
	r.lockSlots(unix.F_RDLCK, 0, 1)
	c.alloc(512 * MiB)
	r.process().alloc(2 * MiB)
}

// lockSlots holds a lock on the slots in [from, to) until the test ends.
func (r *rig) lockSlots(kind int16, from, to int) {
	file, err := os.OpenFile(r.path("usage"), os.O_RDWR, 0)
	lab.Check(r.t, err)
	r.t.Cleanup(func() { file.Close() })
	lab.Check(r.t, unix.FcntlFlock(file.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{
		Type: kind, Start: int64(r.slotOffset(from)), Len: int64(r.slotOffset(to) - r.slotOffset(from)),
	}))
}

func TestPastTheLastSlotAProcessIsRefusedAndToldWhy(t *testing.T) {
	eachBuild(t, oneCard, func(t *testing.T, r *rig) {
		r.lockSlots(unix.F_WRLCK, 0, maxSlots-1)
		last, extra := r.process(), r.start()
		equal(t, "the slot", r.accounts(0)[0].slot, maxSlots-1)
		extra.call("cuInit", 0)
		extra.fails(outOfMemory, "cuDevicePrimaryCtxRetain", out, 0)
		extra.fails(outOfMemory, "cuMemCreate", out, 2*MiB, properties(pinned, onDevice, 0), 0)
		last.Close()
		extra.context(0)
		extra.said("already has 2048 processes")
	})
}

func TestAThousandProcessesThatStartAtOnceShareOneCap(t *testing.T) {
	lab.Slow(t)
	const processes, each = 1024, 2 * MiB
	r := newRig(t, plain, oneCard)
	r.sim.Tune(func(k *simgpu.Knobs) { k.SetContextCost(0) })
	r.limit(0).contextCost.Store(0)
	r.limit(0).cap.Store(processes*each + 128*MiB)
	callers := make([]*caller, processes)
	for i := range callers {
		callers[i] = r.start()
	}
	var racing sync.WaitGroup
	for _, c := range callers {
		racing.Go(func() {
			for _, line := range []string{"cuInit 0", "cuCtxCreate_v2 {0} 0 0", fmt.Sprint("cuMemAlloc_v2 {0} ", each)} {
				if _, err := c.Do("0 %s", line); err != nil {
					t.Errorf("%s: %v", line, err)
				}
			}
		})
	}
	racing.Wait()
	equal(t, "the number of slots taken", len(r.accounts(0)), processes)
	equal(t, "the card's use", r.sim.Cards()[0].Used, processes*each)
	callers[0].refused(each)
	callers[1].Stop(syscall.SIGKILL)
	callers[0].alloc(each)
}

// A churner is a running c/churn.c.
type churner struct {
	*lab.Process
	pid   int
	lines *bufio.Reader
	input io.Closer
}

func (r *rig) churn(threads, calls, seed int) *churner {
	r.t.Helper()
	cmd := r.program("churn", fmt.Sprint(threads), fmt.Sprint(calls), fmt.Sprint(seed))
	input, err := cmd.StdinPipe()
	lab.Check(r.t, err)
	output, err := cmd.StdoutPipe()
	lab.Check(r.t, err)
	p := watch(r.t, func() *lab.Process { return lab.Start(r.t, cmd) })
	return &churner{Process: p, pid: cmd.Process.Pid, lines: bufio.NewReader(output), input: input}
}

func (c *churner) expect(t *testing.T, word string) {
	t.Helper()
	line, _ := c.lines.ReadString('\n')
	if !strings.HasPrefix(line, word) {
		t.Fatalf("got %q, want %q; status %d: %s", line, word, c.Wait(), c.Stderr())
	}
}

func TestAMillionMixedCallsOnSixteenThreadsEndAtTheBaseline(t *testing.T) {
	eachBuild(t, simgpu.Config{Models: "t4", Instant: true}, func(t *testing.T, r *rig) {
		calls := 1_000_000
		if r.build != plain || testing.Short() {
			calls /= 10
		}
		r.limit(0).cap.Store(4 * GiB)
		c := r.churn(16, calls/16, 1)
		c.expect(t, "ready")
		c.expect(t, "done")
		r.holds(&caller{pid: c.pid}, contextCost)
		equal(t, "busy", r.accounts(0)[0].busy, 0)
		lab.Check(t, c.input.Close())
		equal(t, "the exit status", c.Wait(), 0)
	})
}

func TestOfTwoProcessesThatRaceForTheLastRoomOneGetsIt(t *testing.T) {
	eachBuild(t, oneCard, func(t *testing.T, r *rig) {
		racers := []*caller{r.process(), r.process()}
		for range 200 {
			var racing sync.WaitGroup
			won := make([][]string, len(racers))
			for i, c := range racers {
				racing.Go(func() { won[i], _ = c.Do("0 cuMemAlloc_v2 {0} %d", 512*MiB) })
			}
			racing.Wait()
			equal(t, "the number of winners", len(won[0])+len(won[1]), 1)
			winner := len(won[1])
			racers[winner].Must("0 cuMemFree_v2 %s", won[winner][0])
		}
	})
}

func TestWorkersKilledAtRandomLeaveTheTotalsRight(t *testing.T) {
	kills := 1000
	if testing.Short() {
		kills = 50
	}
	t.Parallel()
	r := newRig(t, plain, oneCard)
	steady := r.process()
	steady.alloc(100 * MiB)
	stopped := r.churn(1, 1<<30, 0)
	stopped.expect(t, "ready")
	stopped.Signal(syscall.SIGSTOP)
	t.Cleanup(func() { stopped.Signal(syscall.SIGKILL) })

	dice := rand.New(rand.NewPCG(1, 2))
	workers := make([]*churner, 3)
	for i := range kills + len(workers) {
		if worker := workers[i%len(workers)]; worker != nil {
			time.Sleep(time.Duration(dice.IntN(1000)) * time.Microsecond)
			equal(t, "a worker's status", worker.Stop(syscall.SIGKILL), 128+int(syscall.SIGKILL))
		}
		if i < kills {
			workers[i%len(workers)] = r.churn(2, 1<<30, i)
		}
	}
	left := room - 100*MiB - r.charge(0, stopped.pid)
	equal(t, "free memory", steady.free(), left)
	stopped.Stop(syscall.SIGKILL)
	steady.alloc(room - 100*MiB)
	r.holds(steady, ceiling)
}
