package watchdog

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func TestCapsFollowTheUUIDWhereOrdinalsAndIndexesDiffer(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "p4,rtx6000")
	tenant := run(t, node.Runc(), "tenant", lab.Request{"memory": "25%", "gpus": "2", "devices": "0,1"})
	s, cards := shareOf(t, node, "tenant"), node.Sim.Cards()
	if uuids := tenant.UUIDs(); uuids[0] != cards[1].UUID {
		t.Fatalf("CUDA's order is NVML's: %v", uuids)
	}
	for ordinal, uuid := range tenant.UUIDs() {
		if total := tenant.Total(ordinal); total != uint64(s.Cap(uuid)) {
			t.Errorf("device %d has %d MiB, and its cap is %v", ordinal, total/MiB, s.Cap(uuid))
		}
	}
	rogue, pid := tenant.rogue()
	rogue.Alloc(3 * GiB)
	node.Status() // a sample, which must find nothing amiss
	overrun(t, rogue.Context(1), 3*GiB)
	if kill := checkKills(t, node, pid)[0]; kill.GPU != cards[0].UUID {
		t.Errorf("the kill is for %s, and not for the small card", kill.GPU)
	}
}

// Each container's probe is pid 1, and the names of their cgroups start alike or lie in one another.
func TestOnlyTheOffenderIsKilledWhateverItsCgroupIsCalled(t *testing.T) {
	t.Parallel()
	for name, paths := range map[string][3]string{
		"prefix":  {"/prefix/job", "/prefix/job1", "/prefix/jo"},
		"systemd": {`/a\x2db.slice/docker-1.scope`, `/a\x2db.slice/docker-1.scope.2`, "/a.slice/pod:cri-containerd:1"},
		"nested":  {"/nested/outer/inner", "/nested/outer/other", "/nested/outer"},
	} {
		t.Run(name, func(t *testing.T) {
			node := lab.StartNode(t, "t4")
			runc := node.Runc()
			var probes [3]*probe.Probe
			for i := 2; i >= 0; i-- { // the outer one first, while it is alone in its cgroup
				bundle := runc.Bundle(lab.Container{Name: fmt.Sprint("c", i), Request: memory("2Gi")})
				probes[i] = probe.Start(t, bundle.Edit(func(s *specs.Spec) { s.Linux.CgroupsPath = paths[i] }).Run())
			}
			probes[0].Must("driver %s", realDriver)
			for _, p := range probes {
				if p.Context(0).Alloc(GiB); p.PID() != 1 {
					t.Fatal("the pids differ")
				}
			}
			overrun(t, probes[0], GiB)
			probes[1].Alloc(512 * MiB)
			probes[2].Alloc(512 * MiB)
			if kills := node.Events("kill"); len(kills) != 1 || kills[0].Owner.ID != "c0" {
				t.Errorf("the kills are %+v", kills)
			}
		})
	}
}

// cgroupOf gives the folder of the cgroup that holds a process's devices.
func cgroupOf(t *testing.T, pid int) string {
	t.Helper()
	lines := lab.ReadFile(t, fmt.Sprintf("/proc/%d/cgroup", pid))
	dir, marker := "/sys/fs/cgroup/devices", ":devices:"
	if _, err := os.Stat(dir); err != nil {
		dir, marker = "/sys/fs/cgroup", "0::"
	}
	_, rest, _ := strings.Cut(lines, marker)
	path, _, _ := strings.Cut(rest, "\n")
	return filepath.Join(dir, path)
}

func TestProcessInACgroupBelowTheContainersIsItsTenant(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	tenant := run(t, node.Runc(), "tenant", memory("1Gi"))
	rogue, pid := tenant.enter()
	lab.WriteFile(t, cgroupOf(t, pid)+"/user.slice/session.scope/cgroup.procs", fmt.Sprint(pid), 0o644)
	rogue.Must("driver %s", realDriver)
	overrun(t, rogue.Context(0), GiB)
	checkKills(t, node, pid)
}

func TestIdentityHoldsUnderCgroupV2Alone(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	lab.NeedSandbox(t)
	if _, err := os.Stat("/sys/fs/cgroup/cgroup.controllers"); err == nil {
		t.Skip("the other tests run under it already")
	}
	again := lab.Again("-test.run=OnlyTheOffender|CgroupBelow|DriversOwnLimit|WholeCap", "-test.v")
	again.Env = append(again.Env, "LAB_CGROUPS=v2")
	lab.CheckHas(t, lab.Output(t, again), "--- PASS: TestOnlyTheOffender")
}

// startWithPID starts an outsider that has a dead process's pid, unless another takes that first.
func startWithPID(t *testing.T, pid int) *lab.Process {
	t.Helper()
	lab.WriteFile(t, "/proc/sys/kernel/ns_last_pid", fmt.Sprint(pid-1), 0o644)
	return lab.Start(t, exec.Command("sleep", "3600"))
}

// It runs alone, as it sets the next pid.
func TestHeirToADeadProcessesPidDoesNotAnswerForItsMemory(t *testing.T) {
	node := lab.StartNode(t, "t4")
	node.Sim.Tune(func(k *simgpu.Knobs) { k.ReturnDelay = 2 * time.Second })
	tenant := run(t, node.Runc(), "tenant", memory("1Gi"))
	var heir *lab.Process
	var victims []int
	lab.Await(t, "a pid to be used again", func() bool {
		rogue, pid := tenant.rogue()
		overrun(t, rogue, GiB)
		heir, victims = startWithPID(t, pid), append(victims, pid)
		return heir.HostPID() == pid
	})
	lab.Await(t, "the memory to return", func() bool { return node.Status().GPUs[0].Others == 0 && node.Sim.Cards()[0].Used == 0 })
	if checkKills(t, node, victims...); heir.Exited() {
		t.Error("the heir was killed")
	}
}
