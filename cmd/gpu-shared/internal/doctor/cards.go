package doctor

import (
	"context"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"

	"gpu-shared.io/gpu-shared/cmd/gpu-shared/internal/describe"
	"gpu-shared.io/gpu-shared/internal/devices"
	"gpu-shared.io/gpu-shared/internal/text"
	"gpu-shared.io/gpu-shared/internal/toolkit"
	"gpu-shared.io/gpu-shared/limiter"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

func (v *visit) checkDriver(ctx context.Context) {
	paths := v.paths
	if v.config == nil {
		paths.Config = os.DevNull
	}
	status, err := limiter.Survey(ctx, paths)
	if err != nil {
		v.noteError(Fail, err, "check that `nvidia-smi` works")
		return
	}
	v.status = &status
	v.note(Pass, "", "NVIDIA %s; NVML answers", status.Driver)
	// The daemon has that helper make the node when it is first needed.
	if _, err := exec.LookPath("nvidia-modprobe"); err != nil && !v.driverHas("dev/nvidia-uvm") {
		v.note(Fail, "install nvidia-modprobe, and run `nvidia-modprobe -u -c=0` as root", "/dev/nvidia-uvm is missing, and CUDA in a container cannot make it")
	}
	v.checkDriverParts()
}

// checkDriverParts names the libraries that distributions package apart from the driver's core.
func (v *visit) checkDriverParts() {
	cuda, err := v.paths.FindDriver("libcuda.so.1")
	if err != nil {
		return // the trial allocation reports it
	}
	files, _ := filepath.Glob(filepath.Join(filepath.Dir(cuda), "lib*")) // a bad pattern matches nothing
	// A headless node often has neither, so this is no warning.
	for _, missing := range toolkit.MissingParts("video,graphics", files) {
		v.note(Pass, "", "optional: %s", missing)
	}
}

// driverHas looks for one of the kernel's files, which some installs show under the driver's root.
func (v *visit) driverHas(path string) bool {
	return slices.ContainsFunc([]string{v.paths.DriverRoot, "/"}, func(root string) bool {
		_, err := os.Stat(filepath.Join(root, path))
		return err == nil
	})
}

func label(g client.GPUStatus) string {
	if g.Name == "" {
		return fmt.Sprintf("GPU %d", g.Index)
	}
	return fmt.Sprintf("GPU %d (%s)", g.Index, g.Name)
}

func inMIGMode(g client.GPUStatus) bool {
	return g.MIG != nil && g.MIG.Enabled
}

// displayServer matches a process's name as the kernel has it, cut to 15 bytes.
var displayServer = regexp.MustCompile(`^(X|Xorg|Xwayland|gnome-shell|kwin_\w+|mutter|sway|Hyprland|weston|cosmic-comp)$`)

func (v *visit) checkCards(context.Context) {
	if v.status == nil {
		v.note(Skip, "", "this check needs the driver")
		return
	}
	for _, g := range v.status.GPUs {
		warnings := describe.Warnings(g)
		desktop := slices.IndexFunc(g.Outsiders, func(p client.Process) bool { return displayServer.MatchString(p.Command) })
		switch {
		case !g.Healthy:
			v.noteError(Fail, fmt.Errorf("%s takes no shares: %s", label(g), g.Problem),
				fmt.Sprintf("look for Xid errors in `dmesg`, then stop all that uses the GPU and run `nvidia-smi --gpu-reset -i %d`, or reboot", g.Index))
			continue // the rest is out of date
		case g.Total == 0:
			v.note(Fail, fmt.Sprintf(`give its size under [gpu.%d] in %s, like capacity = "96Gi"`, g.Index, v.paths.Config), "NVML cannot tell the memory of %s", label(g))
		case g.Cordoned:
			v.note(Warn, fmt.Sprintf("run `gpu-shared uncordon %d` as root when the work on it is done", g.Index), "%s takes no new shares: %s", label(g), g.Problem)
		case inMIGMode(g):
			v.note(Pass, "", "%s is in MIG mode", label(g))
		case g.Problem != "" && !g.Exclusive: // whose warning has the cause and the fix
			v.noteError(Fail, fmt.Errorf("%s takes no shares: %s", label(g), g.Problem), "see `gpu-shared events`")
		case desktop >= 0 && v.config != nil && !v.reserves(g):
			// A desktop grows with each window and screen.
			reserve := (2*g.Others/share.GiB + 1) * share.GiB
			v.note(Warn, fmt.Sprintf(`put reserve = "%v" under [gpu.%d] in %s, and restart the daemon`, reserve, g.Index, v.paths.Config),
				"%s drives a desktop (%s, %v in all), which could run out of memory once shares fill the GPU", label(g), text.Plain(g.Outsiders[desktop].Command), g.Others)
		case len(warnings) == 0:
			v.note(Pass, "", "%s has %v free of %v", label(g), g.Free, g.Usable)
		}
		for _, warning := range warnings {
			v.note(Warn, warning.Fix, "%s: %s", label(g), warning.Cause)
		}
	}
	if v.config == nil {
		return
	}
	for _, name := range slices.Sorted(maps.Keys(v.config.Cards)) {
		if !slices.ContainsFunc(v.status.GPUs, func(g client.GPUStatus) bool { return devices.Matches(name, g.Index, g.UUID) }) {
			v.note(Warn, "name a GPU that `nvidia-smi -L` lists, or remove the table", "[gpu.%s] in %s matches no GPU, so it has no effect", name, v.paths.Config)
		}
	}
}

func (v *visit) reserves(g client.GPUStatus) bool {
	for name, card := range v.config.Cards {
		if card.Reserve != nil && devices.Matches(name, g.Index, g.UUID) {
			return true
		}
	}
	return v.config.Card.Reserve != nil
}

func (v *visit) checkMIG(context.Context) {
	if v.status == nil {
		return
	}
	for _, g := range v.status.GPUs {
		switch {
		case g.MIG == nil:
		case g.MIG.Pending:
			v.note(Warn, fmt.Sprintf("stop all that uses it, this daemon too, and run `nvidia-smi --gpu-reset -i %d`, or reboot", g.Index),
				"a change of MIG mode on %s waits for a reset", label(g))
		case !g.MIG.Enabled:
			v.note(Pass, "", "%s can be partitioned, after `gpu-shared mig enable %d`", label(g), g.Index)
		case !v.driverHas("proc/driver/nvidia-caps/mig-minors"):
			v.note(Fail, "load the driver's kernel module again, or reboot", "/proc/driver/nvidia-caps/mig-minors is missing, so no partition of %s can reach a container", label(g))
		default:
			v.note(Pass, "", "%s is partitioned on demand; partitions: %d", label(g), len(g.MIG.Partitions))
		}
	}
}
