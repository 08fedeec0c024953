// Package host installs gpu-shared on a node from a privileged pod, and becomes its daemon.
package host

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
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

// nodeRoot shows the node's files to a pod that shares its pids.
const nodeRoot = "/proc/1/root"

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

	if _, err := os.Stat(nodeRoot + "/usr/bin/gpu-shared"); err == nil && os.Getpid() != 1 {
		return errors.New("this node has gpu-shared's package; remove it, or set the chart's install.enabled=false")
	}
	lock, err := AwaitLock(ctx, nodeRoot+layout.DaemonLock(layout.DefaultStateDir), o.Log)
	if err == nil {
		err = lock.Close() // the daemon takes it
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return onNode(func() error { return becomeDaemon(ctx, o, image.FS(), settings) })
}

func becomeDaemon(ctx context.Context, o Options, image fs.FS, settings []byte) error {
	root, err := awaitDriver(ctx, o.DriverRoot, o.Log)
	if err != nil {
		return err
	}
	if err := errors.Join(copyTree(image, o.Prefix), put(layout.DefaultConfig, settings, 0o644)); err != nil {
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

// Command replaces this process with the node's gpu-shared, as if that were run there.
func Command(prefix string, args []string) error {
	return onNode(func() error {
		program := filepath.Join(prefix, "bin", "gpu-shared")
		err := unix.Exec(program, append([]string{program}, args...), append(environment, "TERM="+os.Getenv("TERM")))
		return fmt.Errorf("running the node's %s: %w; it is installed once the node has NVIDIA's driver, so see this pod's log", program, err)
	})
}

// onNode runs work on a thread that has entered the node, and never on the first thread. Probes and `kubectl exec` join
// that one's namespaces, so they find the pod's programs until the node has its own, and this process has become the daemon.
func onNode(work func() error) error {
	runtime.LockOSThread() // for good: the thread is no use to any other goroutine
	if unix.Gettid() == os.Getpid() {
		done := make(chan error)
		go func() { done <- onNode(work) }()
		return <-done
	}
	if err := enter(); err != nil {
		return fmt.Errorf("entering the node: %w; run this in a privileged pod with hostPID", err)
	}
	return work()
}

// enter moves the calling thread, and what it starts, among the node's files
// and cgroups. The daemon's mounts and paths must be the engine's.
func enter() error {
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
