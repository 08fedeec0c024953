package limiter

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/internal/inject"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// ListCardsFlag is the hidden flag of `gpu-shared exec` that calls ListCards.
const ListCardsFlag = "list-cards"

// FindDriver gives the file behind one of the libraries of NVIDIA's driver.
func (p Paths) FindDriver(name string) (string, error) {
	return (&gpu.Driver{Root: p.DriverRoot}).Library(name)
}

// ListCards writes the UUIDs of the cards that CUDA shows this process. It goes around our libraries, which would show only a share's.
func ListCards(w io.Writer, paths Paths) error {
	library, err := paths.FindDriver("libcuda.so.1")
	if err != nil {
		return err
	}
	_, err = fmt.Fprintln(w, strings.Join(gpu.VisibleToCUDA(inject.Unmasked(library)), " "))
	return err
}

// findCards narrows the request to the cards that the command could use without exec.
// A scheduler such as Slurm names them in CUDA_VISIBLE_DEVICES, in a device cgroup, or in both.
func (e *execution) findCards(ctx context.Context) (err error) {
	var denied int
	if e.ask.Minors, denied = gpu.Minors(e.paths.DriverRoot); len(e.ask.Minors) == 0 && denied > 0 {
		return errors.New("this process may open no /dev/nvidiaN; ask your scheduler for a GPU, or join the group that owns those files")
	}
	visible, set := os.LookupEnv(visibleCards)
	if !set {
		return nil
	}
	if e.ask.Visible, err = share.ParseDevices(visible); err != nil {
		return fmt.Errorf("CUDA_VISIBLE_DEVICES names no GPU to choose from (%w); correct it or unset it", err)
	}
	if len(e.ask.Minors)+denied < 2 || !slices.ContainsFunc(e.ask.Visible, func(name string) bool { return name[0] <= '9' }) {
		return nil
	}
	// Only CUDA knows what its numbers mean: it leaves out the cards that it may not open, and puts the fastest first.
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	list := exec.CommandContext(ctx, "/proc/self/exe", "--driver-root", e.paths.DriverRoot, "exec", "--"+ListCardsFlag)
	out, err := list.Output()
	if err != nil {
		return fmt.Errorf("asking CUDA which GPUs CUDA_VISIBLE_DEVICES names: %w; name them by UUID", err)
	}
	// If it lacks one, such as a card in MIG mode that has no partition yet, they count as NVML's.
	if uuids := strings.Fields(string(out)); len(uuids) == len(e.ask.Visible) {
		e.ask.Visible = uuids
	}
	return nil
}
