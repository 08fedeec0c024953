package e2e

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/tests/lab"
)

// awaitOutput waits until p has written text that many times.
func awaitOutput(t *testing.T, p *lab.Process, text string, times int) {
	t.Helper()
	lab.Await(t, fmt.Sprintf("%q", text), func() bool { return strings.Count(p.Stdout(), text) >= times || p.Exited() })
	if strings.Count(p.Stdout(), text) < times {
		t.Fatalf("it ended with status %d, and wrote %q", p.Wait(), p.Stdout())
	}
}

// before gives cmd with more words before it.
func before(cmd *exec.Cmd, words ...string) *exec.Cmd {
	wrapped := exec.Command(words[0], append(words[1:], cmd.Args...)...)
	wrapped.Env, wrapped.Dir, wrapped.SysProcAttr = cmd.Env, cmd.Dir, cmd.SysProcAttr
	return wrapped
}

func stateOf(pid int) string {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	_, rest, _ := strings.Cut(string(stat), ") ")
	state, _, _ := strings.Cut(rest, " ")
	return state
}

func TestExecDeliversEachSignalOnce(t *testing.T) {
	onEach(t, []string{"terminal", "no-terminal"}, func(t *testing.T, where string) {
		cmd := lab.NewNode(t, "t4").Exec(memory("1Gi"), lab.Built(t, "test/signals"))
		var p *lab.Process
		sends := map[string]func(){
			"to exec":      func() { p.Signal(unix.SIGINT) },
			"to its group": func() { lab.Check(t, unix.Kill(-p.HostPID(), unix.SIGINT)) },
		}
		if where == "terminal" {
			term := lab.OnTerminal(t, cmd)
			p, sends["by Ctrl-C"] = term.Process, func() { term.Press("\x03") }
		} else {
			cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
			p = lab.Start(t, cmd)
		}
		awaitOutput(t, p, "ready", 1)
		sent := 0
		for range 5 {
			for how, send := range sends {
				send()
				sent++
				awaitOutput(t, p, "\n2:", sent)
				// Whatever exec passes on of that signal, it has passed on after two more. One could overtake it.
				for i := range 2 {
					p.Signal(unix.SIGUSR2)
					awaitOutput(t, p, "\n12:", 2*sent-1+i)
				}
				if got := strings.Count(p.Stdout(), "\n2:"); got != sent {
					t.Fatalf("a SIGINT %s arrived %d times", how, got-sent+1)
				}
			}
		}
	})
}

func TestExecPassesOnEveryKindOfSignal(t *testing.T) {
	t.Parallel()
	p := lab.Start(t, before(lab.NewNode(t, "t4").Exec(memory("1Gi"), lab.Built(t, "test/signals")), "env", "--ignore-signal=HUP", "--block-signal=USR1"))
	awaitOutput(t, p, "ready", 1)
	const firstRealTime, lastRealTime = 34, 64
	for _, signal := range []syscall.Signal{
		unix.SIGHUP, unix.SIGUSR1, unix.SIGABRT, unix.SIGSEGV, unix.SIGPIPE, unix.SIGCHLD,
		unix.SIGURG, unix.SIGPROF, unix.SIGXCPU, unix.SIGTSTP, unix.SIGCONT, lastRealTime,
	} {
		p.Signal(signal)
		awaitOutput(t, p, fmt.Sprintf("\n%d:0", signal), 1)
	}
	for range 200 {
		p.Signal(syscall.Signal(firstRealTime))
	}
	awaitOutput(t, p, "\n34:0", 200)
}

func TestExecGivesItsCommandWhatEnvWould(t *testing.T) {
	t.Parallel()
	node, script := lab.NewNode(t, "t4"), filepath.Join(lab.TempDir(t), "no-interpreter")
	lab.WriteFile(t, script, `echo "$1" >&7; ulimit -Sn; exec ls /proc/self/fd`, 0o755)
	for _, program := range [][]string{{"grep", "^Sig[BI]", "/proc/self/status"}, {script, "a word"}} {
		through := func(cmd *exec.Cmd) string {
			return lab.Output(t, before(cmd, "sh", "-c", `ulimit -Sn 500; exec "$@" 3</dev/null 7>&1`, "sh",
				"env", "--ignore-signal=INT,QUIT,PIPE,CHLD,TERM,RTMIN", "--block-signal=HUP,USR2,URG,RTMAX"))
		}
		if got, want := through(node.Exec(memory("1Gi"), program...)), through(node.Command("env", program...)); got != want {
			t.Errorf("%s gives\n%s\nunder exec, and under env\n%s", program[0], got, want)
		}
	}
}

func TestExecLetsAReaderSeeTheCommandCloseAPipe(t *testing.T) {
	t.Parallel()
	cmd := lab.NewNode(t, "t4").Exec(memory("1Gi"), "sh", "-c", "exec sleep 1000 >&- 3>&-")
	reader, writer, err := os.Pipe()
	lab.Check(t, err)
	defer reader.Close()
	cmd.Stdout, cmd.ExtraFiles = writer, []*os.File{writer}
	p := lab.Start(t, cmd)
	lab.Check(t, errors.Join(writer.Close(), reader.SetDeadline(time.Now().Add(lab.Patience))))
	if _, err := io.ReadAll(reader); err != nil || p.Exited() {
		t.Errorf("reading gave %v, and exec has ended: %v", err, p.Exited())
	}
}

func TestCtrlCStopsAShellsLoopOverExec(t *testing.T) {
	t.Parallel()
	cmd := lab.NewNode(t, "t4").Exec(memory("1Gi"), "sh", "-c", `echo ready; [ -n "$AGAIN" ] || exec sleep 1000`)
	term := lab.OnTerminal(t, before(cmd, "bash", "-c", `for again in "" yes; do AGAIN=$again "$@"; done`, "bash"))
	awaitOutput(t, term.Process, "ready", 1)
	term.Press("\x03")
	if status := term.Wait(); status != 130 || term.Stdout() != "ready\n" {
		t.Errorf("the loop ended with status %d, and wrote %q", status, term.Stdout())
	}
}

func TestExecObeysJobControl(t *testing.T) {
	t.Parallel()
	// The second command stops itself, as an editor does once it has tidied the screen.
	for script, keys := range map[string]string{"": "\x1a", "kill -TSTP $$;": ""} {
		cmd := lab.NewNode(t, "t4").Exec(memory("1Gi"), "sh", "-c", "echo ready;"+script+`read -r line; echo "got $line"; exit 7`)
		term := lab.OnTerminal(t, before(cmd, "bash", "-mc", `"$@"; echo "stopped with $?" >&2; fg >&2`, "bash"))
		awaitOutput(t, term.Process, "ready", 1)
		term.Press(keys)
		lab.AwaitHas(t, term.Screen, "stopped with 148")
		term.Press("more\n")
		if status := term.Wait(); status != 7 || !strings.Contains(term.Stdout(), "got more") {
			t.Errorf("after fg it ended with status %d, and wrote %q", status, term.Stdout())
		}
	}
}

func TestExecGoesOnWhenOnlyItsCommandIsContinued(t *testing.T) {
	t.Parallel()
	p := lab.Start(t, lab.NewNode(t, "t4").Exec(memory("1Gi"), "sh", "-c", "echo $$; kill -STOP $$; exit 7"))
	defer p.Signal(unix.SIGKILL)
	awaitOutput(t, p, "\n", 1)
	lab.Await(t, "exec to stop", func() bool { return stateOf(p.HostPID()) == "T" })
	var command int
	_, err := fmt.Sscan(p.Stdout(), &command)
	lab.Check(t, err)
	lab.Check(t, unix.Kill(command, unix.SIGCONT))
	if status := p.Wait(); status != 7 {
		t.Errorf("the status is %d, want 7", status)
	}
}
