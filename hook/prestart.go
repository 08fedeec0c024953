package hook

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"

	pathrs "github.com/cyphar/filepath-securejoin/pathrs-lite"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
	"gpu-shared.io/gpu-shared/shim"
)

const useWrapper = "run the container through gpu-shared-runtime"

// prestart books a share for a container that already has its GPUs. Its spec can
// no longer change, so only the watchdog and the driver can enforce the cap.
func prestart(ctx context.Context, state specs.State) error {
	if state.Pid <= 0 {
		return fmt.Errorf("stdin holds no container's pid; run `%s prestart` at the stage prestart or createRuntime", layout.HookProgram)
	}
	spec, err := readSpec(state.Bundle)
	if err != nil {
		return err
	}
	if shim.IsSandbox(spec) || shim.HasShare(spec) {
		logrus.Debugf("container %.12q is a pod's sandbox, or has a share already", state.ID)
		return nil
	}
	request, err := share.Parse(spec.Annotations, spec.Process.Env)
	if err != nil {
		return err
	}
	minors, err := cardsIn(state.Pid, spec.Root.Path)
	if request.IsZero() && (err == nil && len(minors) == 0 || !shim.HasDefaults(layout.Config())) {
		logrus.Debugf("container %.12q has no request, and no default applies to its %d GPUs", state.ID, len(minors))
		return nil
	}
	if err != nil {
		return fmt.Errorf("looking for GPUs in the container's /dev: %w; %s", err, useWrapper)
	}
	if request, err = bareRequest(request, len(minors)); err != nil {
		return err
	}

	owner := share.Owner{Kind: share.KindContainer, ID: state.ID}
	// Until it is bound, the share ends with this process.
	grant, err := client.New(layout.StateDir()).Grant(ctx, client.Ask{Owner: owner, Request: request, Minors: minors, NoLibrary: true})
	if err != nil {
		return err
	}
	if s := grant.Share; s.ComputeLimit != 0 || s.GPUs[0].Compute != 0 {
		return errors.New("this node's [defaults] set compute or compute-limit, which a prestart hook cannot enforce; " + useWrapper)
	}
	return bindContainer(ctx, grant.Share.ID, state, client.Binding{})
}

// bareRequest makes a request name all the cards that a container has, whatever
// the node's defaults, and refuses one that needs the spec to change.
func bareRequest(r share.Request, cards int) (share.Request, error) {
	switch {
	case r.Compute != 0 || r.ComputeLimit != 0 || r.Priority.Rank() != 0:
		return r, errors.New("a prestart hook cannot add the library that enforces compute and compute-limit, and priority; leave them out, or " + useWrapper)
	case r.Isolation == share.IsolationMIG:
		return r, errors.New("a prestart hook cannot add a MIG partition; leave isolation out, or " + useWrapper)
	case cards == 0:
		return r, errors.New("the container has no GPU, and a prestart hook cannot add one; give it one before this hook runs, or " + useWrapper)
	case r.GPUs != 0 && r.GPUs != cards:
		return r, fmt.Errorf("the container asks for %d GPUs and has %d, which a prestart hook cannot change; leave gpus out, or %s", r.GPUs, cards, useWrapper)
	}
	r.Isolation = share.IsolationSoft
	return r.Or(share.Request{GPUs: cards, Devices: []string{"all"}}), nil
}

var cardNode = regexp.MustCompile(`^nvidia\d+$`)

// cardsIn gives the minors of the cards in a container's /dev. The spec would
// not tell of those that NVIDIA's hook has added. The container's root has not
// changed yet, and its image is not trusted.
func cardsIn(pid int, rootfs string) ([]int, error) {
	rootfs, err := filepath.EvalSymlinks(rootfs)
	if err != nil {
		return nil, err
	}
	handle, err := pathrs.OpenInRoot(fmt.Sprintf("/proc/%d/root%s", pid, rootfs), "dev")
	if err != nil {
		return nil, err
	}
	defer handle.Close()
	dev, err := pathrs.Reopen(handle, os.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return nil, err
	}
	defer dev.Close()
	const most = 1 << 16
	names, err := dev.Readdirnames(most)
	if len(names) == most {
		return nil, fmt.Errorf("it has %d files or more", most)
	}
	var minors []int
	for _, name := range names {
		var node unix.Stat_t
		if cardNode.MatchString(name) && unix.Fstatat(int(dev.Fd()), name, &node, unix.AT_SYMLINK_NOFOLLOW) == nil && node.Mode&unix.S_IFMT == unix.S_IFCHR {
			minors = append(minors, int(unix.Minor(node.Rdev)))
		}
	}
	slices.Sort(minors)
	return slices.Compact(minors), err
}
