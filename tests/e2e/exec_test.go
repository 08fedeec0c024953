package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

const nobody = 65534

// execFunc is Node.Exec, as some user.
type execFunc func(request lab.Request, program ...string) *exec.Cmd

// unprivileged makes cmd run without root, whoever runs the test.
func unprivileged(cmd *exec.Cmd) *exec.Cmd {
	if os.Geteuid() == 0 {
		return lab.AsUser(cmd, nobody)
	}
	return cmd
}

// inEachWay runs test with a daemon and without, as root and not.
func inEachWay(t *testing.T, test func(t *testing.T, run execFunc)) {
	onEach(t, []string{"root-daemon", "root-alone", "user-daemon", "user-alone"}, func(t *testing.T, way string) {
		user, daemon, _ := strings.Cut(way, "-")
		if user == "root" {
			lab.NeedRoot(t)
		}
		node := lab.NewNode(t, "rtx2080ti")
		if daemon == "daemon" {
			node.StartDaemon()
		}
		test(t, func(request lab.Request, program ...string) *exec.Cmd {
			if user == "root" {
				return node.Exec(request, program...)
			}
			return unprivileged(node.Exec(request, program...))
		})
	})
}

func TestExecCapsItsProgram(t *testing.T) {
	inEachWay(t, func(t *testing.T, run execFunc) {
		p := probe.Start(t, run(memory("4Gi")))
		checkContainerCap(t, p, 4*GiB)
		p.Refused(5 * GiB)
		p.Must("managed %d", 3*GiB)
		p.Refused(1 * GiB)
		p.Close()
		if lines := strings.Count(p.Stderr(), "out of memory"); lines != 1 {
			t.Errorf("%d lines tell of the three refusals, want 1", lines)
		}
	})
}

// siblings is a script that has an orphaned probe ($1) take $2 bytes, and then runs another probe.
const siblings = `exec 3<&0
("$1" pid "context 0" "alloc $2" wait &) | {
	read -r _ orphan && read -r _ && read -r _ && "$1" <&3
	kill "$orphan"
}`

func TestExecCapsChildrenTogether(t *testing.T) {
	inEachWay(t, func(t *testing.T, run execFunc) {
		p := probe.Start(t, run(memory("4Gi"), "sh", "-c", siblings, "sh", lab.Built(t, "test/probe"), fmt.Sprint(2*GiB))).Context(0)
		p.Refused(2 * GiB)
		p.Alloc(512 * MiB)
	})
}

func TestExecPassesOnTheStatus(t *testing.T) {
	inEachWay(t, func(t *testing.T, run execFunc) {
		for script, want := range map[string]int{"exit 0": 0, "exit 42": 42, "kill -KILL $$": 137} {
			if status := lab.Start(t, run(memory("1Gi"), "sh", "-c", script)).Wait(); status != want {
				t.Errorf("%q gave status %d, want %d", script, status, want)
			}
		}
		lab.Fails(t, run(memory("1Gi"), "no-such-program"), "no-such-program")
	})
}

func TestExecPassesOnSignals(t *testing.T) {
	inEachWay(t, func(t *testing.T, run execFunc) {
		for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP, syscall.SIGUSR1} {
			script := fmt.Sprintf("trap 'exit 9' %d; echo ready; while :; do sleep 0.02; done", signal)
			p := lab.Start(t, run(memory("1Gi"), "sh", "-c", script))
			lab.Await(t, "the trap", func() bool { return p.Stdout() != "" || p.Exited() })
			if status := p.Stop(signal); status != 9 {
				t.Errorf("after %v the status is %d, want the trap's 9", signal, status)
			}
		}
	})
}

func TestExecBooksWithTheDaemon(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4,rtx2080ti")
	request := lab.Request{"memory": "8Gi", "devices": "1"}
	p := probe.Start(t, node.Exec(request))
	checkCards(t, node, p, 1)
	checkCap(t, p, 8*GiB)
	lab.Fails(t, node.Exec(request, "true"), "8Gi", "gpu-shared status")
	p.Close()
	node.AwaitEmpty()
}

// systemd's SystemCallFilter kills a process for a call that it does not allow, such as mount.
func TestExecRunsCappedUnderASeccompFilterThatKills(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	cmd := node.Exec(memory("2Gi"))
	checkCap(t, probe.Start(t, node.Command(lab.Built(t, "test/no-mount"), cmd.Args...)), 2*GiB)
}

func TestExecRefusesWhatItCannotHold(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "rtx2080ti")
	lab.Fails(t, node.Exec(nil, "true"), "memory")
	lab.Fails(t, node.Exec(memory("4096"), "true"), "--memory", "4096")
	lab.Fails(t, node.Exec(memory("12Gi"), "true"), "12Gi", "RTX 2080 Ti")
	lab.Fails(t, node.Exec(lab.Request{"memory": "1Gi", "compute": "30"}, "true"), "compute")
}

func TestReadmeLineNeedsNoRootAndNoSetUp(t *testing.T) {
	t.Parallel()
	line := exec.Command(lab.Built(t, "bin/simgpu"), "run", "rtx2080ti", "--",
		lab.Built(t, "bin/gpu-shared"), "exec", "--memory", "1Gi", "--",
		"sh", "-c", siblings, "sh", lab.Built(t, "test/probe"), fmt.Sprint(256*MiB))
	line.Dir = "/"
	p := probe.Start(t, unprivileged(line))
	if total := p.Total(0); total != 1*GiB {
		t.Errorf("the total is %d MiB, want 1024", total/MiB)
	}
	if free := p.NVML(0).Free; free > 768*MiB {
		t.Errorf("%d MiB is free, though a sibling holds 256 MiB and a context", free/MiB)
	}
}
