package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func TestCapHoldsOnGlibc217(t *testing.T) {
	t.Parallel()
	runc := lab.StartNode(t, "rtx2080ti").Runc()
	first := probe.Start(t, runc.Run(lab.Container{Name: "old", Image: lab.OldImage(t), Request: memory("4Gi")}))
	if banner := lab.Output(t, runc.Exec("old", "/lib64/libc.so.6")); !strings.Contains(banner, "version 2.17") {
		t.Fatalf("the image's C library is\n%s", banner)
	}
	checkContainerCap(t, first, 4*GiB)
	checkOneCap(t, first, probe.Start(t, runc.Exec("old", lab.ProbePath)))
}

func TestCapHoldsWithAReadOnlyRootAndNoTmp(t *testing.T) {
	t.Parallel()
	image := lab.NewImage(t)
	lab.Check(t, os.Remove(image.Path("/tmp")))
	runc := lab.StartNode(t, "rtx2080ti").Runc()
	first := probe.Start(t, runc.Run(lab.Container{Name: "locked", Image: image, ReadOnly: true, Request: memory("4Gi")}))
	lab.Fails(t, runc.Exec("locked", "mkdir", "/tmp"), "Read-only")
	checkContainerCap(t, first, 4*GiB)
	checkOneCap(t, first, probe.Start(t, runc.Exec("locked", lab.ProbePath)))
}

func TestThreeUsersShareOneCap(t *testing.T) {
	t.Parallel()
	runc := lab.StartNode(t, "rtx2080ti").Runc()
	bundle := runc.Bundle(lab.Container{Name: "users", Request: memory("4Gi")}).Edit(func(spec *specs.Spec) {
		spec.Process.User = specs.User{UID: 1000, GID: 1000, Umask: new(uint32(0o077))}
		spec.Process.Capabilities = &specs.LinuxCapabilities{}
	})
	checkOneCap(t, probe.Start(t, bundle.Run()),
		probe.Start(t, runc.Command("exec", "--user", "2000:2000", "users", lab.ProbePath)),
		probe.Start(t, runc.Command("exec", "--user", "123456:0", "users", lab.ProbePath)))
}

func TestCapHoldsInAUserNamespace(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "rtx2080ti")
	runc := node.Runc()
	bundle := inUserNamespace(t, runc, lab.Container{Name: "mapped", Image: lab.NewImage(t), Request: memory("4Gi")})
	first := probe.Start(t, node.WithDevices(bundle.Run()))
	checkContainerCap(t, first, 4*GiB)
	checkOneCap(t, first, probe.Start(t, runc.Command("exec", "--user", "1000", "mapped", lab.ProbePath)))
	first.Close()
	node.AwaitEmpty()
}

// NVIDIA's CUDA images hold a driver that is newer than many a host's, for its toolkit to turn on.
func TestCompatDriverInTheImageDoesNotGoAroundTheCap(t *testing.T) {
	const compat = "/usr/local/cuda/compat"
	onEach(t, []string{"unused", "on-the-path", "in-ld.so.conf"}, func(t *testing.T, use string) {
		node := lab.StartNode(t, "rtx2080ti")
		image := lab.NewImage(t)
		// It has to work on the card for an escape to show, so it is a copy of the node's.
		image.Copy(node.Driver("libcuda.so.1"), "/usr/local/cuda-99.0/compat/libcuda.so.999.10.01")
		image.Link("cuda-99.0", "/usr/local/cuda")
		image.Link("libcuda.so.999.10.01", compat+"/libcuda.so.1")
		image.Link("libcuda.so.1", compat+"/libcuda.so")
		switch use {
		case "on-the-path":
			image.Env = append(image.Env, "LD_LIBRARY_PATH="+compat)
		case "in-ld.so.conf":
			image.Write("/etc/ld.so.conf.d/000_cuda.conf", compat+"\n")
		}
		runc := node.Runc()
		checkContainerCap(t, probe.Start(t, runc.Run(lab.Container{Name: "cuda", Image: image, Request: memory("4Gi")})), 4*GiB)
		// Entry scripts of such images turn it on by themselves.
		checkContainerCap(t, probe.Start(t, runc.Exec("cuda", "env", "LD_LIBRARY_PATH="+compat, lab.ProbePath)), 4*GiB)
	})
}

func TestProgramsThatCannotLoadTheDriverStillStart(t *testing.T) {
	onEach(t, []string{"static", "musl"}, func(t *testing.T, kind string) {
		image, args := lab.BareImage(t), []string{"echo", "ok 1"}
		if kind == "musl" {
			const loader = "/lib/ld-musl-x86_64.so.1"
			musl := lab.Tool(t, "musl")
			lib := musl + "/usr/lib/x86_64-linux-musl"
			image.Copy(musl+loader, loader)
			lab.Output(t, exec.Command("gcc", "-nostdinc", "-nostdlib", "-isystem", musl+"/usr/include/x86_64-linux-musl",
				"-Wl,--dynamic-linker="+loader, "-o", image.Path(lab.ProbePath), lab.Source("tests/probe/c/probe.c"),
				lib+"/Scrt1.o", lib+"/crti.o", "-L"+musl+"/lib/x86_64-linux-musl", "-l:libc.so", lib+"/crtn.o"))
			args = []string{lab.ProbePath, "pid"}
		}
		run := lab.StartNode(t, "t4").Runc().Run(lab.Container{Image: image, Request: memory("2Gi"), Args: args})
		if got := lab.Output(t, run); got != "ok 1" {
			t.Errorf("it printed %q", got)
		}
	})
}

func TestStatusDoesNotClaimThatTheLibraryCapsAStaticProgram(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	runc := node.Runc()
	probe.Start(t, runc.Run(lab.Container{Name: "tenant", Request: memory("4Gi")})).Context(0)
	lab.CheckHas(t, lab.Output(t, node.CLI("status")), "library, watchdog")

	// Such a program cannot load the simulated driver either, so the test takes memory in its name.
	static, pid := runc.Enter("tenant", "sleep", "1000")
	lab.Start(t, static)
	release, err := node.Sim.Hold(0, pid(), GiB, simgpu.Compute)
	lab.Check(t, err)
	defer release()
	lab.Await(t, "status to name the watchdog alone", func() bool {
		return slices.Equal(node.Status().Shares[0].Layers, []client.Layer{client.LayerWatchdog})
	})
}

// Triton and torch.compile build such a program while they run.
func TestProgramLinkedInsideTheContainerIsCapped(t *testing.T) {
	t.Parallel()
	image := lab.NewImage(t)
	gccKnows := func(question string) string { return lab.Output(t, exec.Command("gcc", question)) }
	for _, program := range []string{"/usr/bin/gcc", "/usr/bin/as", "/usr/bin/ld", gccKnows("-print-prog-name=cc1")} {
		image.Install(program, program)
	}
	for _, file := range []string{"Scrt1.o", "crti.o", "crtn.o", "crtbeginS.o", "crtendS.o", "libgcc.a", "libgcc_s.so", "libgcc_s.so.1", "libc.so", "libc_nonshared.a"} {
		path := filepath.Clean(gccKnows("-print-file-name=" + file))
		image.Copy(path, path)
	}
	image.Copy(lab.Source("tests/e2e/testdata/linked.c"), "/linked.c")
	got := lab.Output(t, lab.StartNode(t, "t4").Runc().Run(lab.Container{
		Image: image, Request: memory("2Gi"),
		Args: []string{"sh", "-c", `dir=$(dirname "$(find /usr -name libcuda.so.1)") &&
			gcc -nostdinc -fno-use-linker-plugin -o /tmp/linked /linked.c -L"$dir" -lcuda && /tmp/linked`},
	}))
	if got != "2048 MiB" {
		t.Errorf("it printed %q", got)
	}
}
