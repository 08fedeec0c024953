package frameworks

import (
	"path/filepath"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
)

func TestOnlyWhatIsLiveIsParkedAndItWakesInsideItsGuarantee(t *testing.T) {
	eachAllocator(t, func(t *testing.T, r rig, allocator string) {
		n := r.notebook(borrower+" park-after=1h", allocator)
		n.Must("peak(8)")
		r.run("park", "borrower")
		if image := r.share("borrower").Parking.HostMemory; image > 256*MiB {
			t.Errorf("%v was parked", image)
		}
		r.owner("memory=13Gi").Fill()
		n.checkWhole()
		r.checkNoHarm()
	})
}

func TestBeingAskedForItsCacheDoesNotMakeAnIdleTenantBusy(t *testing.T) {
	t.Parallel()
	r := newRig(t, "t4")
	n := r.notebook("name=idle memory=10Gi park-after=1s", native)
	n.Must("peak(8)")
	lab.Await(t, "it to be idle", func() bool { return r.share("idle").Parking.IdleSeconds > 1.3 })
	r.pester(t.Context(), "idle")
	r.owner("memory=10Gi").Close()
	n.checkWhole()
	r.checkNoHarm()
}

func TestAParkedNotebookCanBeWatchedAndExitsWhileItsCardIsTaken(t *testing.T) {
	eachAllocator(t, func(t *testing.T, _ rig, allocator string) {
		r := newRig(t, "t4,t4")
		n := r.notebook("name=n gpus=2 memory=10Gi park-after=1h", allocator)
		n.Must("pinned = torch.ones(MiB).pin_memory(); other = pinned.to(1, non_blocking=True)")
		n.Must("side = torch.cuda.Stream(); live.record_stream(side); event = side.record_event()")
		n.Must("graph = torch.cuda.CUDAGraph(); square = torch.ones(8, 8, device=0); square @ square")
		// IPython drops the user's variables in an exit handler.
		n.Must("import atexit; cells = [tensor(GiB), tensor(GiB, 1)]; atexit.register(cells.clear)")
		r.run("park", "n")
		r.owner("name=neighbour gpus=2 memory=10Gi park-after=1s").Alloc(GiB)
		n.Must("nvml(); ctypes.CDLL('libcuda.so.1').cuDriverGetVersion(ctypes.byref(ctypes.c_int()))")
		if status := n.Close(); status != 0 {
			t.Errorf("it ended with status %d", status)
		}
		if parks, wakes := r.Events(client.EventPark), r.Events(client.EventWake); len(parks) != 1 || len(wakes) != 0 {
			t.Errorf("the parks are %+v, and the wakes %+v", parks, wakes)
		}
	})
}

// So a script can return from its main function.
func TestDroppingTensorsWakesNobodyAndTakesEffectAtTheWake(t *testing.T) {
	t.Parallel()
	r := newRig(t, "t4,t4")
	n := r.notebook("name=n gpus=2 memory=4Gi park-after=1h", async)
	n.Must("held = [tensor(3 * GiB), tensor(3 * GiB, 1)]")
	r.run("park", "n")
	n.Must("held.clear(); time.sleep(1)")
	if s := r.share("n"); s.State != client.StateParked || !s.Parking.WaitingSince.IsZero() {
		t.Errorf("it is %s, and has waited since %v", s.State, s.Parking.WaitingSince)
	}
	n.Must("held = [tensor(3 * GiB), tensor(3 * GiB, 1)]; assert torch.cuda.current_device() == 0")
	n.checkWhole()
	r.checkNoHarm()
}

func TestAnExitHandlerThatSavesResultsWakesTheTenant(t *testing.T) {
	t.Parallel()
	r, file := newRig(t, "t4,t4"), filepath.Join(lab.TempDir(t), "result")
	n := r.notebook("name=n gpus=2 memory=4Gi park-after=1h", async)
	n.Must("other = live.to(1); import atexit, pathlib")
	n.Must("atexit.register(lambda: pathlib.Path(%q).write_text(str((other.add_(1).device, is_marked(other), is_marked(live)))))", file)
	r.run("park", "n")
	n.Close()
	lab.CheckHas(t, lab.ReadFile(t, file), "index=1), True, True")
}
