// gpu-shared-runtime is runc, after it has given the container its share.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"

	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/shim"
)

func main() {
	call := parseCall(os.Args[1:])
	err := fmt.Errorf("gpu-shared: %w", run(call))
	fmt.Fprintln(os.Stderr, err)
	call.logError(err)
	os.Exit(1)
}

// run returns only if it fails.
func run(call call) error {
	runc, err := exec.LookPath("runc")
	if err != nil {
		// It has runc's command line, and is all that Fedora and RHEL install.
		if runc, err = exec.LookPath("crun"); err != nil {
			return errors.New("found neither runc nor crun; install one, or put it on the engine's PATH")
		}
	}
	if call.creates() {
		if call.config != "" && call.config != "config.json" {
			return fmt.Errorf("--config %q: only the bundle's config.json can be given a share; rename the file, and leave --config out", call.config)
		}
		// runc takes over this process, so the booking ends with runc if that fails.
		if _, err := shim.Edit(context.Background(), call.bundle, call.id); err != nil {
			return err
		}
	}
	return fmt.Errorf("running %s: %w", runc, syscall.Exec(runc, append([]string{runc}, os.Args[1:]...), os.Environ()))
}

// logError writes to runc's log, which is where an engine looks for the message to show its user.
func (c call) logError(err error) {
	if c.log == "" {
		return
	}
	file, openErr := os.OpenFile(c.log, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	if openErr != nil {
		return
	}
	defer file.Close()
	log := logrus.New()
	log.SetOutput(file)
	if c.logFormat == "json" {
		log.SetFormatter(new(logrus.JSONFormatter))
	}
	log.Error(err)
}
