package setup

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/internal/toolkit"
)

// This file makes dockerd accept --gpus on a node without NVIDIA's toolkit. It
// does so if it finds the toolkit's hook on its PATH, and it looks only as it starts.

// environ gives dockerd's environment, or ours if it is not running. It gives nil
// for a config that the operator named and no dockerd reads: it may be for another machine.
func (d *docker) environ() []string {
	switch {
	case d.process != nil:
		return d.process.env
	case d.config == "":
		return os.Environ()
	}
	return nil
}

func (d *docker) lacksToolkit() bool {
	return d.environ() != nil && toolkit.FindHook(d.environ()) == ""
}

// linkPlaces gives the paths at which dockerd would find our link, the best first.
func (d *docker) linkPlaces() []string {
	var places []string
	for _, dir := range slices.Compact([]string{d.bin, "/usr/local/bin"}) {
		if slices.Contains(toolkit.SearchPath(d.environ()), dir) {
			places = append(places, filepath.Join(dir, toolkit.Hook))
		}
	}
	return places
}

// linkedAt gives our link's state, or nil if there is none that works.
func (d *docker) linkedAt() fs.FileInfo {
	for _, place := range d.linkPlaces() {
		if _, err := os.Stat(place); err == nil && toolkit.IsOurLink(place) {
			link, _ := os.Lstat(place)
			return link
		}
	}
	return nil
}

// gpusProblem says why dockerd would refuse --gpus, or gives nil.
func (d *docker) gpusProblem() *Problem {
	if !d.lacksToolkit() {
		return nil
	}
	switch link := d.linkedAt(); {
	case len(d.linkPlaces()) == 0:
		return &Problem{
			errors.New("dockerd refuses --gpus, as neither NVIDIA's toolkit nor our programs are on its PATH"),
			"put " + d.bin + " or /usr/local/bin on its PATH, and " + d.rerun(),
		}
	case link == nil:
		return &Problem{errors.New("dockerd refuses --gpus, as it has no " + toolkit.Hook), d.rerun()}
	case d.process.startedBefore(link.ModTime()):
		return needsRestart
	}
	return nil
}

var needsRestart = &Problem{
	errors.New("dockerd refuses --gpus and Compose's GPU syntax until it is restarted"),
	"run `systemctl restart docker`, which stops running containers unless live-restore is on",
}

// allowGPUs makes the link. It restarts dockerd only if that is allowed and stops no container.
func (d *docker) allowGPUs(ctx context.Context, o Options) error {
	left := d.gpusProblem()
	if left == nil {
		return nil
	}
	if places := d.linkPlaces(); len(places) > 0 && d.linkedAt() == nil {
		hook := filepath.Join(d.bin, layout.HookProgram)
		if o.DryRun {
			d.say(o, "would link %s to %s, for --gpus.", places[0], hook)
			return nil
		}
		place, err := linkAtFirst(places, hook)
		if err != nil {
			return problem("correct that, or install NVIDIA's Container Toolkit", "the runtime is set up, but dockerd will refuse --gpus: %w", err)
		}
		d.say(o, "linked %s to our hook, so that --gpus works without NVIDIA's toolkit.", place)
		if left = needsRestart; d.process == nil {
			return nil
		}
	}
	if left == needsRestart && o.Restart && !o.DryRun && d.restartStopsNothing(ctx) {
		return d.restart(ctx, o)
	}
	d.say(o, "%v.", left)
	return nil
}

// linkAtFirst goes on to the next place if it cannot write to one, as on a read-only /usr.
func linkAtFirst(places []string, target string) (place string, err error) {
	for _, place = range places {
		if toolkit.IsOurLink(place) {
			_ = os.Remove(place) // it dangles; if it stays, Symlink says so
		}
		if err = os.Symlink(target, place); err == nil {
			break
		}
	}
	return place, err
}

// disallowGPUs removes the link, but not a hook of NVIDIA's that has replaced it.
func (d *docker) disallowGPUs(o Options) (changed bool, err error) {
	if d.environ() == nil {
		return false, nil
	}
	for _, dir := range slices.Compact([]string{d.bin, "/usr/local/bin"}) {
		switch place := filepath.Join(dir, toolkit.Hook); {
		case !toolkit.IsOurLink(place):
		case o.DryRun:
			d.say(o, "would remove the link %s.", place)
		default:
			if err := os.Remove(place); err != nil {
				return changed, fmt.Errorf("removing our stand-in for NVIDIA's hook: %w", err)
			}
			changed = true
			d.say(o, "removed the link %s. --gpus now needs NVIDIA's toolkit.", place)
		}
	}
	return changed, nil
}
