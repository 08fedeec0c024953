// Package docker reads dockerd's own record of a container, for what its spec does
// not say. dockerd cannot be asked: it holds the container's lock while we run.
package docker

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

// Record is the part of config.v2.json and hostconfig.json that we use. Its zero
// value stands for a container that is not Docker's.
type Record struct {
	// Dir holds the two files.
	Dir string `json:"-"`

	Name   string
	Config struct {
		Image      string
		Labels     map[string]string
		StopSignal string
	}
	State struct {
		// Running stays true while dockerd waits to restart the container.
		Running   bool
		Error     string
		StartedAt string
	}
	HasBeenManuallyStopped bool
	HasBeenStartedBefore   bool

	Host struct {
		Runtime        string
		RestartPolicy  struct{ Name string }
		DeviceRequests []struct {
			Driver    string
			Count     int
			DeviceIDs []string
		}
	} `json:"-"`
}

// Find gives a container's record, which lies beside the files that Docker mounts in /etc.
// With `--network container:…` those are another container's, in a folder next to ours.
func Find(spec *specs.Spec, id string) Record {
	for _, m := range spec.Mounts {
		all := filepath.Dir(filepath.Dir(m.Source))
		if filepath.Base(all) == "containers" && slices.Contains([]string{"/etc/hostname", "/etc/hosts", "/etc/resolv.conf"}, m.Destination) {
			if r, err := Read(filepath.Join(all, id)); err == nil {
				return r
			}
		}
	}
	return Record{}
}

// Read gives the record in a folder.
func Read(dir string) (Record, error) {
	r := Record{Dir: dir}
	if err := errors.Join(decode(filepath.Join(dir, "config.v2.json"), &r), decode(filepath.Join(dir, "hostconfig.json"), &r.Host)); err != nil {
		return Record{}, err
	}
	r.Name = strings.TrimPrefix(r.Name, "/")
	return r, nil
}

// decode takes only a plain file of the engine's user, since a volume can point Find at any
// folder. It looks before it opens: to open a device can act on the host.
func decode(path string, into any) error {
	handle, err := os.OpenFile(path, unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	defer handle.Close()
	var stat unix.Stat_t
	if err := unix.Fstat(int(handle.Fd()), &stat); err != nil {
		return err
	}
	if stat.Mode&unix.S_IFMT != unix.S_IFREG || int(stat.Uid) != os.Geteuid() {
		return fmt.Errorf("%s is not a file that dockerd wrote", path)
	}
	file, err := os.Open(fmt.Sprint("/proc/self/fd/", handle.Fd()))
	if err != nil {
		return err
	}
	defer file.Close()
	const most = 16 << 20
	return json.NewDecoder(io.LimitReader(file, most)).Decode(into)
}

// GPUs tells how NVIDIA's cards were asked for: by a count, as in `--gpus 2`, or by
// name, as in `--gpus device=0,1`. Docker writes the same spec for both. `--gpus all` is neither.
func (r Record) GPUs() (count int, named bool) {
	all := false
	for _, request := range r.Host.DeviceRequests {
		if request.Driver != "" && request.Driver != "cdi" && !strings.HasPrefix(request.Driver, "nvidia") {
			continue
		}
		count, all = max(count, request.Count), all || request.Count < 0
		for _, id := range request.DeviceIDs {
			if request.Driver != "cdi" || strings.Contains(id, "nvidia.com/") {
				named, all = true, all || id == "all" || strings.HasSuffix(id, "=all")
			}
		}
	}
	if all || named {
		return 0, !all
	}
	return count, false
}

// HasRestartPolicy reports whether dockerd may start the container again by itself.
func (r Record) HasRestartPolicy() bool {
	return r.Host.RestartPolicy.Name != "" && r.Host.RestartPolicy.Name != "no"
}

// IsRestart reports whether a start may be dockerd's own. The record of a `docker start` looks the same.
func (r Record) IsRestart() bool {
	return r.HasRestartPolicy() && r.HasBeenStartedBefore
}

// MayRestart is false once it is certain that dockerd will not restart a container whose
// processes have gone. dockerd decides only after the poststop hooks, and then writes the record.
func (r Record) MayRestart() bool {
	policy := r.Host.RestartPolicy.Name
	switch {
	case !r.HasRestartPolicy():
		return false
	case r.HasBeenManuallyStopped:
		// `docker kill --signal HUP` sets this too, but ends the restarts only if there is no other stop signal.
		return r.State.Running && r.Config.StopSignal != "" && policy != "unless-stopped"
	case r.State.Running:
		return true
	default:
		// A failed start is never tried again. Without one, dockerd itself is restarting.
		return policy != "on-failure" && r.State.Error == ""
	}
}
