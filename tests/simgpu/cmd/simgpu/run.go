package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func catchSignals() <-chan os.Signal {
	signals := make(chan os.Signal, 16)
	for _, s := range []os.Signal{
		unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGUSR1, unix.SIGUSR2, unix.SIGALRM,
	} {
		if !signal.Ignored(s) { // under nohup, the command must inherit that
			signal.Notify(signals, s)
		}
	}
	return signals
}

// fromTerminal says whether the keyboard has most likely sent the signal to the command as well.
func fromTerminal(s os.Signal) bool {
	foreground, err := unix.IoctlGetInt(unix.Stdin, unix.TIOCGPGRP)
	return (s == unix.SIGINT || s == unix.SIGQUIT) && err == nil && foreground == unix.Getpgrp()
}

// showProc moves this thread to a mount namespace of its own, with the node's /proc/driver.
func showProc(node *simgpu.Node) error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("--proc needs root, to make a mount namespace: %w", err)
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return fmt.Errorf("keep mounts from the host: %w", err)
	}
	return node.MountProc()
}

func run(node *simgpu.Node, o *options, signals <-chan os.Signal) (int, error) {
	runtime.LockOSThread() // the mount namespace and the parent-death signal belong to a thread
	if o.proc {
		if err := showProc(node); err != nil {
			return statusFailed, err
		}
	}
	for _, variable := range node.Env() { // set here, so that the search for the command uses PATH
		name, value, _ := strings.Cut(variable, "=")
		if err := os.Setenv(name, value); err != nil {
			return statusFailed, err
		}
	}
	cmd := exec.Command(o.command[0], o.command[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: unix.SIGKILL}
	if err := cmd.Start(); errors.Is(err, exec.ErrNotFound) || errors.Is(err, os.ErrNotExist) {
		return statusNotFound, err
	} else if err != nil {
		return statusCannotRun, err
	}
	go func() {
		for s := range signals {
			if !fromTerminal(s) {
				_ = cmd.Process.Signal(s) // it may have just ended
			}
		}
	}()
	if err := cmd.Wait(); cmd.ProcessState == nil {
		return statusFailed, err
	}
	if status, ok := cmd.ProcessState.Sys().(syscall.WaitStatus); ok && status.Signaled() {
		return 128 + int(status.Signal()), nil
	}
	return cmd.ProcessState.ExitCode(), nil
}
