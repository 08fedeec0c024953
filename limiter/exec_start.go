package limiter

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/internal/toolkit"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/inject"
	"gpu-shared.io/gpu-shared/limiter/internal/supervise"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	libraryPath = "LD_LIBRARY_PATH"
	// configPath is where Vulkan's loader looks for layers.
	configPath   = "XDG_CONFIG_DIRS"
	visibleCards = "CUDA_VISIBLE_DEVICES"
	// outerCards holds the visibleCards that an exec has set and, after a space, any that it replaced.
	outerCards = "GPU_SHARED_EXEC_REPLACED"
)

// leaveOuterShare undoes what an outer exec did to the environment, and reports whether there is one.
func leaveOuterShare() (nested bool) {
	if ours, theirs, had := strings.Cut(os.Getenv(outerCards), " "); ours != "" && ours == os.Getenv(visibleCards) {
		if _ = os.Unsetenv(visibleCards); had { // these fail only for a bad name
			_ = os.Setenv(visibleCards, theirs)
		}
	}
	nested = tenant.Marked() || slices.ContainsFunc(filepath.SplitList(os.Getenv(libraryPath)), inject.IsExecDir)
	for _, name := range []string{libraryPath, configPath} {
		dirs := filepath.SplitList(os.Getenv(name))
		own := slices.DeleteFunc(slices.Clone(dirs), func(dir string) bool { return inject.IsExecDir(dir) || strings.HasSuffix(dir, "/gpu-shared/refuse") })
		if len(own) < len(dirs) {
			_ = os.Setenv(name, strings.Join(own, ":"))
		}
	}
	return nested
}

// start runs the command in the share, until it and its descendants have ended.
func (e *execution) start(grant client.Grant, command supervise.Command) (status int, err error) {
	command.Forked = func(pid int) {
		if err := tenant.Mark(pid, &grant.Share); err != nil {
			fmt.Fprintf(os.Stderr, "gpu-shared: warning: if exec is killed, the command's children will lose their share (%v); "+
				"lift the hard limit on file locks (`ulimit -Hx`)\n", err)
		}
	}
	onOwnThread(func() {
		if command.Env, err = e.enter(grant); err != nil {
			status = StatusFailed
		} else if status, err = e.supervisor.Run(command); err != nil {
			status, err = cannotRun(command.Args[0], err)
		}
	})
	return status, err
}

// onOwnThread calls f on a thread that ends with it, so that f may change its namespaces.
func onOwnThread(f func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		if unix.Gettid() != os.Getpid() {
			f()
			return
		}
		// The first thread never ends, and /proc/self shows its namespaces.
		defer runtime.UnlockOSThread()
		onOwnThread(f)
	}()
	<-done
}

// enter readies the calling thread to start the command, and gives the command's environment.
func (e *execution) enter(grant client.Grant) ([]string, error) {
	env, edits := os.Environ(), grant.Edits.Env
	if e.namespace {
		if err := inject.NewNamespace(); err != nil {
			return nil, fmt.Errorf("making the command's mount namespace: %w", err)
		}
	}
	record := outerCards + "=" + toolkit.Variable(edits, visibleCards)
	if theirs, had := os.LookupEnv(visibleCards); had {
		record += " " + theirs
	}
	set := func(name, value string) {
		env = append(slices.DeleteFunc(env, func(entry string) bool { return strings.HasPrefix(entry, name+"=") }), name+"="+value)
	}
	for _, edit := range append(edits, record) {
		name, value, _ := strings.Cut(edit, "=")
		if name == libraryPath {
			ours, err := e.libraryDirs(&grant.Share, value)
			if err != nil {
				return nil, err
			}
			set(configPath, filepath.SplitList(ours)[0]+":"+cmp.Or(os.Getenv(configPath), "/etc/xdg"))
			if value = ours; os.Getenv(name) != "" {
				value += ":" + os.Getenv(name)
			}
		}
		set(name, value)
	}
	return env, nil
}

// libraryDirs gives what goes first on LD_LIBRARY_PATH, for a share whose folder is dir.
func (e *execution) libraryDirs(s *share.Share, dir string) (string, error) {
	if !inject.IsExecDir(dir) {
		return "", fmt.Errorf("the daemon's folder %s cannot be reached from here, so no cap would hold; run this on the host", dir)
	}
	if e.namespace {
		return inject.MaskDriver(e.install, s, dir)
	}
	e.log.Debug("no mount namespace can be made, so the command gets the intercept library through LD_LIBRARY_PATH")
	refuse, err := inject.RefuseDir(e.install)
	return dir + ":" + refuse, err
}
