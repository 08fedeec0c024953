package doctor

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	// trialCap has room for the largest context that we know of.
	trialCap   = share.GiB
	trialSize  = 2 * share.MiB
	trialLimit = time.Minute
)

// checkAllocation runs Allocate under `gpu-shared exec`, as a user would run a program.
func (v *visit) checkAllocation(ctx context.Context) {
	if v.status == nil || v.failed("config", "files") {
		v.note(Skip, "", "this check needs the driver, a valid config and all of gpu-shared's files")
		return
	}
	card := slices.IndexFunc(v.status.GPUs, func(g client.GPUStatus) bool {
		return !inMIGMode(g) && min(g.Free, v.status.LargestFit) >= trialCap
	})
	if card < 0 {
		v.note(Skip, "", "this check needs %v free on a GPU that is not in MIG mode", trialCap)
		return
	}
	g := v.status.GPUs[card]

	stateDir := v.paths.StateDir
	if !v.daemonServes { // exec would wait for it, but runs standalone where no daemon has been
		var err error
		if stateDir, err = os.MkdirTemp("", "gpu-shared-doctor"); err != nil {
			v.note(Skip, "", "this check needs the daemon, or a temporary folder: %v", err)
			return
		}
		defer os.RemoveAll(stateDir)
	}
	ctx, cancel := context.WithTimeout(ctx, trialLimit)
	defer cancel()
	self := filepath.Join(v.install.Bin, "gpu-shared")
	trial := exec.CommandContext(ctx, self, "--config", v.paths.Config, "--state-dir", stateDir, "--driver-root", v.paths.DriverRoot,
		"exec", "--memory", trialCap.String(), "--gpus", "1", "--devices", g.UUID, "--isolation", "soft", "--", self, "doctor", "--trial")
	trial.Env = slices.DeleteFunc(os.Environ(), func(entry string) bool {
		return strings.HasPrefix(entry, "GPU_SHARED_") || strings.HasPrefix(entry, "CUDA_VISIBLE_DEVICES=")
	})
	trial.Cancel = func() error { return trial.Process.Signal(unix.SIGTERM) } // which exec passes on
	trial.WaitDelay = time.Second
	out, err := trial.CombinedOutput()
	if err == nil {
		v.note(Pass, "", "under a cap of %v on %s, CUDA gave %v and refused %[1]v more", trialCap, label(g), trialSize)
		return
	}
	if said := strings.TrimSpace(string(out)); said != "" && ctx.Err() == nil {
		err = errors.New(strings.TrimPrefix(said[strings.LastIndexByte(said, '\n')+1:], "gpu-shared: "))
	}
	v.noteError(Fail, err, "check that a CUDA program runs on this node without gpu-shared")
}
