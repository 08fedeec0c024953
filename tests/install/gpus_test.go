package install

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

const nvidiaHook = "nvidia-container-runtime-hook"

// onStockDocker runs test on each version of Docker, with an image loaded and nothing set up.
func onStockDocker(t *testing.T, cards string, test func(t *testing.T, d *stockDocker, image string)) {
	lab.Slow(t)
	for _, version := range []string{"20.10", "26"} {
		t.Run(version, func(t *testing.T) {
			forgetSetUp(t)
			d := startStockDocker(t, lab.StartNode(t, cards), version)
			archive, image := lab.NewImage(t).Archive()
			lab.Output(t, d.command("load", "--input", archive))
			test(t, &d, image)
		})
	}
}

// cardsOf counts the cards in a container's /dev.
func (d *stockDocker) cardsOf(container string) int {
	return len(strings.Fields(lab.Output(d.t, d.command("exec", container, "find", "/dev", "-name", "nvidia[0-9]"))))
}

func (d *stockDocker) probe(container string) *probe.Probe {
	return probe.Start(d.t, d.command("exec", "--interactive", container, lab.ProbePath))
}

func checkWholeCard(t *testing.T, p *probe.Probe) {
	t.Helper()
	p.Context(0).Free(p.Alloc(8 * GiB))
	if total := p.Total(0); total < 14*GiB {
		t.Errorf("a T4 has %d MiB", total>>20)
	}
	p.Close()
}

func TestGPUsFlagAndComposeWorkWithoutTheToolkit(t *testing.T) {
	onStockDocker(t, "t4,t4", func(t *testing.T, d *stockDocker, image string) {
		run := func(flags ...string) *exec.Cmd {
			return d.command(append(append([]string{"run", "--rm", "-i", "--network=none"}, flags...), image, lab.ProbePath)...)
		}
		lab.Fails(t, run("--gpus=all"), "could not select device driver")
		lab.CheckHas(t, d.setUp("--dry-run"), "would link")
		lab.CheckHas(t, d.setUp(), "systemctl restart docker")
		d.restart()
		if again := d.setUp(); strings.Contains(again, "--gpus") {
			t.Errorf("after the restart, setup says %q", again)
		}

		p := probe.Start(t, run("--runtime=gpu-shared", "--gpus=all", "--env=GPU_SHARED_MEMORY=2Gi"))
		checkCap(t, p, 2*GiB)
		p.Close()
		checkWholeCard(t, probe.Start(t, run("--runtime=gpu-shared", "--gpus=all")))
		lab.Fails(t, run("--runtime=gpu-shared", "--gpus=device=7"), "7")
		// Plain runc can give it neither a card nor a cap.
		lab.Fails(t, run("--gpus=all"), "--runtime gpu-shared", "--default-runtime")
		lab.Fails(t, run("--gpus=all", "--env=GPU_SHARED_MEMORY=2Gi"), "--runtime gpu-shared")

		d.setUp("--default-runtime")
		compose := func(args ...string) {
			cmd := d.node.Command(lab.Tool(t, "docker-compose", "bin/docker-compose"),
				append([]string{"--file", lab.Source("tests/install/testdata/compose.yaml"), "--project-name=app"}, args...)...)
			cmd.Env = append(cmd.Env, "IMAGE="+image, "DOCKER_HOST=unix:///run/docker.sock", "DOCKER_CONFIG="+lab.TempDir(t))
			lab.Output(t, cmd)
		}
		compose("up", "--detach")
		for service, want := range map[string]int{"llm": 2, "transcoder": 1, "media": 2, "notebook": 1, "speech": 1, "database": 0} {
			if got := d.cardsOf("app-" + service + "-1"); got != want {
				t.Errorf("%s has %d cards, want %d", service, got, want)
			}
		}
		for _, service := range []string{"llm", "transcoder", "media"} {
			checkWholeCard(t, d.probe("app-"+service+"-1"))
		}
		checkCap(t, d.probe("app-notebook-1"), 2*GiB)
		checkCap(t, d.probe("app-speech-1"), 3*GiB)
		d.node.AwaitShares(5)
		// The Dev Containers CLI asks this before it adds --gpus.
		lab.CheckHas(t, lab.Output(t, d.command("info", "--format={{.Runtimes.nvidia}}")), "nvidia-container-runtime")
		compose("down")

		d.setUp("--undo")
		checkContent(t, "after the undo", daemonJSON, missing)
		checkContent(t, "after the undo", d.node.Program(nvidiaHook), missing)
	})
}

func TestSetupLivesBesideTheToolkitWhicheverCameFirst(t *testing.T) {
	lab.Slow(t)
	forgetSetUp(t)
	node := lab.StartNode(t, "t4")
	// The toolkit's package is a hook that notes what it was given. It is later on PATH than our programs.
	theirs := filepath.Join(lab.TempDir(t), nvidiaHook)
	installToolkit := func() { lab.WriteFile(t, theirs, "#!/bin/sh\n{ echo \"$@\"; cat; } >\"$0.called\"\n", 0o755) }
	d := newStockDocker(t, node, "26")
	d.morePath = ":" + filepath.Dir(theirs)
	d.start()
	archive, image := lab.NewImage(t).Archive()
	lab.Output(t, d.command("load", "--input", archive))
	run := func(flags ...string) *exec.Cmd {
		return d.command(append(append([]string{"run", "--rm", "-i", "--network=none", "--gpus=all"}, flags...), image, lab.ProbePath)...)
	}

	installToolkit()
	d.setUp()
	checkContent(t, "with the toolkit first", node.Program(nvidiaHook), missing)
	if text := contentOf(t, daemonJSON); strings.Contains(text, "nvidia") {
		t.Errorf("with the toolkit first, setup wrote\n%s", text)
	}

	lab.Check(t, os.Remove(theirs))
	d.setUp()
	d.restart()
	installToolkit()
	lab.Output(t, run("--runtime=runc"))
	lab.CheckHas(t, contentOf(t, theirs+".called"), "prestart\n", `"bundle"`)
	lab.Check(t, os.Remove(theirs+".called"))
	lab.Output(t, run("--runtime=gpu-shared"))
	lab.Fails(t, run("--env=GPU_SHARED_MEMORY=2Gi"), "asks for a share", "--runtime gpu-shared")
	p := probe.Start(t, run("--runtime=gpu-shared", "--env=GPU_SHARED_MEMORY=2Gi"))
	checkCap(t, p, 2*GiB)
	p.Close()
	checkContent(t, "after a container with a share", theirs+".called", missing)

	// As `nvidia-ctk runtime configure` does.
	put(t, daemonJSON, `{"runtimes": {"nvidia": {"path": "nvidia-container-runtime"}, "gpu-shared": {"path": "`+node.Program("gpu-shared-runtime")+`"}}}`)
	d.setUp("--undo")
	if text := contentOf(t, daemonJSON); !strings.Contains(text, `"nvidia-container-runtime"`) || strings.Contains(text, "gpu-shared") {
		t.Errorf("the undo left\n%s", text)
	}
	lab.Output(t, run())
	lab.CheckHas(t, contentOf(t, theirs+".called"), "prestart\n")
}
