package e2e

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

func TestCapHoldsHoweverAProcessEnters(t *testing.T) {
	t.Parallel()
	runc := lab.StartNode(t, "rtx2080ti").Runc()
	first := probe.Start(t, runc.Run(lab.Container{Name: "tenant", Request: memory("4Gi")}))
	for name, args := range map[string][]string{
		"runc exec":   {lab.ProbePath},
		"env -i":      {"env", "-i", lab.ProbePath},
		"su":          {"su", "-", "alice", "-c", lab.ProbePath},
		"a new value": {"env", "GPU_SHARED_MEMORY=10Gi", "NVIDIA_GPU_MEMORY_LIMIT=10240", lab.ProbePath},
	} {
		t.Run(name, func(t *testing.T) {
			p := probe.Start(t, runc.Plain(append([]string{"exec", "tenant"}, args...)...))
			checkContainerCap(t, p, 4*GiB)
			checkOneCap(t, first, p)
		})
	}
}

func TestCapHoldsUnderEveryNameOfTheDriver(t *testing.T) {
	t.Parallel()
	runc := lab.StartNode(t, "rtx2080ti").Runc()
	probe.Start(t, runc.Run(lab.Container{Name: "tenant", Request: memory("4Gi")}))
	paths := lab.Output(t, runc.Exec("tenant", "find", "/usr", "/lib", "-name", "libcuda.so*"))
	for _, name := range append(strings.Fields(paths), "libcuda.so", "libcuda.so.1") {
		p := probe.Start(t, runc.Exec("tenant", lab.ProbePath))
		p.Must("driver %s", name)
		if total := p.Total(0); total != 4*GiB {
			t.Errorf("%s reports %d MiB", name, total/MiB)
		}
	}
}

func TestTenantCannotRewriteItsCap(t *testing.T) {
	t.Parallel()
	p := probe.Start(t, lab.StartNode(t, "t4").Runc().Run(lab.Container{Request: memory("2Gi")}))
	if _, err := p.Do("open /.gpu-shared/limits"); !errors.Is(err, probe.Code(syscall.EROFS)) {
		t.Errorf("opening the limits page to write gave %v, want EROFS", err)
	}
}

func TestContainerDoesNotStartWithoutOurLibrary(t *testing.T) {
	damages := map[string]func(string) error{
		"missing": os.Remove,
		"empty":   func(path string) error { return os.Truncate(path, 0) },
	}
	onEach(t, []string{"missing", "empty"}, func(t *testing.T, damage string) {
		node := lab.NewNode(t, "t4")
		library := filepath.Join(node.Install(), "libexec/gpu-shared/container/libcuda.so.1")
		node.StartDaemon()
		runc := node.Runc()
		lab.Output(t, runc.Run(refused(memory("2Gi"))))

		lab.Check(t, damages[damage](library))
		lab.Fails(t, runc.Run(refused(memory("2Gi"))), "libcuda.so.1")
		node.AwaitEmpty()
	})
}

func TestImageThatAsksForAllGPUsSeesOnlyItsOwn(t *testing.T) {
	lab.Slow(t)
	onEach(t, []string{"docker-20.10", "containerd-1.7"}, func(t *testing.T, name string) {
		image := lab.NewImage(t)
		image.Env = append(image.Env, "NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_DRIVER_CAPABILITIES=compute,utility")
		node := lab.StartNode(t, "t4,t4,t4")
		p := probe.Start(t, node.Engine(name).Run(lab.Container{Image: image, Request: lab.Request{"memory": "2Gi", "devices": "1"}}))
		checkCards(t, node, p, 1)
		checkContainerCap(t, p, 2*GiB)
	})
}

func TestImageWithItsOwnDriverOnThePathIsCappedOrRefused(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	image := lab.NewImage(t)
	image.Copy(node.Driver("libcuda.so.1"), "/opt/driver/libcuda.so.1")
	image.Env = append(image.Env, "LD_LIBRARY_PATH=/opt/driver")
	p := probe.Launch(t, node.Runc().Run(lab.Container{Image: image, Request: memory("2Gi")}))
	if _, err := p.Do("pid"); err == nil {
		checkContainerCap(t, p, 2*GiB)
	} else if p.Close(); !strings.Contains(p.Stderr(), "/opt/driver/libcuda.so.1") {
		t.Error("the refusal does not name the image's file")
	}
}
