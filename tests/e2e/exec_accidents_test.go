package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

// shell is a shell that an exec's command has started, and that outlives it.
type shell struct {
	*lab.Process
	t     *testing.T
	input *os.File
	out   string
	lines int
}

// startShell starts one with no variable but the loader's, and no session or file in common with exec.
func startShell(t *testing.T, run execFunc, request lab.Request) *shell {
	theirs, input, err := os.Pipe()
	lab.Check(t, err)
	defer theirs.Close()
	s := &shell{t: t, input: input, out: filepath.Join(lab.TempDir(t), "out")}
	out, err := os.Create(s.out)
	lab.Check(t, err)
	defer out.Close()
	cmd := run(request, "sh", "-c", `exec 3<&0; setsid env -i LD_LIBRARY_PATH="$LD_LIBRARY_PATH" sh <&3 3<&- & wait`)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = theirs, out, out
	s.Process = lab.Start(t, cmd)
	t.Cleanup(func() { input.Close() })
	s.do("true")
	return s
}

// do runs a line, and gives all that it wrote.
func (s *shell) do(format string, args ...any) string {
	s.t.Helper()
	s.lines++
	start, end := fmt.Sprintf("<%d>\n", s.lines), fmt.Sprintf("</%d>\n", s.lines)
	fmt.Fprintf(s.input, "printf '%s'; %s; printf '%s'\n", start, fmt.Sprintf(format, args...), end)
	lab.Await(s.t, "the shell's answer to "+format, func() bool { return strings.Contains(lab.ReadFile(s.t, s.out), end) })
	_, rest, _ := strings.Cut(lab.ReadFile(s.t, s.out), start)
	answer, _, _ := strings.Cut(rest, end)
	return strings.TrimSpace(answer)
}

func (s *shell) probe(commands string) string {
	s.t.Helper()
	return s.do("%s %s", lab.Built(s.t, "test/probe"), commands)
}

// checkWatched has a new process go around the library, and checks that it is killed.
func (s *shell) checkWatched(driver string) {
	s.t.Helper()
	lab.CheckHas(s.t, s.do("timeout 30 %s 'driver %s' 'context 0' 'alloc %d' wait; echo status $?", lab.Built(s.t, "test/probe"), driver, 3*GiB), "status 137")
}

// inTemp gives execs on node a temporary folder of their own.
func inTemp(t *testing.T, node *lab.Node, user string) (execFunc, string) {
	temp := lab.TempDir(t)
	lab.Check(t, os.Chmod(temp, 0o777))
	return func(request lab.Request, program ...string) *exec.Cmd {
		cmd := node.Exec(request, program...)
		cmd.Env = append(cmd.Env, "TMPDIR="+temp)
		if user != "root" {
			return unprivileged(cmd)
		}
		lab.NeedRoot(t)
		return cmd
	}, temp
}

func children(t *testing.T, pid int) (pids []int) {
	lists, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", pid))
	lab.Check(t, err)
	for _, list := range lists {
		text, _ := os.ReadFile(list)
		for field := range strings.FieldsSeq(string(text)) {
			var child int
			_, _ = fmt.Sscan(field, &child)
			pids = append(pids, child)
		}
	}
	return pids
}

func TestAProcessWhoseShareHasLostItsFolderNeverSeesTheWholeCard(t *testing.T) {
	onEach(t, []string{"root", "user"}, func(t *testing.T, user string) {
		run, temp := inTemp(t, lab.NewNode(t, "t4"), user)
		sh := startShell(t, run, memory("2Gi"))
		capped := fmt.Sprint("ok ", 2*GiB)
		lab.CheckHas(t, sh.probe("'total 0'"), capped)
		lab.Output(t, exec.Command("find", temp, "-mindepth", "1", "-delete"))
		for _, commands := range []string{"'total 0'", "'driver libcuda.so' 'total 0'", "'nvml 0'"} {
			if got := sh.probe(commands); !strings.Contains(got, fmt.Sprint(" ", 2*GiB)) {
				lab.CheckHas(t, got, "error", "No GPU can be used without its cap")
			}
		}
	})
}

func TestChildrenOfAKilledExecStayCappedWatchedAndBooked(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	sh, driver := startShell(t, node.Exec, memory("2Gi")), node.CopyOfDriver()
	for _, pid := range children(t, sh.HostPID()) {
		_ = unix.Kill(pid, unix.SIGKILL)
	}
	sh.Stop(unix.SIGKILL)
	for _, restart := range []bool{false, true} {
		if restart {
			node.KillDaemon()
			node.StartDaemon()
		}
		lab.CheckHas(t, sh.probe("'total 0'"), fmt.Sprint("ok ", 2*GiB))
		if booked := node.Status().GPUs[0].Booked; booked != 2*GiB {
			t.Fatalf("%v is booked, want 2Gi", booked)
		}
		sh.checkWatched(driver)
	}

	// Another user who copies the tenant's mark is not taken for it.
	stranger := probe.Start(t, lab.AsUser(node.Command("prlimit", "--locks="+sh.do("ulimit -w")+":", lab.Built(t, "test/probe")), nobody))
	stranger.Context(0).Alloc(3 * GiB)
	sh.input.Close()
	node.AwaitEmpty()
	stranger.Alloc(MiB)
	if kills := node.Events(client.EventKill); len(kills) != 2 {
		t.Errorf("the kills are %+v, want the tenant's two", kills)
	}
}

func TestChildrenOfAKilledStandaloneExecStayCappedAndWatched(t *testing.T) {
	onEach(t, []string{"root", "user"}, func(t *testing.T, user string) {
		node := lab.NewNode(t, "t4")
		run, temp := inTemp(t, node, user)
		sh := startShell(t, run, memory("2Gi"))
		sh.Stop(unix.SIGKILL)
		lab.CheckHas(t, sh.probe("'total 0'"), fmt.Sprint("ok ", 2*GiB))
		sh.checkWatched(node.CopyOfDriver())
		sh.input.Close()
		lab.Await(t, "the folder to go", func() bool {
			left, _ := os.ReadDir(temp)
			return len(left) == 0
		})
	})
}

func TestExecWaitsForADaemonThatRestarts(t *testing.T) {
	onEach(t, []string{"stopped", "killed"}, func(t *testing.T, how string) {
		node := lab.StartNode(t, "t4")
		map[string]func(){"stopped": node.StopDaemon, "killed": node.KillDaemon}[how]()
		p := lab.Start(t, node.Exec(memory("2Gi"), "sh", "-c", "echo ran; exec sleep 1000"))
		lab.Await(t, "a word from exec", func() bool { return p.Stderr()+p.Stdout() != "" })
		lab.CheckHas(t, p.Stderr(), "waiting", "daemon")
		node.StartDaemon()
		awaitOutput(t, p, "ran", 1)
		if booked := node.Status().GPUs[0].Booked; booked != 2*GiB {
			t.Errorf("%v is booked, want 2Gi", booked)
		}
	})
}

func TestExecIsNotHeldUpByAStoppedDaemon(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	running := probe.Start(t, node.Exec(memory("1Gi")))
	node.Daemon.Signal(unix.SIGSTOP)
	defer node.Daemon.Signal(unix.SIGCONT)

	patient, impatient := lab.Start(t, node.Exec(memory("1Gi"), "echo", "ran")), lab.Start(t, node.Exec(memory("1Gi"), "echo", "ran"))
	_, _ = running.Do("exit 7")
	lab.Await(t, "a word from exec", func() bool { return impatient.Stderr() != "" })
	if status := impatient.Stop(unix.SIGTERM); status != 128+int(unix.SIGTERM) {
		t.Errorf("SIGTERM ended a waiting exec with status %d", status)
	}
	if status := patient.Wait(); status != 125 || patient.Stdout() != "" {
		t.Errorf("exec ended with status %d, and its command wrote %q", status, patient.Stdout())
	}
	lab.CheckHas(t, patient.Stderr(), "did not answer", "systemctl")
	if !running.Exited() || running.Wait() != 7 {
		t.Errorf("the exec whose command had ended did not end with its status")
	}
	node.Daemon.Signal(unix.SIGCONT)
	node.AwaitEmpty()
}

func TestAFullTemporaryFolderKillsNoProcessUnderExec(t *testing.T) {
	t.Parallel()
	lab.NeedSandbox(t)
	run, temp := inTemp(t, lab.NewNode(t, "t4"), "user")
	lab.Check(t, unix.Mount("lab", temp, "tmpfs", 0, "size=4m"))
	sh := startShell(t, run, memory("12Gi"))
	lab.Fails(t, exec.Command("dd", "if=/dev/zero", "of="+temp+"/filler"), "No space")

	// More processes than have their slots in the page's first block.
	const processes = 24
	defer sh.do("kill $all")
	for range processes {
		lab.CheckHas(t, sh.do(`set -- $( (%s pid 'context 0' 'alloc 1' wait &) | head -n 3); all="$all $2"; echo $#`, lab.Built(t, "test/probe")), "5")
	}
	lab.Fails(t, run(memory("1Gi"), "true"), "no space")
}
