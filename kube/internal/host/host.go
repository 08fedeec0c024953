// Package host installs gpu-shared on a node from a privileged pod, and becomes its daemon.
package host

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/internal/layout"
)

// Options say what to install, and where. Config is a path in the pod; the others are on the node.
type Options struct {
	Config string
	Prefix string
	// DriverRoot is empty if the driver is to be looked for.
	DriverRoot string
	// Setup is the arguments of `gpu-shared setup`, which is not run if there are none.
	Setup []string
	Log   logrus.FieldLogger
}

// environment is the daemon's and setup's. The pod's own would only mislead them.
var environment = []string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/home/kubernetes/bin"}

// Run returns only if it fails, or ctx ends. It changes nothing on a node that has no driver.
func Run(ctx context.Context, o Options) error {
	if !filepath.IsAbs(o.Prefix) {
		return fmt.Errorf("the prefix %q is not an absolute path; give one like /opt/gpu-shared", o.Prefix)
	}
	if _, err := config.Load(o.Config); err != nil {
		return err
	}
	settings, errSettings := os.ReadFile(o.Config)
	install, errInstall := layout.FindInstall()
	image, errImage := os.OpenRoot(filepath.Dir(install.Bin))
	if err := errors.Join(errSettings, errInstall, errImage); err != nil {
		return err
	}
	defer image.Close()

	if err := enter(); err != nil {
		return fmt.Errorf("entering the node: %w; run this in a privileged pod with hostPID", err)
	}
	if _, err := os.Stat("/usr/bin/gpu-shared"); err == nil {
		return errors.New("this node has gpu-shared's package; remove it, or set the chart's install.enabled=false")
	}
	root, err := awaitDriver(ctx, o.DriverRoot, o.Log)
	if err != nil {
		return err
	}
	if err := errors.Join(copyTree(image.FS(), o.Prefix), put(layout.DefaultConfig, settings, 0o644)); err != nil {
		return fmt.Errorf("installing on the node: %w; choose a prefix that is writable and may hold programs", err)
	}
	program := filepath.Join(o.Prefix, "bin", "gpu-shared")
	if len(o.Setup) > 0 {
		setup := exec.Command(program, append([]string{"setup"}, o.Setup...)...)
		setup.Env, setup.Stdin, setup.Stdout, setup.Stderr = environment, os.Stdin, os.Stdout, os.Stderr
		if err := setup.Run(); err != nil {
			return fmt.Errorf("setting the engine up: %w", err)
		}
	}
	o.Log.WithField("driver-root", root).Info("installed under " + o.Prefix)
	return fmt.Errorf("running %s: %w", program, unix.Exec(program, []string{program, "--driver-root", root, "daemon"}, environment))
}

// enter moves the calling goroutine, and what it starts, among the node's files
// and cgroups. The daemon's mounts and paths must be the engine's.
func enter() error {
	runtime.LockOSThread() // for good: the thread is no use to any other goroutine
	if os.Getpid() == 1 {
		return errors.New("this pod has a pid namespace of its own")
	}
	// A thread that shares its root with others cannot change it.
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	for _, kind := range []string{"cgroup", "mnt"} {
		namespace, err := os.Open("/proc/1/ns/" + kind)
		if err != nil {
			return err
		}
		if err := errors.Join(unix.Setns(int(namespace.Fd()), 0), namespace.Close()); err != nil {
			return fmt.Errorf("its %s namespace: %w", kind, err)
		}
	}
	return nil
}
