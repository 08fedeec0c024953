// gpu-shared-runtime gives a container its share, and then becomes runc.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/internal/runlog"
	"gpu-shared.io/gpu-shared/internal/toolkit"
	"gpu-shared.io/gpu-shared/shim"
)

const (
	usualPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	// crioFolder is where CRI-O's own packages put their runtimes.
	crioFolder = "/usr/libexec/crio/"
)

func main() {
	call := parseCall(os.Args[1:])
	runlog.Start("gpu-shared-runtime", call.openLog())
	runlog.SetLevel(call.logLevel)
	logrus.Error(run(call))
	os.Exit(1)
}

// run returns only if it fails.
func run(call call) error {
	runtime, err := findRuntime(call.root)
	if call.config != "" && call.config != "config.json" {
		err = fmt.Errorf("--config %q: only the bundle's config.json can be given a share; rename the file, and leave --config out", call.config)
	}
	if err != nil {
		if call.creates() {
			shim.Refused(context.Background(), nil, call.id, err)
		}
		return err
	}
	if call.creates() {
		// runc takes over this process, so the booking ends with runc if that fails.
		if _, err := shim.Edit(context.Background(), call.bundle, call.id); err != nil {
			return err
		}
	}
	args := append([]string{runtime}, call.argsFor(filepath.Base(runtime), os.Args[1:])...)
	logrus.Debugf("running %q", args)
	return fmt.Errorf("running %s: %w", runtime, syscall.Exec(runtime, args, os.Environ()))
}

func findRuntime(root string) (string, error) {
	if os.Getenv("PATH") == "" {
		if err := os.Setenv("PATH", enginePath()); err != nil {
			return "", err
		}
	}
	// crun has runc's command line, and is all that Fedora and RHEL install.
	names := []string{"runc", "crun", crioFolder + "crun", crioFolder + "runc"}
	// CRI-O keeps each runtime's state under its name.
	if name := filepath.Base(root); name == "runc" || name == "crun" {
		names = append([]string{crioFolder + name, name}, names...)
	}
	for _, name := range names {
		if path, err := exec.LookPath(name); err == nil {
			return path, nil
		}
	}
	return "", errors.New("found neither runc nor crun; install one, or put it on the engine's PATH")
}

// enginePath stands in for a missing PATH. Podman passes its own on to `create`, but
// none to `kill`, `pause` and `delete`, which must come to the same runtime.
func enginePath() string {
	environ, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", os.Getppid())) // without it, the usual folders remain
	if path := toolkit.Variable(strings.Split(string(environ), "\x00"), "PATH"); path != "" {
		return path + ":" + usualPath
	}
	return usualPath
}

// openLog opens runc's log, which is where an engine looks for the message to show its user.
// It gives nil if there is none.
func (c call) openLog() io.Writer {
	file, err := os.OpenFile(c.log, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	if err != nil {
		return nil // runc reports a log that cannot be opened
	}
	if c.logFormat == "json" {
		logrus.SetFormatter(new(logrus.JSONFormatter))
	}
	return file
}
