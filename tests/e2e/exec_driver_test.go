package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/moby/sys/mountinfo"
	"github.com/opencontainers/runtime-spec/specs-go"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

func TestExecCapsAProgramThatScansForTheDriverAndFollowsLinks(t *testing.T) {
	const scan = `IFS=:; for dir in $LD_LIBRARY_PATH; do for file in "$dir"/libcuda.so*; do
		"$0" "driver $(realpath "$file")" "total 0" 2>/dev/null && exit
	done; done`
	inEachWay(t, func(t *testing.T, run execFunc) {
		lab.CheckHas(t, lab.Output(t, run(memory("2Gi"), "sh", "-c", scan, lab.Built(t, "test/probe"))), fmt.Sprint("ok ", 2*GiB))
	})
}

func TestRootsExecCapsAProgramHoweverItFindsTheDriver(t *testing.T) {
	onEach(t, []string{"daemon", "standalone"}, func(t *testing.T, way string) {
		lab.NeedSandbox(t)
		node := lab.NewNode(t, "t4")
		if way == "daemon" {
			node.StartDaemon()
		}
		program, driver := lab.Built(t, "test/probe"), node.Driver("libcuda.so.1")
		before := lab.ReadFile(t, driver)

		byPath := probe.Launch(t, node.Exec(memory("2Gi")))
		byPath.Must("driver %s", driver)
		checkContainerCap(t, byPath, 2*GiB)
		anotherUser := []string{"setpriv", "--reuid=65534", "env", "-i", "LD_LIBRARY_PATH=" + node.Sim.LibraryDir(), program}
		checkContainerCap(t, probe.Start(t, node.Exec(memory("3Gi"), anotherUser...)), 3*GiB)

		lab.Fails(t, node.Exec(memory("1Gi"), "cp", program, driver), "Read-only")
		if lab.ReadFile(t, driver) != before {
			t.Errorf("the driver has changed outside the share")
		}
	})
}

// A user namespace would let any user mask the driver, but takes setuid programs away.
func TestSetuidProgramsWorkUnderExec(t *testing.T) {
	t.Parallel()
	lab.NeedSandbox(t)
	id := filepath.Join(lab.TempDir(t), "id")
	lab.Output(t, exec.Command("install", "--mode=4755", "/usr/bin/id", id))
	if got := lab.Output(t, unprivileged(lab.NewNode(t, "t4").Exec(memory("1Gi"), id, "-u"))); got != "0" {
		t.Errorf("a setuid program of root's runs as uid %s", got)
	}
}

func TestStatusSaysWhenAUsersProgramGoesAroundTheLibrary(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	p := probe.Launch(t, node.Exec(memory("2Gi")))
	p.Must("driver %s", node.CopyOfDriver())
	p.Context(0).Alloc(GiB)
	lab.Await(t, "status to name the watchdog alone", func() bool {
		return slices.Equal(node.Status().Shares[0].Layers, []client.Layer{client.LayerWatchdog})
	})
}

// checkNumbered checks that a command gets one card, under a number that is right for CUDA and for NVML.
func checkNumbered(t *testing.T, uuid string, wrap func(*exec.Cmd) *exec.Cmd, node *lab.Node, request lab.Request) {
	t.Helper()
	cmd := node.Exec(request, "sh", "-c", `echo "$CUDA_VISIBLE_DEVICES" >&2; exec "$0"`, lab.Built(t, "test/probe"))
	p := probe.Start(t, wrap(cmd))
	if got := p.UUIDs(); !slices.Equal(got, []string{uuid}) {
		t.Errorf("CUDA sees %v, want %s", got, uuid)
	}
	lab.Await(t, "the variable", func() bool { return p.Stderr() != "" })
	number, err := strconv.Atoi(strings.TrimSpace(p.Stderr()))
	lab.Check(t, err)
	if total := p.NVML(number).Total; total != 2*GiB {
		t.Errorf("NVML's card %d has %d MiB, and so is not the share's", number, total/MiB)
	}
	p.Close()
}

func withVariable(entry string) func(*exec.Cmd) *exec.Cmd {
	return func(cmd *exec.Cmd) *exec.Cmd {
		cmd.Env = append(cmd.Env, entry)
		return cmd
	}
}

func TestACardsNumberMeansTheSameWithAndWithoutExec(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4,rtx2080ti,rtx6000")
	for _, card := range node.Sim.Cards() {
		checkNumbered(t, card.UUID, withVariable("A=b"), node, lab.Request{"memory": "2Gi", "devices": strconv.Itoa(card.Index)})
		checkNumbered(t, card.UUID, withVariable(fmt.Sprint("CUDA_VISIBLE_DEVICES=", card.Ordinal)), node, memory("2Gi"))
	}
}

// batchJob gives a way to run a command in a device cgroup that allows only some cards, as Slurm makes one.
func batchJob(t *testing.T, node *lab.Node, indexes ...int) func(*exec.Cmd) *exec.Cmd {
	var cgroup string
	job := node.Runc().Bundle(lab.Container{}).Edit(func(spec *specs.Spec) {
		cgroup = spec.Linux.CgroupsPath
		major, control := int64(120), int64(255)
		allow := func(minor *int64) {
			spec.Linux.Resources.Devices = append(spec.Linux.Resources.Devices,
				specs.LinuxDeviceCgroup{Allow: true, Type: "c", Major: &major, Minor: minor, Access: "rw"})
		}
		allow(&control)
		for _, index := range indexes {
			allow(new(int64(node.Sim.Cards()[index].Minor)))
		}
	})
	probe.Start(t, job.Run())
	hierarchies, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	lab.Check(t, err)
	script := ""
	for _, m := range hierarchies {
		if _, err := os.Stat(m.Mountpoint + cgroup); err == nil {
			script += fmt.Sprintf("echo $$ >%s/cgroup.procs; ", m.Mountpoint+cgroup)
		}
	}
	return func(cmd *exec.Cmd) *exec.Cmd {
		cmd.Path, cmd.Args = "/bin/sh", append([]string{"sh", "-ec", script + `exec "$@"`, "sh"}, cmd.Args...)
		return cmd
	}
}

func TestExecInABatchJobGetsACardThatTheJobMayOpen(t *testing.T) {
	onEach(t, []string{"daemon", "standalone"}, func(t *testing.T, way string) {
		// Left to itself, placement would choose the smallest card.
		node := lab.NewNode(t, "p4,rtx6000,t4")
		if way == "daemon" {
			node.StartDaemon()
		}
		cards := node.Sim.Cards()
		checkNumbered(t, cards[2].UUID, batchJob(t, node, 1, 2), node, memory("2Gi"))

		// Slurm numbers a job's cards from 0.
		inJob := batchJob(t, node, 1)
		checkNumbered(t, cards[1].UUID, func(cmd *exec.Cmd) *exec.Cmd { return inJob(withVariable("CUDA_VISIBLE_DEVICES=0")(cmd)) }, node, memory("2Gi"))

		lab.Fails(t, batchJob(t, node)(node.Exec(memory("2Gi"), "true")), "may open no", "ask your scheduler")
	})
}
