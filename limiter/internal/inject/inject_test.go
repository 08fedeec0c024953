package inject

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/NVIDIA/nvidia-container-toolkit/pkg/nvcdi"
	"github.com/sirupsen/logrus"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
)

func TestOurLibraryTakesEveryPlaceOfTheDrivers(t *testing.T) {
	mounts, err := substitute([]*cdi.Mount{
		{HostPath: "/host/libcuda.so.595.1", ContainerPath: "/lib/libcuda.so.595.1"},
		{HostPath: "/host/libcudadebugger.so.595.1", ContainerPath: "/lib/libcudadebugger.so.595.1"},
		{HostPath: "/host/other/libcuda.so.595.1", ContainerPath: "/other/libcuda.so.595.1"},
	}, "libcuda.so", "/ours")
	var got []string
	for _, m := range mounts {
		got = append(got, m.HostPath+" at "+m.ContainerPath)
	}
	want := []string{
		"/ours at /lib/libcuda.so.595.1",
		"/host/libcudadebugger.so.595.1 at /lib/libcudadebugger.so.595.1",
		"/ours at /other/libcuda.so.595.1",
		"/host/libcuda.so.595.1 at /.gpu-shared/driver/libcuda.so",
		"/ours at /.gpu-shared/libcuda.so.1",
	}
	if err != nil || !slices.Equal(got, want) {
		t.Errorf("got %q, %v", got, err)
	}
	if _, err := substitute(mounts, "libnvidia-ml.so", "/ours"); err == nil || !strings.Contains(err.Error(), "no libnvidia-ml.so") {
		t.Errorf("a driver without NVML gave %v", err)
	}
}

func TestHooksLogAtTheDaemonsLevel(t *testing.T) {
	in := &Injector{Install: layout.Install{Bin: t.TempDir()}, Log: logrus.New()}
	if err := os.WriteFile(filepath.Join(in.Install.Bin, layout.HookProgram), nil, 0o755); err != nil {
		t.Fatal(err)
	}
	for _, level := range []logrus.Level{logrus.InfoLevel, logrus.DebugLevel} {
		in.Log.SetLevel(level)
		edits, err := in.withHooks(cdi.ContainerEdits{}, ledger.Record{})
		if err != nil || len(edits.Hooks) == 0 {
			t.Fatalf("got %d hooks, %v", len(edits.Hooks), err)
		}
		for _, h := range edits.Hooks {
			if slices.Contains(h.Env, layout.LogLevelVariable+"=debug") != (level == logrus.DebugLevel) {
				t.Errorf("at the level %v, %q has the environment %q", level, h.Args, h.Env)
			}
		}
	}
}

// oneHungCard never answers for the card "hung" until the test ends.
type oneHungCard struct {
	nvcdi.Interface
	asked chan struct{}
	ended <-chan struct{}
}

func (l oneHungCard) GetDeviceSpecsByID(ids ...string) ([]cdi.Device, error) {
	if ids[0] == "hung" {
		close(l.asked)
		<-l.ended
	}
	return []cdi.Device{{ContainerEdits: cdi.ContainerEdits{DeviceNodes: []*cdi.DeviceNode{{Path: "/dev/" + ids[0]}}}}}, nil
}

func TestHungCardDelaysNoOtherAndItsCallerCanGiveUp(t *testing.T) {
	lib := oneHungCard{asked: make(chan struct{}), ended: t.Context().Done()}
	in := &Injector{Driver: new(gpu.Driver)}
	in.last.Store(&discovery{lib: lib})
	ctx, giveUp := context.WithCancel(t.Context())
	stuck := make(chan error)
	go func() {
		_, err := in.sharedDriverEdits(ctx, []string{"hung"})
		stuck <- err
	}()
	<-lib.asked
	if edits, err := in.sharedDriverEdits(t.Context(), []string{"sound"}); err != nil || edits.DeviceNodes[0].Path != "/dev/sound" {
		t.Errorf("the other card gave %+v, %v", edits, err)
	}
	giveUp()
	if err := <-stuck; !errors.Is(err, context.Canceled) {
		t.Errorf("the hung card gave %v", err)
	}
}
