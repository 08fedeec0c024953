// Package doctor finds out why a node cannot run capped containers, and says how to fix it.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"gpu-shared.io/gpu-shared/cmd/gpu-shared/internal/setup"
	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter"
	"gpu-shared.io/gpu-shared/limiter/client"
)

// Result is how a check came out.
type Result string

// The results. Only a failure keeps containers from running, or their caps from being enforced.
const (
	Pass Result = "ok"
	Warn Result = "warn"
	Fail Result = "fail"
	Skip Result = "skip" // it could not be tried
)

// Finding is one line of the report. A check may have several.
type Finding struct {
	Check  string `json:"check"`
	Result Result `json:"result"`
	Detail string `json:"detail"`
	// Fix is set for each warning and failure.
	Fix string `json:"fix,omitempty"`
}

// Report is all that was found.
type Report struct {
	// OK means that nothing failed.
	OK       bool      `json:"ok"`
	Findings []Finding `json:"findings"`
}

// visit is one run of the checks, and what the early ones learn for the later.
type visit struct {
	paths    limiter.Paths
	install  layout.Install
	findings []Finding
	check    string

	config *config.Config // nil if it cannot be read
	status *client.Status // the daemon's, or else our own survey's; nil if there is neither

	daemonServes, usesNRI bool
}

// Examine runs every check. The last runs `gpu-shared doctor --trial` under a cap, which must lead to Allocate.
func Examine(ctx context.Context, paths limiter.Paths) (Report, error) {
	install, err := layout.FindInstall()
	if err != nil {
		return Report{}, err
	}
	v := &visit{paths: paths, install: install}
	for _, c := range []struct {
		name string
		run  func(context.Context)
	}{
		{"config", v.checkConfig},
		{"files", v.checkFiles},
		{"kernel", v.checkKernel},
		{"driver", v.checkDriver},
		{"daemon", v.checkDaemon},
		{"cards", v.checkCards},
		{"limits", v.checkLimits},
		{"mig", v.checkMIG},
		{"nri", v.checkNRI},
		{"host", v.checkHost},
		{"engines", v.checkEngines},
		{"labels", v.checkLabels},
		{"allocation", v.checkAllocation},
	} {
		v.check = c.name
		c.run(ctx)
	}
	return Report{OK: !v.failed(), Findings: v.findings}, nil
}

func (v *visit) note(result Result, fix, format string, args ...any) {
	v.findings = append(v.findings, Finding{Check: v.check, Result: result, Detail: fmt.Sprintf(format, args...), Fix: fix})
}

// noteError splits an error into its cause and its fix, which ours give after the last semicolon.
func (v *visit) noteError(result Result, err error, otherwise string) {
	for line := range strings.SplitSeq(err.Error(), "\n") {
		if i := strings.LastIndex(line, "; "); i >= 0 {
			v.note(result, line[i+len("; "):], "%s", line[:i])
		} else {
			v.note(result, otherwise, "%s", line)
		}
	}
}

// failed reports whether any of these checks has failed, or with none named, any at all.
func (v *visit) failed(checks ...string) bool {
	return slices.ContainsFunc(v.findings, func(f Finding) bool {
		return f.Result == Fail && (len(checks) == 0 || slices.Contains(checks, f.Check))
	})
}

func (v *visit) checkConfig(context.Context) {
	c, err := config.Load(v.paths.Config)
	if err != nil {
		v.noteError(Fail, err, "correct "+v.paths.Config)
		return
	}
	if v.config = &c; c.ReportOnly {
		v.note(Warn, `set action = "kill" under [watchdog] once you trust what it reports`, "the watchdog only reports, so a process that goes around the library can exceed its cap")
	} else {
		v.note(Pass, "", "%s is valid", v.paths.Config)
	}
}

func (v *visit) checkEngines(ctx context.Context) {
	var engines []*setup.Engine
	var faults []error
	for _, name := range setup.Names {
		if engine, err := setup.Open(name, ""); err == nil && engine.Installed() {
			engines, faults = append(engines, engine), append(faults, engine.Check(ctx))
		}
	}
	if len(engines) == 0 && !v.usesNRI {
		v.note(Warn, "install Docker, containerd, Podman or CRI-O", "there is no container engine, so only programs on the host can have shares")
	}
	// A node often has engines that nobody means to use with us.
	unused := Fail
	if v.config != nil && v.config.KubeletAllocates() || slices.ContainsFunc(faults, func(err error) bool { return !errors.Is(err, setup.ErrNotSetUp) && !errors.Is(err, setup.ErrNoNeed) }) {
		unused = Warn
	}
	for i, engine := range engines {
		switch v.check = engine.Name; {
		case faults[i] == nil:
			v.note(Pass, "", "the runtime gpu-shared is registered")
			if hint := engine.Hint(); hint != nil {
				v.note(Warn, hint.Fix, "%v", hint.Cause)
			}
		case errors.Is(faults[i], setup.ErrNoNeed):
			v.note(Pass, "", "%v", setup.ErrNoNeed)
		case errors.Is(faults[i], setup.ErrNotSetUp) && v.usesNRI:
			v.note(Pass, "", "it does not know the runtime gpu-shared, and pods do not need that with NRI")
		case errors.Is(faults[i], setup.ErrNotSetUp):
			v.noteError(unused, faults[i], "")
		case errors.Is(faults[i], fs.ErrPermission):
			v.note(Skip, "", "only root can read its config")
		default:
			v.noteError(Fail, faults[i], "run `gpu-shared setup "+engine.Name+"` as root")
		}
	}
}
