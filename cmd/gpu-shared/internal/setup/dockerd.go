package setup

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/tidwall/sjson"
	"golang.org/x/sys/unix"
)

// This file speaks to a running dockerd.

const reloadWithin = 30 * time.Second

// dockerState is the part of dockerd's settings that concerns us.
type dockerState struct {
	wrapper   string
	isDefault bool
}

func (s dockerSettings) state() dockerState {
	return dockerState{s.Runtimes[runtimeName].Path, s.Default == runtimeName}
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

// loaded asks dockerd what it runs with.
func (d *docker) loaded(ctx context.Context, s dockerSettings) (dockerState, error) {
	client := http.Client{Timeout: reloadWithin, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(context.Context, string, string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", d.socket(s))
		},
	}}
	response, err := client.Get("http://docker/info")
	if err != nil {
		return dockerState{}, problem("see `journalctl -u docker`", "dockerd does not answer: %w", errors.Unwrap(err))
	}
	defer response.Body.Close()
	var info struct {
		dockerSettings
		DefaultRuntime string
	}
	if json.NewDecoder(response.Body).Decode(&info) != nil || info.DefaultRuntime == "" {
		return dockerState{}, problem("see `journalctl -u docker`", "dockerd answered %q, and named no runtime", response.Status)
	}
	info.Default = info.DefaultRuntime
	return info.state(), nil
}

func (d *docker) checkLoaded(ctx context.Context) error {
	s, err := d.settings()
	if err != nil || d.process == nil || d.socket(s) == "" {
		return err
	}
	now, err := d.loaded(ctx, s)
	if err == nil && now != s.state() {
		return problem("run `systemctl reload docker`", "dockerd has not read %s since it changed", d.path)
	}
	return err
}

// reload has dockerd take up its file, if it has not. That stops no container.
func (d *docker) reload(ctx context.Context) (reloaded bool, err error) {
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
	// Its answer also shows that it is past its start, when the signal would end it.
	now, err := d.loaded(ctx, s)
	if err != nil || now == s.state() {
		return false, err
	}

	// In a reload it keeps whatever its file does not name, so for a moment the file names it.
	if s.Runtimes == nil || now.isDefault && s.Default == "" {
		if s.Runtimes == nil {
			plain, err = sjson.SetBytes(plain, dockerRuntimes, struct{}{})
		}
		if now.isDefault && s.Default == "" && err == nil {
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
	for start := time.Now(); time.Since(start) < reloadWithin; time.Sleep(50 * time.Millisecond) {
		if now, err := d.loaded(ctx, s); err != nil || now == s.state() {
			return err == nil, err
		}
	}
	return false, problem("see `journalctl -u docker` for its reason", "dockerd did not take up its config in %v", reloadWithin)
}
