package docker

import (
	"encoding/json"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestCountsAreToldFromNames(t *testing.T) {
	for _, c := range []struct {
		requests string
		count    int
		named    bool
	}{
		{`null`, 0, false},
		{`[{"Count": 2}]`, 2, false},
		{`[{"Driver": "nvidia", "Count": -1}]`, 0, false},
		{`[{"Driver": "nvidia", "DeviceIDs": ["0", "2"]}]`, 0, true},
		{`[{"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=all"]}]`, 0, false},
		{`[{"Count": 1}, {"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=1"]}]`, 0, true},
		{`[{"Count": 1}, {"Driver": "cdi", "DeviceIDs": ["example.com/nic=1"]}, {"Driver": "amd", "Count": 3}]`, 1, false},
	} {
		var r Record
		check(t, json.Unmarshal([]byte(c.requests), &r.Host.DeviceRequests))
		if count, named := r.GPUs(); count != c.count || named != c.named {
			t.Errorf("%s gives %d, %v", c.requests, count, named)
		}
	}
}

func TestRoomIsKeptOnlyWhileARestartMayCome(t *testing.T) {
	const running, stopped = `"State": {"Running": true}`, `"HasBeenManuallyStopped": true`
	for _, c := range []struct {
		policy, record string
		want           bool
	}{
		{"no", running, false},
		{"always", running, true},
		{"always", running + "," + stopped, false},
		{"always", running + "," + stopped + `, "Config": {"StopSignal": "SIGQUIT"}`, true},
		{"always", stopped + `, "Config": {"StopSignal": "SIGQUIT"}`, false},
		{"always", ``, true},
		{"always", `"State": {"Error": "no such file"}`, false},
		{"on-failure", running, true},
		{"on-failure", ``, false},
	} {
		var r Record
		check(t, json.Unmarshal([]byte("{"+c.record+"}"), &r))
		if r.Host.RestartPolicy.Name = c.policy; r.MayRestart() != c.want {
			t.Errorf("%s with {%s} gives %v", c.policy, c.record, !c.want)
		}
	}
}

func TestOnlyDockersOwnFilesAreRead(t *testing.T) {
	all := filepath.Join(t.TempDir(), "containers")
	for id, create := range map[string]func(path string) error{
		"plain": func(path string) error { return os.WriteFile(path, []byte(`{"Name": "/web"}`), 0o600) },
		"link":  func(path string) error { return os.Symlink("../plain/config.v2.json", path) },
		"fifo":  func(path string) error { return syscall.Mkfifo(path, 0o600) },
	} {
		check(t, os.MkdirAll(filepath.Join(all, id), 0o700))
		check(t, os.WriteFile(filepath.Join(all, id, "hostconfig.json"), []byte("{}"), 0o600))
		check(t, create(filepath.Join(all, id, "config.v2.json")))
	}
	spec := &specs.Spec{Mounts: []specs.Mount{
		{Destination: "/etc/hostname", Source: "/srv/hostname"},
		{Destination: "/etc/hosts", Source: filepath.Join(all, "other", "hosts")},
	}}
	for id, want := range map[string]string{"plain": "web", "link": "", "fifo": "", "missing": ""} {
		if got := Find(spec, id).Name; got != want {
			t.Errorf("%s has the name %q", id, got)
		}
	}
}
