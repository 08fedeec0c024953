package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"syscall"

	"github.com/urfave/cli/v2"

	"gpu-shared.io/gpu-shared/limiter"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// detachedFlag marks the exec that `exec --detach` starts in a session of its own. That writes one receipt to descriptor 3.
const detachedFlag = "detached"

type receipt struct {
	ID    share.ID
	Error string
}

// detach returns once the request has been granted, queued or refused.
func detach(c *cli.Context) error {
	path, flags := c.String("output"), os.O_WRONLY|os.O_APPEND|os.O_CREATE
	unnamed := !c.IsSet("output")
	if unnamed { // its id is not known yet
		path, flags = fmt.Sprintf("gpu-shared-new-%d.out", os.Getpid()), flags|os.O_EXCL
	}
	output, err := os.OpenFile(path, flags, 0o666)
	if err != nil {
		return cli.Exit(fmt.Sprintf("cannot write the output to %q: %v; name another file with --output", path, errors.Unwrap(err)), limiter.StatusFailed)
	}
	defer output.Close()
	id, err := submit(c, output)
	if err != nil {
		if unnamed {
			_ = os.Remove(path) // the command has not run
		}
		return err
	}
	if final := fmt.Sprintf("gpu-shared-%s.out", id); unnamed && os.Rename(path, final) == nil {
		path = final
	}
	fmt.Fprintf(c.App.ErrWriter, "gpu-shared: the output goes to %q\n", path)
	_, err = fmt.Fprintln(c.App.Writer, id)
	return err
}

func submit(c *cli.Context, output *os.File) (share.ID, error) {
	self, errSelf := os.Executable()
	from, to, errPipe := os.Pipe()
	if err := errors.Join(errSelf, errPipe); err != nil {
		return "", cli.Exit(err, limiter.StatusFailed)
	}
	defer from.Close()
	afterExec := len(os.Args) - c.Lineage()[1].NArg() + 1
	child := &exec.Cmd{
		Path: self, Args: slices.Insert(slices.Clone(os.Args), afterExec, "--"+detachedFlag),
		Stdout: output, Stderr: output, ExtraFiles: []*os.File{to}, SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	if err := errors.Join(child.Start(), to.Close()); err != nil {
		return "", cli.Exit(err, limiter.StatusFailed)
	}
	var r receipt
	if json.NewDecoder(from).Decode(&r) == nil && r.ID != "" {
		return r.ID, nil
	}
	if err := child.Wait(); r.Error == "" {
		return "", cli.Exit(fmt.Sprintf("the detached exec ended before its request was answered: %v", err), limiter.StatusFailed)
	}
	return "", cli.Exit(r.Error, child.ProcessState.ExitCode())
}

// submitter is the `exec --detach` that waits for a receipt. It is nil for any other exec.
type submitter struct {
	pipe *os.File
}

func openSubmitter() *submitter {
	const fd = 3
	syscall.CloseOnExec(fd)
	return &submitter{os.NewFile(fd, "receipt")}
}

func (s *submitter) accept(id share.ID) {
	if s != nil && s.pipe != nil && !s.send(receipt{ID: id}) {
		os.Exit(limiter.StatusFailed) // it was interrupted, so nobody knows of this job; the daemon frees the share
	}
}

// refuse reports whether the submitter will print the error.
func (s *submitter) refuse(err error) bool {
	return s != nil && s.pipe != nil && s.send(receipt{Error: err.Error()})
}

func (s *submitter) send(r receipt) bool {
	err := errors.Join(json.NewEncoder(s.pipe).Encode(r), s.pipe.Close())
	s.pipe = nil
	return err == nil
}
