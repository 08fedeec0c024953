package setup

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tidwall/sjson"
	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/internal/unixhttp"
)

// This file speaks to a running dockerd.

const answerWithin, reloadWithin = 30 * time.Second, 30 * time.Second

// dockerState is the part of dockerd's settings that concerns us.
type dockerState struct {
	wrapper   string
	asNVIDIA  bool
	isDefault bool
}

func (s dockerSettings) state() dockerState {
	asNVIDIA := s.nvidiaIsOurs()
	return dockerState{s.Runtimes[runtimeName].Path, asNVIDIA, s.Default == runtimeName || s.Default == nvidiaName && asNVIDIA}
}

// socket gives "" for a dockerd that listens only on the network.
func (d *docker) socket(s dockerSettings) string {
	const usual = "/var/run/docker.sock"
	hosts := slices.Concat(d.process.values("H", "host"), s.Hosts)
	for _, host := range hosts {
		if path, ok := strings.CutPrefix(host, "unix://"); ok {
			return cmp.Or(path, usual)
		}
	}
	if len(hosts) == 0 || slices.Contains(hosts, "fd://") {
		return usual
	}
	return ""
}

// dockerInfo is what we read of dockerd's answer to `docker info`.
type dockerInfo struct {
	dockerSettings
	DefaultRuntime     string
	ContainersRunning  int
	ContainersPaused   int
	LiveRestoreEnabled bool
}

func (d *docker) restartStopsNothing(ctx context.Context) bool {
	s, errSettings := d.settings()
	info, errInfo := d.info(ctx, s)
	return errSettings == nil && errInfo == nil && (info.LiveRestoreEnabled || info.ContainersRunning+info.ContainersPaused == 0)
}

// info asks dockerd what it runs with.
func (d *docker) info(ctx context.Context, s dockerSettings) (info dockerInfo, err error) {
	status, body, err := unixhttp.Do(ctx, answerWithin, d.socket(s), "GET", "/info", nil)
	if err != nil {
		return info, problem("see `journalctl -u docker`", "dockerd does not answer: %w", err)
	}
	if json.Unmarshal(body, &info) != nil || info.DefaultRuntime == "" {
		return info, problem("see `journalctl -u docker`", "dockerd answered %q, and named no runtime", status)
	}
	info.Default = info.DefaultRuntime
	return info, nil
}

func (d *docker) checkLoaded(ctx context.Context) error {
	s, err := d.settings()
	if err != nil || d.process == nil || d.socket(s) == "" {
		return err
	}
	now, err := d.info(ctx, s)
	if err == nil && now.state() != s.state() {
		return problem("run `systemctl reload docker`", "dockerd has not read %s since it changed", d.path)
	}
	return err
}

// reload makes dockerd read its file again, if it runs with other settings. That stops no container.
func (d *docker) reload(ctx context.Context) (reloaded bool, err error) {
	ctx = context.WithoutCancel(ctx) // the file must stay as it is until dockerd has read it
	text, err := read(d.path)
	if err != nil {
		return false, err
	}
	s, plain, err := parseDocker(text)
	if err != nil {
		return false, err
	}
	if d.socket(s) == "" {
		return true, unix.Kill(d.process.pid, unix.SIGHUP)
	}
	// An answer also shows that dockerd has finished starting. Until then, SIGHUP would end it.
	now, err := d.info(ctx, s)
	if err != nil || now.state() == s.state() {
		return false, err
	}

	// A reload leaves a setting alone if the file lacks it, so for a moment the file spells out the defaults.
	if s.Runtimes == nil || now.state().isDefault && s.Default == "" {
		if s.Runtimes == nil {
			plain, err = sjson.SetBytes(plain, dockerRuntimes, struct{}{})
		}
		if now.state().isDefault && s.Default == "" && err == nil {
			plain, err = sjson.SetBytes(plain, dockerDefault, "runc")
		}
		if err != nil {
			return false, err
		}
		if err := write(d.path, plain); err != nil {
			return false, err
		}
		defer func() { err = errors.Join(err, write(d.path, text)) }()
	}
	if err := unix.Kill(d.process.pid, unix.SIGHUP); err != nil {
		return false, err
	}
	if !retry.For(ctx, reloadWithin, 50*time.Millisecond, func() bool {
		now, err = d.info(ctx, s)
		return err != nil || now.state() == s.state()
	}) {
		return false, problem("see `journalctl -u docker` for its reason", "dockerd did not load its config within %v", reloadWithin)
	}
	return err == nil, err
}

// DockerContainer is an entry of Docker's list of containers.
type DockerContainer struct {
	Names  []string
	Labels map[string]string
}

// DockerContainers asks the node's dockerd for its containers, stopped ones too.
func DockerContainers(ctx context.Context) (all []DockerContainer, err error) {
	d := newDocker(new(Engine), "")
	s, err := d.settings()
	if err != nil {
		return nil, err
	}
	if d.socket(s) == "" {
		return nil, errors.New("dockerd listens only on the network")
	}
	status, body, err := unixhttp.Do(ctx, answerWithin, d.socket(s), "GET", "/containers/json?all=true", nil)
	if err != nil {
		return nil, err
	}
	if status != unixhttp.OK {
		return nil, fmt.Errorf("dockerd answered %q", status)
	}
	err = json.Unmarshal(body, &all)
	return all, err
}
