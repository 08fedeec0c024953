package shim

import (
	"os"
	"path/filepath"
	"reflect"
	"testing"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

func specWith(env ...string) *specs.Spec {
	return &specs.Spec{Process: &specs.Process{Env: env}, Linux: &specs.Linux{Resources: new(specs.LinuxResources)}}
}

func TestListsOfCardsAreReadAsNvidiaReadsThem(t *testing.T) {
	for written, want := range map[string]string{
		"void": "", "None": "", "0,, 2\r,": "0,2", "1,all": "all", "nvidia.com/gpu=0,nvidia.com/gpu=1": "0,1",
	} {
		if got := visibleDevices(specWith(visibleVariable+"=3", visibleVariable+"="+written)); got != want {
			t.Errorf("%q gives %q, want %q", written, got, want)
		}
	}
}

func TestOnlyKubeletsPodsArePods(t *testing.T) {
	const manager = "io.container.manager"
	for _, c := range []struct {
		annotations  map[string]string
		pod, sandbox bool
	}{
		{nil, false, false},
		{map[string]string{containerd + "container-type": "sandbox"}, true, true},
		{map[string]string{crio + "ContainerType": "container", manager: "cri-o"}, true, false},
		{map[string]string{crio + "ContainerType": "container", manager: "libpod"}, false, false},
		{map[string]string{crio + "ContainerType": "sandbox", manager: "libpod"}, false, true},
		// A pod that claims to be Podman's must not escape kubelet's rules.
		{map[string]string{crio + "ContainerType": "container", manager: "libpod", kubelet + "pod.uid": "u"}, true, false},
	} {
		spec := &specs.Spec{Annotations: c.annotations}
		if pod, sandbox := podOf(spec) != nil, IsSandbox(spec); pod != c.pod || sandbox != c.sandbox {
			t.Errorf("%v: in a pod %v, a sandbox %v", c.annotations, pod, sandbox)
		}
	}
}

func TestOnlyTheBindHookMeansAShare(t *testing.T) {
	for stage, want := range map[string]bool{"bind": true, "prestart": false, "refuse": false} {
		hook := specs.Hook{Path: "/usr/bin/gpu-shared-hook", Args: []string{"gpu-shared-hook", stage, "x"}}
		if HasShare(&specs.Spec{Hooks: &specs.Hooks{CreateRuntime: []specs.Hook{hook}}}) != want {
			t.Errorf("the hook %s gives %v", stage, !want)
		}
	}
}

func TestOtherVendorsDRMNodesStay(t *testing.T) {
	defer func(was string) { sysDevices = was }(sysDevices)
	sysDevices = t.TempDir()
	for device, vendor := range map[string]string{"226:128": "0x8086\n", "226:129": "0x10de\n"} {
		dir := filepath.Join(sysDevices, device, "device")
		if os.MkdirAll(dir, 0o700) != nil || os.WriteFile(dir+"/vendor", []byte(vendor), 0o600) != nil {
			t.Fatal("cannot write", dir)
		}
	}
	with := func(devices ...specs.LinuxDevice) *specs.Spec {
		spec := specWith()
		spec.Linux.Devices = devices
		for _, d := range devices {
			spec.Linux.Resources.Devices = append(spec.Linux.Resources.Devices, specs.LinuxDeviceCgroup{Allow: true, Major: &d.Major, Minor: &d.Minor})
		}
		return spec
	}
	intel, fuse := specs.LinuxDevice{Path: "/dev/dri/renderD128", Major: 226, Minor: 128}, specs.LinuxDevice{Path: "/dev/fuse", Major: 10, Minor: 229}
	spec := with(intel, specs.LinuxDevice{Path: "/dev/dri/renderD129", Major: 226, Minor: 129}, specs.LinuxDevice{Path: "/dev/nvidia1", Major: 195, Minor: 1}, fuse)
	if removeGPUs(spec, false); !reflect.DeepEqual(spec, with(intel, fuse)) {
		t.Errorf("what is left is %q", describe(spec))
	}
}

func TestOnlyTheHostsNumberingIsReplaced(t *testing.T) {
	gpus := []share.GPU{{UUID: "GPU-aa"}, {UUID: "GPU-bb"}}
	for list, want := range map[string]bool{
		"": false, "-1": false, "1": false, "1,0": false, "GPU-b": false, "MIG-cc": false,
		"2": true, "0,2": true, "GPU-cc": true,
	} {
		if got, stale := renumber(list, gpus); stale != want || stale && got != "0,1" {
			t.Errorf("%q gives %q, %v", list, got, stale)
		}
	}
}

func TestOnlyANewerCUDAGivesAWarning(t *testing.T) {
	for required, want := range map[string]bool{"": false, "cuda>=12": false, "cuda>=12.4": false, "cuda>=9.9": false, "cuda>=12.10": true, "cuda>=13": true} {
		env := []string{"NVIDIA_REQUIRE_CUDA=" + required + " brand=tesla,driver>=470"}
		if got := cudaWarning(env, "12.4"); (got != "") != want {
			t.Errorf("%q gives %q", required, got)
		}
		if got := cudaWarning(append(env, "NVIDIA_DISABLE_REQUIRE=1"), "12.4") + cudaWarning(env, ""); got != "" {
			t.Errorf("%q, disabled or on an unknown driver, gives %q", required, got)
		}
	}
}

func TestAStartWaitsLongestWhereNobodyWouldTryAgain(t *testing.T) {
	var byUser, service container
	byUser.docker.Dir, service.docker.Dir, service.docker.Host.RestartPolicy.Name = "dir", "dir", "always"
	for name, c := range map[string]struct {
		container      container
		down, noDriver time.Duration
	}{
		"docker run":   {byUser, 5 * time.Second, 5 * time.Second},
		"a service":    {service, 3 * time.Minute, 3 * time.Minute},
		"Podman":       {container{}, 5 * time.Second, 3 * time.Minute},
		"a sandbox":    {container{pod: &pod{isSandbox: true}}, 0, 0},
		"inside a pod": {container{pod: new(pod)}, 45 * time.Second, 45 * time.Second},
	} {
		down, noDriver := c.container.patience(client.ErrDown), c.container.patience(&client.Error{Code: client.CodeNotReady})
		if down != c.down || noDriver != c.noDriver {
			t.Errorf("%s waits %v for the daemon and %v for the driver", name, down, noDriver)
		}
	}
}
