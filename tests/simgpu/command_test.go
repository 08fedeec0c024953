package simgpu_test

import (
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

// simgpuRun returns a command that must leave its temporary folder empty.
func simgpuRun(t *testing.T, args ...string) *exec.Cmd {
	t.Helper()
	dir := lab.TempDir(t)
	lab.Check(t, os.Chmod(dir, 0o777))
	t.Cleanup(func() {
		if left, err := os.ReadDir(dir); err != nil || len(left) > 0 {
			t.Errorf("left behind: %v, %v", left, err)
		}
	})
	cmd := exec.Command(lab.Built(t, "bin/simgpu"), append([]string{"run"}, args...)...)
	cmd.Dir, cmd.Env = "/", append(os.Environ(), "TMPDIR="+dir)
	return cmd
}

func TestRunReturnsTheCommandsStatus(t *testing.T) {
	for script, want := range map[string]int{
		`test -e "$GPU_SHARED_DRIVER_ROOT/dev/nvidia1" && exit 7`: 7,
		"kill -9 $$": 137,
	} {
		equal(t, script, lab.Start(t, simgpuRun(t, "t4, A100+mig", "--", "sh", "-c", script)).Wait(), want)
	}
	equal(t, "no such command", lab.Start(t, simgpuRun(t, "t4", "--", "no-such-command")).Wait(), 127)
}

func TestRunPassesSignalsOn(t *testing.T) {
	p := lab.Start(t, simgpuRun(t, "t4", "--", "sh", "-c", `trap "exit 9" TERM; echo up; while sleep 0.01; do :; done`))
	lab.Await(t, "the trap", func() bool { return p.Stdout() != "" })
	equal(t, "status", p.Stop(syscall.SIGTERM), 9)
}

func TestRunNeedsNoRoot(t *testing.T) {
	cmd := simgpuRun(t, "--instant", "--context-mib=0", "t4+mib=2048", "--", lab.Built(t, "test/probe"))
	if os.Geteuid() == 0 {
		lab.AsUser(cmd, 1000)
	}
	p := probe.Start(t, cmd).Context(0)
	equal(t, "free", p.Fill(), 1600*MiB)
	equal(t, "status", p.Close(), 0)
}

func TestRunNamesWhatIsWrong(t *testing.T) {
	for args, words := range map[string]string{
		"t5 -- true":                             "rtx2080ti",
		"t4+mig -- true":                         "has no MIG",
		"t4+sms=0 -- true":                       "+sms=COUNT",
		"t4 true":                                "usage",
		"--without cuNothing t4 -- true":         "cuNothing",
		"--nvidia-smi /no/such/file t4 -- true":  "/no/such/file",
		strings.Repeat("t4,", 16) + "t4 -- true": "17 cards",
	} {
		lab.Fails(t, simgpuRun(t, strings.Fields(args)...), words)
	}
}
