package doctor

import (
	"context"
	"errors"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"gpu-shared.io/gpu-shared/cmd/gpu-shared/internal/setup"
	"gpu-shared.io/gpu-shared/internal/layout"
)

// checkHost checks what `setup host` has done, down to a program that asks for nothing.
func (v *visit) checkHost(ctx context.Context) {
	switch err := (setup.Host{StateDir: v.paths.StateDir, FindDriver: v.paths.FindDriver}).Check(ctx); {
	case errors.Is(err, setup.ErrHostNotSetUp) && (v.usesNRI || v.config != nil && v.config.KubeletAllocates()):
		return
	case errors.Is(err, setup.ErrHostNotSetUp):
		v.noteError(Warn, err, "")
		return
	case err != nil:
		v.noteError(Fail, err, "run `gpu-shared setup host` as root")
		return
	}
	trial := exec.CommandContext(ctx, filepath.Join(v.install.Bin, "gpu-shared"), "doctor", "--trial-host")
	trial.Env = []string{layout.StateDirVariable + "=" + v.paths.StateDir}
	switch out, err := trial.CombinedOutput(); {
	case err != nil:
		v.note(Fail, "run `gpu-shared setup host --undo` if CUDA then works, and report this as a bug", "a program that asks for nothing: %s", strings.TrimSpace(string(out)))
	case len(out) == 0 && v.daemonServes:
		v.note(Warn, "check that no card is in MIG mode or wholly reserved", "CUDA works, but a program that asks for nothing gets no share")
	case !v.daemonServes:
		v.note(Warn, "start the daemon", "CUDA works, and programs have the bare driver")
	default:
		v.note(Pass, "", "a program that asks for nothing gets a share")
	}
	if conn, err := net.Dial("unix", layout.AbstractSocket); err == nil {
		_ = conn.Close()
	} else if v.daemonServes {
		v.note(Warn, restartDaemon, "programs in Apptainer cannot reach the daemon, and get no share")
	}
	for _, dir := range filepath.SplitList(os.Getenv("LD_LIBRARY_PATH")) {
		_, errOurs := os.Stat(filepath.Join(dir, "limits"))
		if _, err := os.Stat(filepath.Join(dir, "libcuda.so.1")); err == nil && errOurs != nil && filepath.Base(dir) != "refuse" {
			v.note(Warn, "take it out; the loader finds the driver without it", "LD_LIBRARY_PATH has %s, whose libcuda.so.1 comes before ours, so programs that inherit it have no share", dir)
		}
	}
}

// StartBare starts CUDA as any program does, and reports whether this process then has a share.
func StartBare() (inShare bool, err error) {
	if err := startCUDA(); err != nil {
		return false, err
	}
	maps, err := os.ReadFile("/proc/self/maps")
	return strings.Contains(string(maps), "/limits\n"), err
}
