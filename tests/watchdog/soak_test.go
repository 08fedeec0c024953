package watchdog

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

const (
	keptBack   = 128 * MiB
	soakWorker = 4 // processes of a tenant at once
	loadsEach  = 4
	// With every process's modules loaded, a tenant has grown by just what the library keeps back.
	moduleCost = keptBack / soakWorker / loadsEach
)

// soak counts what happened, so that a run in which little did cannot pass.
type soak struct {
	fills, refusals, loads, heirs atomic.Int64

	mu        sync.Mutex
	outsiders []*lab.Process // guarded by mu
}

// It runs alone, as it sets the next pid.
func TestSoakKillsNobodyWhoKeepsToTheLibraryAndNobodyOutside(t *testing.T) {
	lab.Slow(t)
	node := lab.StartNode(t, "rtx6000")
	node.Sim.Tune(func(k *simgpu.Knobs) {
		k.ModuleCost, k.ReturnDelay = moduleCost, 300*time.Millisecond
		// Long enough that samples often fall inside a call.
		k.AllocTime, k.ContextTime = 500*time.Microsecond, 20*time.Millisecond
	})
	runc := node.Runc()
	outsider := probe.Start(t, node.Command(lab.Built(t, "test/probe"))).Context(0)
	outsider.Alloc(4 * GiB)

	var s soak
	var all sync.WaitGroup
	for i := range uint64(4) {
		tenant := run(t, runc, fmt.Sprint("tenant", i), memory("2Gi"))
		for worker := range uint64(soakWorker) {
			random := rand.New(rand.NewPCG(*seed, i*soakWorker+worker))
			all.Go(func() {
				for range 12 * *scale {
					s.life(t, tenant, random)
				}
			})
		}
	}
	// A real offender, so that the watchdog is known to be at work.
	offender := run(t, runc, "offender", memory("1Gi"))
	var offenders []int
	for range 10 * *scale {
		rogue, pid := offender.rogue()
		overrun(t, rogue, GiB)
		s.inherit(t, pid)
		offenders = append(offenders, pid)
	}
	all.Wait()

	checkKills(t, node, offenders...)
	outsider.Alloc(GiB)
	for _, p := range s.outsiders {
		if p.Exited() {
			t.Errorf("pid %d, which is in no share, ended with status %d", p.HostPID(), p.Wait())
		}
	}
	t.Logf("%d fills, %d refusals, %d modules, %d pids used again", s.fills.Load(), s.refusals.Load(), s.loads.Load(), s.heirs.Load())
	if min(s.fills.Load(), s.refusals.Load(), s.loads.Load(), s.heirs.Load()) < 10 {
		t.Error("too little happened")
	}
}

// life runs one process of a tenant from its start to one of several ends.
func (s *soak) life(t *testing.T, tenant container, random *rand.Rand) {
	p, pid := tenant.enter()
	do := func(format string, args ...any) []string {
		values, err := p.Do(format, args...)
		if errors.Is(err, probe.OutOfMemory) {
			s.refusals.Add(1)
			return nil
		}
		if err != nil {
			t.Errorf("%s, pid %d: %s: %v", tenant.name, pid, format, err)
		}
		return values
	}
	if do("context 0") == nil {
		p.Close()
		return
	}
	var held []string
	for step, loads := 0, 0; step < 150 && !t.Failed(); step++ {
		switch roll := random.IntN(100); {
		case roll < 30:
			held = append(held, do("alloc %d", 1<<random.IntN(28)+random.IntN(MiB))...)
		case roll < 40:
			held = append(held, do("managed %d", 1+random.IntN(200*MiB))...)
		case roll < 48:
			if filled := do("fill"); filled != nil && filled[0] != "0" {
				s.fills.Add(1)
				held = append(held, filled[1])
				time.Sleep(time.Duration(random.IntN(60)) * time.Millisecond) // to be sampled while full
			}
		case roll < 52 && loads < loadsEach:
			loads++
			s.loads.Add(1)
			do("load")
		case len(held) > 0:
			i := len(held) - 1 - random.IntN(min(len(held), 3))
			do("free %s", held[i])
			held = append(held[:i], held[i+1:]...)
		}
	}
	if random.IntN(4) == 0 {
		// Its child would keep runc's pipes open, so that goes first.
		child, _ := strconv.Atoi(p.Must("fork")[0])
		do("alloc %d", MiB)
		lab.Output(t, tenant.runc.Exec(tenant.name, "kill", fmt.Sprint(child)))
	}
	switch random.IntN(3) {
	case 0:
		lab.Check(t, syscall.Kill(pid, syscall.SIGKILL))
	case 1:
		_, _ = p.Do("exit 0")
	}
	p.Close()
	s.inherit(t, pid)
}

// inherit gives a dead process's pid to an outsider, while NVML still lists it.
func (s *soak) inherit(t *testing.T, pid int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	heir := startWithPID(t, pid)
	s.outsiders = append(s.outsiders, heir)
	if heir.HostPID() == pid {
		s.heirs.Add(1)
	}
}
