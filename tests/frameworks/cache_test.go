package frameworks

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

func TestABorrowerGivesItsCacheBackAndLives(t *testing.T) {
	eachAllocator(t, func(_ *testing.T, r rig, allocator string) {
		owner, n := r.owner("memory=12Gi"), r.notebook(borrower, allocator)
		n.Must("names = set(globals())")
		for _, state := range []string{"pass", "in_background(lambda: live[200:].add_(1))"} {
			n.Must("peak(8); %s", state)
			owner.Free(owner.Alloc(11 * GiB))
		}
		n.Must("assert set(globals()) - names <= {'names', 'answer', 'figures'}")
		n.Must("assert is_marked(live)")
		n.checkSilent()
		r.checkNoHarm()
	})
}

func TestTwelveNotebooksEachPeakAtEightGiInTurn(t *testing.T) {
	t.Parallel()
	r := newRig(t, "t4")
	var notebooks []notebook
	for i := range 12 {
		notebooks = append(notebooks, r.notebook("memory=1Gi memory-limit=12Gi", []string{native, expandable, async}[i%3]))
	}
	for range 2 {
		for _, n := range notebooks {
			n.Must("peak(8)")
		}
	}
	for _, n := range notebooks {
		n.checkWhole()
		n.checkSilent()
	}
	r.checkNoHarm()
}

func TestACacheIsLeftAloneUntilAnotherNeedsTheMemory(t *testing.T) {
	t.Parallel()
	r := newRig(t, "t4")
	owner, within, n := r.owner("memory=9Gi"), r.notebook("memory=2Gi", native), r.notebook("memory=1Gi", native)
	within.Must("asks = count_asks(); peak(1)")
	n.Must("asks = count_asks()")
	// It becomes a borrower only after it has started.
	r.run("set", string(r.Status().Shares[2].ID), "--memory-limit", "12Gi")
	n.Must("peak(8)")
	owner.Alloc(2 * GiB)
	n.runsOut("tensor(12 * GiB)")
	n.Must("peak(8); assert not asks")
	owner.Alloc(6 * GiB)
	n.Must("assert asks")
	within.Must("assert not asks")
	r.checkNoHarm()
}

func TestABorrowerIsStillKilledForLiveTensors(t *testing.T) {
	t.Parallel()
	r := newRig(t, "t4")
	owner, n := r.owner("memory=12Gi"), r.notebook(borrower, native)
	n.Must("held = tensor(8 * GiB)")
	owner.Alloc(11 * GiB)
	if status := n.Wait(); status != 128+int(syscall.SIGKILL) {
		t.Errorf("it ended with status %d", status)
	}
}

func TestAskingMakesNoContextOnAnotherCard(t *testing.T) {
	t.Parallel()
	r := newRig(t, "t4,t4")
	owner := probe.Start(t, r.Exec(lab.Keys("gpus=2 memory=12Gi"))).Context(1)
	n := probe.Start(t, r.Exec(lab.Keys("gpus=2 "+borrower), r.python(native, "notebook.py")...))
	n.Must("torch.cuda.set_device(1); peak(8, 1)")
	owner.Alloc(11 * GiB)
	n.Must("assert not torch._C._cuda_hasPrimaryContext(0) and not torch.cuda.memory_reserved(1)")
}

// CuPy has NVIDIA's runtime linked into it, so only a card can run the real one.
func TestCuPysPoolIsAskedWhateverPyTorchRaises(t *testing.T) {
	t.Parallel()
	r := newRig(t, "t4")
	owner, n := r.owner("memory=12Gi"), r.notebook(borrower, native)
	n.Must("from unittest.mock import Mock; cupy = sys.modules['cupy'] = Mock()")
	n.Must("cupy.get_default_memory_pool().free_all_blocks = torch.cuda.empty_cache")
	n.Must("torch.cuda.empty_cache = Mock(side_effect=RuntimeError); peak(8)")
	owner.Alloc(11 * GiB)
	n.Must("cupy.cuda.Device.assert_called_with(0); torch.cuda.empty_cache.assert_called()")
	n.checkWhole()
	n.checkSilent()
}

// pester asks a share for its cache as the daemon does, but without pause and for no need, until the test ends.
func (r rig) pester(ctx context.Context, name string) {
	const trimsAt, futexWake = 128 + 84, 1
	file, err := os.OpenFile(filepath.Join(r.StateDir(), "shares", string(r.share(name).ID), "limits"), os.O_RDWR, 0)
	lab.Check(r.t, err)
	defer file.Close()
	page, err := unix.Mmap(int(file.Fd()), 0, 4096, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	lab.Check(r.t, err)
	go func() {
		for trims := unsafe.Pointer(&page[trimsAt]); ctx.Err() == nil; time.Sleep(200 * time.Microsecond) {
			(*atomic.Uint32)(trims).Add(1)
			_, _, _ = unix.Syscall(unix.SYS_FUTEX, uintptr(trims), futexWake, 1<<30)
		}
	}()
}

func TestAskingDisturbsNoThreadForkOrCapture(t *testing.T) {
	eachAllocator(t, func(t *testing.T, r rig, allocator string) {
		// The build for parking has the longer way to the driver.
		n := r.notebook(borrower+" park-after=1h", allocator)
		n.Must("import warnings; warnings.simplefilter('ignore', DeprecationWarning)") // any fork beside a thread gets one
		r.pester(t.Context(), "borrower")
		n.Must("while_asked(100, lambda: capture(lambda: time.sleep(0.001)))")
		if allocator != async { // with which no child may drop a tensor
			n.Must("while_asked(30, fork)")
		}
		n.Must("from concurrent.futures import ThreadPoolExecutor; pool = ThreadPoolExecutor(4)")
		n.Must("while_asked(100, lambda: all(pool.map(lambda i: is_marked(marked(i * MiB)), range(1, 40, 5))) or 1 / 0)")
		n.checkSilent()
		for range 3 {
			r.run("park", "borrower")
			n.Must("peak(3)")
		}
		n.checkWhole()
		r.checkNoHarm()
	})
}

func TestAnInterpreterEndsAsItWouldWhileItIsAsked(t *testing.T) {
	t.Parallel()
	for name, cell := range map[string]string{
		"inside PyTorch": "sys.word = LastWord(); count_asks(2); [time.sleep(0.01) for _ in iter(lambda: being_asked, [None])]; sys.exit(7)",
		// Frees wait for the kernel, so the thread is inside PyTorch when the exit begins.
		"C's exit":           "peak(1); torch.cuda._sleep(300_000_000); time.sleep(0.01); ctypes.PyDLL(None).exit(7)",
		"threads outlive it": "asks = count_asks(); threading.Timer(0.2, lambda: (asks.clear(), time.sleep(0.5), asks or os._exit(1))).start(); sys.exit(7)",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, "t4")
			n := r.notebook(borrower, async)
			r.pester(t.Context(), "borrower")
			_, _ = n.Do("%s", cell) // it ends before it answers
			if status := n.Wait(); status != 7 {
				t.Errorf("it ended with status %d", status)
			}
			n.checkSilent()
		})
	}
	t.Run("first asked in an exit handler", func(t *testing.T) {
		t.Parallel()
		r := newRig(t, "t4")
		n := r.notebook(borrower, native)
		n.Must("asks = count_asks(); import atexit; atexit.register(lambda: (print('ok', flush=True), time.sleep(1), asks and os._exit(1)))")
		n.Must("sys.exit(7)")
		r.pester(t.Context(), "borrower")
		if status := n.Wait(); status != 7 {
			t.Errorf("it ended with status %d", status)
		}
		n.checkSilent()
	})
}

func TestAnOwnerWaitsALittleForABorrowerThatCannotAnswerYet(t *testing.T) {
	t.Parallel()
	for name, cell := range map[string]string{
		"capture":     "capture(lambda: (print('ok', flush=True), time.sleep(0.5)))",
		"interpreter": "ctypes.PyDLL(None).write(1, b'ok\\n', 3), ctypes.PyDLL(None).usleep(500_000)",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, "t4")
			owner, n := r.owner("memory=12Gi"), r.notebook(borrower, native)
			n.Must("peak(8); %s", cell)
			owner.Alloc(11 * GiB)
			if status := n.Close(); status != 0 {
				t.Errorf("it ended with status %d", status)
			}
			n.checkSilent()
		})
	}
}

func TestAnInterpreterThatIsHeldForGoodHoldsNobodyElseUp(t *testing.T) {
	t.Parallel()
	r := newRig(t, "t4")
	pipe := filepath.Join(lab.TempDir(t), "pipe")
	lab.Check(t, unix.Mkfifo(pipe, 0o600))
	owner := r.owner("memory=10Gi")
	plain, parks := r.notebook("name=plain memory=1Gi memory-limit=12Gi", native), r.notebook(borrower+" park-after=1h", native)
	for _, n := range []notebook{plain, parks} {
		n.Must("peak(6); hold_interpreter_until(%q)", pipe)
	}
	held := owner.Alloc(9*GiB + 700*MiB)
	if status, state := plain.Wait(), r.share("borrower").State; fmt.Sprint(status, state) != fmt.Sprint(137, client.StateParked) {
		t.Errorf("one ended with status %d, and the one with park-after is %s", status, state)
	}
	owner.Free(held)
	lab.WriteFile(t, pipe, "", 0o600)
	parks.checkWhole()
}
