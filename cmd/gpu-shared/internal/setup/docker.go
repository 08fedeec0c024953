package setup

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"
)

// Paths in daemon.json, as gjson writes them.
const (
	dockerRuntimes = "runtimes"
	dockerRuntime  = dockerRuntimes + "." + runtimeName
	dockerNVIDIA   = dockerRuntimes + "." + nvidiaName
	dockerDefault  = "default-runtime"
)

// nvidiaName is the toolkit's runtime, which many published Compose files name.
// On a node without the toolkit it is a second name for ours.
const nvidiaName = "nvidia"

// docker is dockerd's daemon.json.
type docker struct {
	*Engine
	path string
}

func newDocker(e *Engine, config string) *docker {
	config, e.process = findDaemon("dockerd", config, "/etc/docker/daemon.json", "config-file")
	e.locate("dockerd")
	return &docker{e, config}
}

func (d *docker) file() (string, error) {
	return d.path, nil
}

// dockerSettings is what we read of daemon.json.
type dockerSettings struct {
	Runtimes map[string]struct{ Path string }
	Default  string `json:"default-runtime"`
	Hosts    []string
	DataRoot string `json:"data-root"`
}

// nvidiaIsOurs reports whether the runtime named nvidia is our wrapper, from this install or another.
func (s dockerSettings) nvidiaIsOurs() bool {
	path := s.Runtimes[nvidiaName].Path
	return filepath.Base(path) == wrapperProgram || strings.HasSuffix(path, nvidiaLink)
}

// nvidiaLink leads to our wrapper. The Dev Containers CLI gives a container GPUs only if the runtime nvidia has the toolkit's name in its path.
const nvidiaLink = "/libexec/gpu-shared/nvidia-container-runtime"

func (e *Engine) nvidiaWrapper() string {
	return filepath.Join(e.bin, "..", nvidiaLink)
}

// parseDocker also gives the text in a form that can be edited.
func parseDocker(text []byte) (s dockerSettings, plain []byte, err error) {
	if plain = bytes.TrimSpace(decode(text)); len(plain) == 0 || string(plain) == "null" {
		plain = []byte("{}")
	}
	err = json.Unmarshal(plain, &s)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		line := 1 + bytes.Count(decode(text)[:bytes.Index(decode(text), plain)+int(syntax.Offset)], []byte("\n"))
		return s, nil, problem("correct it: JSON has no comments, and no comma before a closing bracket", "line %d: %w", line, err)
	}
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return s, nil, problem("correct it, as `man dockerd` shows", "%s cannot be a JSON %s", cmp.Or(wrong.Field, "the whole"), wrong.Value)
	}
	return s, plain, err
}

func (d *docker) settings() (dockerSettings, error) {
	text, err := read(d.path)
	if err != nil {
		return dockerSettings{}, err
	}
	s, _, err := parseDocker(text)
	if err != nil {
		return s, fmt.Errorf("%s: %w", d.path, err)
	}
	return s, nil
}

func (d *docker) add(_ context.Context, text []byte, asDefault bool) ([]byte, error) {
	s, plain, err := parseDocker(text)
	_, hasNVIDIA := s.Runtimes[nvidiaName]
	asNVIDIA := s.nvidiaIsOurs() || !hasNVIDIA && d.lacksToolkit()
	done := func(s dockerSettings) bool {
		return s.Runtimes[runtimeName].Path == d.wrapper() && (!asDefault || s.Default == runtimeName) &&
			(!asNVIDIA || s.Runtimes[nvidiaName].Path == d.nvidiaWrapper())
	}
	if err != nil || done(s) {
		return text, err
	}
	plain, err = sjson.SetBytes(plain, dockerRuntime+".path", d.wrapper())
	if asNVIDIA && err == nil {
		plain, err = sjson.SetBytes(plain, dockerNVIDIA+".path", d.nvidiaWrapper())
	}
	if asDefault && err == nil {
		plain, err = sjson.SetBytes(plain, dockerDefault, runtimeName)
	}
	if s, _, _ := parseDocker(plain); err != nil || !done(s) {
		return nil, problem("keep one of them", "it has %q or %q twice", dockerRuntimes, dockerDefault)
	}
	return indentLike(text, plain)
}

func (*docker) remove(text, original []byte) ([]byte, error) {
	s, plain, err := parseDocker(text)
	if _, ours := s.Runtimes[runtimeName]; err != nil || !ours && s.Default != runtimeName && !s.nvidiaIsOurs() {
		return text, err
	}
	was, old, _ := parseDocker(original) // it was read once
	var errs [4]error
	plain, errs[0] = sjson.DeleteBytes(plain, dockerRuntime)
	if s.nvidiaIsOurs() {
		plain, errs[1] = sjson.DeleteBytes(plain, dockerNVIDIA)
	}
	if len(s.Runtimes) > 0 && len(gjson.GetBytes(plain, dockerRuntimes).Map()) == 0 && !gjson.GetBytes(old, dockerRuntimes).Exists() {
		plain, errs[2] = sjson.DeleteBytes(plain, dockerRuntimes)
	}
	if s.state().isDefault && was.Default != "" {
		plain, errs[3] = sjson.SetBytes(plain, dockerDefault, was.Default)
	} else if s.state().isDefault {
		plain, errs[3] = sjson.DeleteBytes(plain, dockerDefault)
	}
	if err := errors.Join(errs[:]...); err != nil {
		return nil, err
	}
	return indentLike(text, plain)
}

var firstIndent = regexp.MustCompile(`(?m)^[ \t]+`)

// indentLike lays JSON out with the indent and the line ends of model.
func indentLike(model, text []byte) ([]byte, error) {
	model = decode(model)
	var out bytes.Buffer
	err := json.Indent(&out, text, "", cmp.Or(string(firstIndent.Find(model)), "  "))
	return bytes.ReplaceAll(append(out.Bytes(), '\n'), []byte("\n"), newline(model)), err
}

func newline(text []byte) []byte {
	if bytes.Contains(text, []byte("\r\n")) {
		return []byte("\r\n")
	}
	return []byte("\n")
}

func (d *docker) verify(ctx context.Context) error {
	s, err := d.settings()
	if err != nil {
		return err
	}
	ours, ok := s.Runtimes[runtimeName]
	if !ok {
		return &Problem{ErrNotSetUp, d.rerun()}
	}
	// dockerd does not start with a setting both in its file and in a flag, and before 23 it cannot be asked.
	if len(d.process.values("add-runtime")) > 0 || s.Default != "" && len(d.process.values(dockerDefault)) > 0 {
		return problem("move them from its unit into "+d.path, "dockerd has its runtimes in flags, and would not start again with them in its file too")
	}
	if help, _ := run(ctx, d.program, "--help"); bytes.Contains(help, []byte("--validate")) {
		var flags []string
		if d.process != nil {
			flags = d.process.args
		}
		if _, err := run(ctx, d.program, slices.Concat([]string{"--validate"}, flags, []string{"--config-file", d.path})...); err != nil {
			return problem("correct "+d.path, "it does not accept its config: %w", err)
		}
	}
	return d.checkWrapper(ctx, ours.Path)
}
