// Package setup registers gpu-shared with a node's container engines, checks
// that it is registered, and takes it out again.
package setup

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"gpu-shared.io/gpu-shared/internal/layout"
)

// The name by which every engine knows us, and the programs that they run.
const (
	runtimeName    = "gpu-shared"
	wrapperProgram = "gpu-shared-runtime"
	shimProgram    = "containerd-shim-gpu-shared-v2"
)

// Names are the engines that can be set up.
var Names = []string{"docker", "containerd", "podman", "crio"}

var (
	// ErrNotSetUp is the cause of a Problem with an engine that does not know us at all.
	ErrNotSetUp = errors.New("it does not know the runtime " + runtimeName)
	// ErrNoNeed means that an engine can use us with no settings.
	ErrNoNeed = errors.New("its CRI plugin is off, and ctr and nerdctl need no set-up")
)

// A Problem is why an engine cannot run our containers, and what to do about it.
type Problem struct {
	Cause error
	Fix   string
}

func (p *Problem) Error() string { return p.Cause.Error() + "; " + p.Fix }
func (p *Problem) Unwrap() error { return p.Cause }

func problem(fix, format string, args ...any) error {
	return &Problem{fmt.Errorf(format, args...), fix}
}

// A dialect is how one engine is configured. A text is nil for a file that does not exist.
type dialect interface {
	// file names the file that is to hold our settings.
	file() (string, error)
	// add gives text with our settings in it, and text itself if it has them.
	add(ctx context.Context, text []byte, asDefault bool) ([]byte, error)
	// remove gives text without them, and with what they replaced as it was in original.
	remove(text, original []byte) ([]byte, error)
	// verify checks the files as they stand, with the engine's own help where it has any.
	verify(ctx context.Context) error
}

// Engine is a container engine on this node.
type Engine struct {
	Name string

	config  string // as the operator named it, if they did
	dialect dialect
	program string   // empty if it is not installed
	process *process // nil unless it is a daemon that runs
	bin     string   // where our programs are
}

// Open gives an engine whether or not it is installed. With no config, its file
// is the one that it runs with, or else the usual one.
func Open(name, config string) (*Engine, error) {
	install, err := layout.FindInstall()
	if err != nil {
		return nil, err
	}
	if config != "" {
		if config, err = filepath.Abs(config); err != nil {
			return nil, err
		}
	}
	e := &Engine{Name: strings.ReplaceAll(strings.ToLower(name), "-", ""), config: config, bin: install.Bin}
	switch e.Name {
	case "docker":
		e.dialect = newDocker(e, config)
	case "containerd":
		e.dialect = newContainerd(e, config)
	case "podman":
		e.dialect = newPodman(e, config)
	case "crio":
		e.dialect = newCRIO(e, config)
	default:
		return nil, fmt.Errorf("no engine is named %.64q; name host or one of %s", name, strings.Join(Names, ", "))
	}
	return e, nil
}

// Installed reports whether the engine's program was found.
func (e *Engine) Installed() bool {
	return e.program != ""
}

// Check gives nil if the engine would now run a container through us.
func (e *Engine) Check(ctx context.Context) error {
	if _, err := e.dialect.file(); err != nil {
		return err
	}
	if err := e.dialect.verify(ctx); err != nil {
		return err
	}
	if d, ok := e.dialect.(*docker); ok {
		return d.checkLoaded(ctx)
	}
	if e.stale() {
		return problem("run `systemctl restart "+e.Name+"`", "it has not been restarted since it was set up")
	}
	return nil
}

// Hint gives what keeps a part of gpu-shared from working with an engine that passes Check, or nil.
func (e *Engine) Hint() *Problem {
	if d, ok := e.dialect.(*docker); ok {
		return d.gpusProblem()
	}
	return nil
}

func (e *Engine) wrapper() string {
	return filepath.Join(e.bin, wrapperProgram)
}

func (e *Engine) rerun() string {
	return "run `gpu-shared setup " + e.Name + "` as root"
}

// checkWrapper checks the program that an engine's config names as ours.
func (e *Engine) checkWrapper(ctx context.Context, path string) error {
	if name := filepath.Base(path); name == "runc" || name == "crun" {
		return &Problem{ErrNotSetUp, e.rerun()} // Undo has left only our name
	}
	if _, err := exec.LookPath(path); err != nil {
		return problem(e.rerun(), "its runtime %s is %q, which cannot be run", runtimeName, path)
	}
	if _, err := run(ctx, path, "--version"); err != nil {
		return problem("install runc", "the wrapper finds no runtime to hand over to: %w", err)
	}
	return nil
}

// locate finds the engine's program. A service's is often off an operator's PATH.
func (e *Engine) locate(name string) {
	candidates := []string{name, "/usr/sbin/" + name, "/usr/local/sbin/" + name, "/usr/local/bin/" + name}
	if e.process != nil {
		candidates = slices.Insert(candidates, 0, e.process.program)
	}
	for _, candidate := range candidates {
		if path, err := exec.LookPath(candidate); err == nil {
			e.program = path
			return
		}
	}
}

// run gives a program's output, or an error with the last that it said.
func run(ctx context.Context, program string, args ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	out, err := exec.CommandContext(ctx, program, args...).Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && len(bytes.TrimSpace(exit.Stderr)) > 0 {
		said := bytes.TrimSpace(exit.Stderr)
		err = fmt.Errorf("%s said %.400q", filepath.Base(program), said[bytes.LastIndexByte(said, '\n')+1:])
	}
	return out, err
}
