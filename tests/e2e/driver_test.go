package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

func TestVideoLibrariesInstalledLaterReachNewContainers(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	runc := node.Runc()
	player := func() *lab.Process {
		p := lab.Start(t, runc.Run(lab.Container{
			Request: memory("2Gi"), Env: []string{"NVIDIA_DRIVER_CAPABILITIES=compute,video"}, Args: []string{"find", "/usr", "-name", "lib*.so.1"},
		}))
		if status := p.Wait(); status != 0 {
			t.Fatalf("the container ended with status %d", status)
		}
		return p
	}
	libraries := []string{"libnvcuvid.so", "libnvidia-encode.so"}
	lab.CheckHas(t, player().Stderr(), libraries...)

	for _, name := range libraries {
		lab.Output(t, exec.Command("gcc", "-shared", "-x", "c", "/dev/null", "-Wl,-soname,"+name+".1", "-o", node.Driver(name+"."+node.Sim.DriverVersion())))
	}
	after := player()
	lab.CheckHas(t, after.Stdout(), libraries...)
	if after.Stderr() != "" {
		t.Errorf("with the libraries installed, it is told %q", after.Stderr())
	}
}

// It is not parallel, since it changes the sandbox's /sys.
func TestEditsGiveOnlyTheCardsOwnGraphicsNodes(t *testing.T) {
	node := lab.StartNode(t, "t4,t4")
	runc := node.Runc()
	nodesOfCard1 := func() string {
		return lab.Output(t, runc.Run(lab.Container{
			Request: lab.Request{"memory": "2Gi", "devices": "1"},
			Args:    []string{"sh", "-c", "echo $(find /dev /tmp -name 'card*' -o -name 'render*' -o -name 'nvidia[0-9]' -o -name nvidia-mps | sort)"},
		}))
	}
	own := fmt.Sprint("/dev/nvidia", node.Sim.Cards()[1].Minor)
	if got := nodesOfCard1(); got != own {
		t.Errorf("with no graphics driver, it has %q", got)
	}

	// The graphics driver loads, and an MPS server starts.
	const pci = "/sys/bus/pci/devices"
	lab.Check(t, unix.Mount("pci", pci, "tmpfs", 0, ""))
	t.Cleanup(func() { lab.Check(t, unix.Unmount(pci, unix.MNT_DETACH)) })
	lab.Check(t, os.MkdirAll(node.Sim.Root()+"/tmp/nvidia-mps", 0o755))
	lab.Check(t, os.Mkdir(node.Sim.Root()+"/dev/dri", 0o755))
	for index, bus := range []string{"0000:17:00.0", "0000:1f:00.0"} {
		for name, minor := range map[string]int{"card": index, "renderD": 128 + index} {
			name = fmt.Sprint(name, minor)
			lab.Check(t, os.MkdirAll(filepath.Join(pci, bus, "drm", name), 0o755))
			const localMajor = 123 // no real driver has it
			lab.Check(t, unix.Mknod(node.Sim.Root()+"/dev/dri/"+name, unix.S_IFCHR|0o666, int(unix.Mkdev(localMajor, uint32(minor)))))
		}
	}
	if got, want := nodesOfCard1(), "/dev/dri/card1 /dev/dri/renderD129 "+own; got != want {
		t.Errorf("it has %q, want %q", got, want)
	}
}

// The inner engine hands on the driver's files as it finds them, as NVIDIA's toolkit and `apptainer --nv` do.
func TestContainerInsideAShareRunsUnderTheOuterCap(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "rtx2080ti")
	runc := node.Runc()
	image := lab.NewImage(t)
	lab.Output(t, exec.Command("cp", "--archive", lab.NewImage(t).Root, image.Path("/inner")))
	image.Write("/nest", `
		mount --bind /inner /inner
		cd /inner
		mkdir -p proc dev run usr/lib64
		mount -t proc proc proc
		mount --rbind /dev dev
		mount --rbind /run run
		for name in libcuda.so.1 libnvidia-ml.so.1; do
			touch usr/lib64/$name
			mount --bind "$(find /usr -name $name)" usr/lib64/$name
		done
		for volume; do
			mkdir -p ".$volume"
			mount --rbind "$volume" ".$volume"
		done
		LD_LIBRARY_PATH=/usr/lib64 exec chroot . `+lab.ProbePath)
	outer := probe.Start(t, runc.Bundle(lab.Container{Name: "outer", Image: image, Request: memory("4Gi")}).Edit(func(spec *specs.Spec) {
		c := spec.Process.Capabilities
		c.Bounding = append(c.Bounding, "CAP_SYS_ADMIN", "CAP_SYS_CHROOT")
		c.Effective, c.Permitted = c.Bounding, c.Bounding
	}).Run())
	inner := func(volumes ...string) *probe.Probe {
		return probe.Start(t, runc.Exec("outer", append(strings.Fields("unshare --mount --pid --ipc --fork sh -e /nest"), volumes...)...))
	}

	without := inner()
	if _, err := without.Do("context 0"); err == nil {
		t.Error("without the mount, it made a context")
	}
	without.Close()
	lab.CheckHas(t, without.Stderr(), "/.gpu-shared")

	with := inner("/.gpu-shared")
	checkContainerCap(t, with, 4*GiB)
	checkOneCap(t, outer, with)
}
