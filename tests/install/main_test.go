// Package install tests what an operator meets: the packages, setup, the hook on its own, doctor,
// top and the metrics. A test that uses the sandbox's /etc or its usual sockets is not parallel.
package install

import (
	"os"
	"os/exec"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

const GiB = lab.GiB

func TestMain(m *testing.M) {
	lab.Sandbox()
	m.Run()
}

func memory(size string) lab.Request { return lab.Request{"memory": size} }

// checkCap checks that a probe is told of its cap, and is held to it.
func checkCap(t *testing.T, p *probe.Probe, size uint64) {
	t.Helper()
	if total := p.Context(0).MemInfo().Total; total != size {
		t.Errorf("CUDA's total is %d MiB, want %d", total>>20, size>>20)
	}
	p.Refused(size)
	p.Free(p.Alloc(size / 4))
}

// missing stands for the content of a file that does not exist.
const missing = "(no file)"

func contentOf(t *testing.T, path string) string {
	t.Helper()
	if _, err := os.Lstat(path); os.IsNotExist(err) {
		return missing
	}
	return lab.ReadFile(t, path)
}

func checkContent(t *testing.T, when, path, want string) {
	t.Helper()
	if got := contentOf(t, path); got != want {
		t.Errorf("%s, %s holds:\n%s\nwant:\n%s", when, path, got, want)
	}
}

// put writes a file, unless it is to be missing.
func put(t *testing.T, path, text string) {
	t.Helper()
	if text != missing {
		lab.WriteFile(t, path, text, 0o644)
	}
}

// forgetSetUp clears the sandbox's engine configs and setup's records, now and when the test ends.
// Until then our programs' folder, where setup makes a link, is an overlay.
func forgetSetUp(t *testing.T) {
	t.Helper()
	lab.NeedSandbox(t)
	forget := func() {
		lab.Output(t, exec.Command("rm", "-rf", "/etc/docker", "/etc/containerd", "/etc/crio", "/var/lib/gpu-shared"))
	}
	forget()
	t.Cleanup(forget)
	bin := lab.Built(t, "bin")
	lab.Output(t, exec.Command("sh", "-ec", `mkdir "$1/upper" "$1/work"; mount -t overlay -o "lowerdir=$0,upperdir=$1/upper,workdir=$1/work" bin "$0"`, bin, lab.TempDir(t)))
	t.Cleanup(func() { lab.Output(t, exec.Command("umount", "--lazy", bin)) })
}
