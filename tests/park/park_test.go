package park

import (
	"flag"
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

var everyByte = flag.Bool("every-byte", false, "compare whole buffers at the end, and not only the pages that were written")

func TestSixTenantsTakeTurnsOnOneCardAndFindTheirMemoryAsTheyLeftIt(t *testing.T) {
	t.Parallel()
	r := newRig(t, "t4")
	runc := r.Runc()
	var tenants []*probe.Probe
	for i := range 6 {
		keys := lab.Keys(fmt.Sprint("memory=6Gi park-after=1s wait=1m name=t", i))
		cmd := r.Exec(keys)
		if i%2 == 1 {
			cmd = runc.Run(lab.Container{Request: keys})
		}
		tenants = append(tenants, probe.Start(t, cmd).Hold(5632*MiB))
	}
	for _, command := range []string{"check", "alloc 1048576", "check" + map[bool]string{true: " all"}[*everyByte]} {
		var waits []func()
		for _, p := range tenants {
			waits = append(waits, p.Later(command))
		}
		for _, wait := range waits {
			wait()
		}
	}
	for i := range tenants {
		if s := r.Share(fmt.Sprint("t", i)); s.Parking.Parks == 0 {
			t.Errorf("t%d was never parked", i)
		}
	}
	r.checkNoHarm()
	for _, p := range tenants {
		p.Close()
	}
	r.AwaitEmpty()
}

func TestOnlyAnIdleTenantThatAskedIsParkedAndOnlyWhenItsRoomIsNeeded(t *testing.T) {
	t.Parallel()
	r := newRig(t, "t4")
	r.start("name=fixed memory=3Gi", GiB)
	r.start("name=patient memory=3Gi park-after=1h", GiB)
	oldest := r.start("name=oldest memory=3Gi park-after=1s", GiB)
	r.AwaitIdle("oldest", 0.6)
	r.start("name=newer memory=3Gi park-after=1s", GiB)
	computing := r.start("name=computing memory=3Gi park-after=1s", GiB)
	computed := computing.Later("spin 6000000000")
	r.AwaitIdle("newer", 1.3)
	lab.Fails(t, r.Exec(lab.Keys("memory=7Gi"), "true"), "no GPU has 7Gi free")
	r.is("oldest", client.StateRunning)

	r.start("name=new memory=3Gi", GiB)
	for name, state := range map[string]client.State{"oldest": "parked", "newer": "running", "patient": "running", "computing": "running"} {
		r.is(name, state)
	}
	oldest.NVML(0)
	r.is("oldest", client.StateParked)
	lab.CheckHas(t, r.run("status"), "Parking, with 1.1Gi of 64Gi host memory in use", "(parked)")
	lab.CheckHas(t, r.run("top", "--interval=100ms"), "parked tenants hold 1.1Gi of 64Gi", "holds 1.1Gi of host memory")
	lab.Fails(t, r.CLI("set", "oldest", "--memory", "2Gi"), "gpu-shared resume")

	oldest.Must("check")
	r.is("newer", client.StateParked)
	lab.AwaitHas(t, oldest.Stderr, `it was idle, and exec "new" needed room`, "woke in")
	computed()
	oldest.Close()
	r.AwaitShares(5)
	lab.CheckHas(t, r.run("history"), "with 1.1Gi, waking")
	r.checkNoHarm()
}

func TestAnyCallWakesEveryProcessOnEveryCard(t *testing.T) {
	t.Parallel()
	r := newRig(t, "t4,t4")
	runc := r.Runc()
	first := probe.Start(t, runc.Run(lab.Container{Name: "c", Request: lab.Keys("name=c gpus=2 memory=4Gi park-after=1h")})).Hold(GiB)
	second := probe.Start(t, runc.Exec("c", lab.ProbePath)).Context(1)
	second.Must("mark %d", 2*GiB)
	free := first.MemInfo().Free
	wake := func(call func()) {
		t.Helper()
		lab.CheckHas(t, r.run("park", "c"), "is parked")
		for _, card := range r.Sim.Cards() {
			if card.Used != 0 {
				t.Errorf("a card still holds %d MiB", card.Used/MiB)
			}
		}
		if status := r.Status(); status.GPUs[0].Booked+status.GPUs[1].Booked != 0 {
			t.Errorf("the cards are still booked: %+v", status.GPUs)
		}
		call()
		r.await("c", client.StateRunning)
		if s := r.Share("c"); s.Use[0].Memory < GiB || s.Use[1].Memory < GiB {
			t.Errorf("not all of it is back: %+v", s.Use)
		}
	}
	for _, command := range []string{"check", "call cuCtxGetCurrent", "spin 1000", "pinned 4096"} {
		wake(func() { first.Must("%s", command) })
	}
	wake(func() { probe.Start(t, runc.Exec("c", lab.ProbePath)).Must("count") })
	wake(func() { lab.CheckHas(t, r.run("resume", "c"), "is running") })
	// Its context is still charged to it, before any new sample.
	wake(func() { first.Refused(free + 2*MiB) })
	second.Must("check")
	r.checkNoHarm()
}

func TestAWakeGoesBeforeTheQueueAndWaitsUntilTheMemoryIsReallyFree(t *testing.T) {
	t.Parallel()
	r := newRig(t, "t4")
	parked := r.start("name=parked memory=10Gi park-after=1h", 6*GiB)
	r.run("park", "parked")
	busy := r.start("name=busy memory=10Gi", 9*GiB)
	queued := probe.Launch(t, r.Exec(lab.Keys("memory=10Gi wait=1m priority=high")))
	lab.AwaitHas(t, queued.Stderr, "in the queue")
	woken := parked.Later("check")
	r.AwaitCalled("parked")
	lab.Fails(t, r.Exec(lab.Keys("memory=2Gi"), "true"), "parked tenants wait for 10Gi")
	r.Sim.Tune(func(k *simgpu.Knobs) { k.ReturnDelay = time.Second })
	busy.Close()
	woken()
	if queue := r.Status().Queue; len(queue) != 1 {
		t.Errorf("the queue is %+v", queue)
	}
	r.checkNoHarm()
	queued.Stop(syscall.SIGTERM)
}

func TestABorrowerThatAllowsItIsParkedAndNotKilled(t *testing.T) {
	t.Parallel()
	r := newRig(t, "t4")
	owner := r.start("name=owner memory=12Gi", 16*MiB)
	other := r.start("name=other memory=1Gi memory-limit=4Gi priority=low", 2*GiB)
	borrower := r.start("name=borrower memory=1Gi memory-limit=12Gi park-after=1h", 7*GiB)
	held := owner.Alloc(10 * GiB)
	r.is("borrower", client.StateParked)
	woken := borrower.Later("check")
	r.await("borrower", client.StateWaking)
	other.Must("check")
	owner.Free(held)
	woken()
	lab.AwaitHas(t, borrower.Stderr, `it had borrowed, and exec "owner"`)
	r.checkNoHarm()

	borrower.Must("managed %d", MiB)
	owner.Alloc(11 * GiB)
	if status := borrower.Wait(); status != 128+int(syscall.SIGKILL) {
		t.Errorf("a borrower that cannot be parked ended with status %d", status)
	}
}

func TestAWakeTakesItsGuaranteeBackFromABorrower(t *testing.T) {
	t.Parallel()
	r := newRig(t, "t4")
	parked := r.start("name=parked memory=8Gi park-after=1h", 6*GiB)
	r.run("park", "parked")
	borrower := r.start("name=borrower memory=1Gi memory-limit=100%", 13*GiB)
	parked.Must("check")
	borrower.Wait()
	lab.AwaitHas(t, borrower.Stderr, `exec "parked"`, "needed that memory back")
}

func TestStoppingKillingOrPausingAParkedContainerFreesWhatItBooked(t *testing.T) {
	t.Parallel()
	r := newRig(t, "t4")
	runc := r.Runc()
	parked := func(name string) *probe.Probe {
		p := probe.Start(t, runc.Run(lab.Container{Name: name, Request: lab.Keys("memory=10Gi park-after=1h name=" + name)})).Hold(GiB)
		r.run("park", name)
		return p
	}
	paused, killed, exits := parked("paused"), parked("killed"), parked("exits")
	stopped := r.start("name=stopped memory=10Gi park-after=1h", GiB)
	r.run("park", "stopped")
	lab.Output(t, runc.Command("pause", "paused"))
	busy := r.start("memory=15Gi", GiB)

	lab.Output(t, runc.Command("kill", "killed", "KILL"))
	r.run("stop", "stopped")
	if statuses := fmt.Sprint(killed.Wait(), stopped.Wait(), exits.Close()); statuses != "137 143 0" {
		t.Errorf("they ended with %s", statuses)
	}
	if status := r.AwaitShares(2); status.Parking.Used != r.Share("paused").Parking.HostMemory || status.GPUs[0].Booked != 15*GiB {
		t.Errorf("%v of host memory and %v of the card are booked", status.Parking.Used, status.GPUs[0].Booked)
	}
	busy.Close()
	resume := lab.Start(t, r.CLI("resume", "paused"))
	r.await("paused", client.StateWaking)
	lab.Output(t, runc.Command("resume", "paused"))
	paused.Must("check")
	if resume.Wait(); !strings.Contains(resume.Stdout(), "is running") {
		t.Errorf("resume said %q", resume.Stdout()+resume.Stderr())
	}
	r.checkNoHarm()
}

func TestWatchingAParkedTenantIsNoWorkAndItExitsWithoutRoom(t *testing.T) {
	t.Parallel()
	r := newRig(t, "t4")
	runc := r.Runc()
	p := probe.Start(t, runc.Run(lab.Container{Name: "c", Request: lab.Keys("name=c memory=10Gi park-after=1h")})).Hold(GiB)
	p.Must("tidy")
	watcher := probe.Start(t, runc.Exec("c", lab.ProbePath))
	watch := func() {
		for _, each := range []*probe.Probe{p, watcher} {
			each.Must("call cuDriverGetVersion")
			each.NVML(0)
		}
	}
	lab.Await(t, "it to be idle though it is watched", func() bool { watch(); return r.Share("c").Parking.IdleSeconds > 1 })
	r.run("park", "c")
	r.start("name=neighbour memory=10Gi park-after=1s", GiB)
	watch()
	if status := p.Close(); status != 0 {
		t.Errorf("it ended with status %d", status)
	}
	if parks, wakes := r.Events(client.EventPark), r.Events(client.EventWake); len(parks) != 1 || len(wakes) != 0 {
		t.Errorf("the parks are %+v, and the wakes %+v", parks, wakes)
	}
}

func TestAProcessThatEndsWhileParkedGivesItsHostMemoryBack(t *testing.T) {
	t.Parallel()
	r := newRig(t, "t4")
	runc := r.Runc()
	probe.Start(t, runc.Run(lab.Container{Name: "c", Request: lab.Keys("name=c memory=4Gi park-after=1h")}))
	kernel := probe.Start(t, runc.Exec("c", lab.ProbePath)).Hold(GiB)
	r.run("park", "c")
	kernel.Close()
	lab.Await(t, "its image to go", func() bool { return r.Status().Parking.Used == 0 })
	r.is("c", client.StateParked)
}

func TestAProcessThatGoesAroundTheLibraryCannotUseAParkedTenantsRoom(t *testing.T) {
	t.Parallel()
	r := newRig(t, "t4")
	p := probe.Start(t, r.Exec(lab.Keys("name=p memory=4Gi park-after=1h")))
	r.run("park", "p")
	p.Must("driver %s", r.CopyOfDriver())
	_, _ = p.Do("context 0") // it may be killed before it answers
	p.Wait()
	lab.CheckHas(t, p.Stderr(), "while it was parked")
}
