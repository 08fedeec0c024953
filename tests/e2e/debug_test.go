package e2e

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
)

func TestWrapperAndHookTellWhatTheyDecidedAtLevelDebug(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	runc := node.Runc()
	run := func(bundle *lab.Bundle, flags ...string) string {
		p := lab.Start(t, runc.Command(append(flags, "run", "--bundle", bundle.Dir, bundle.Name)...))
		if p.Wait() != 0 {
			t.Fatal("the container failed")
		}
		return p.Stderr()
	}
	asking := refused(memory("2Gi"), "NVIDIA_VISIBLE_DEVICES=0", "PASSWORD=secret")
	if stderr := run(runc.Bundle(asking)); stderr != "" {
		t.Errorf("with no level the wrapper wrote %q", stderr)
	}
	lab.CheckHas(t, run(runc.Bundle(refused(nil)), "--log-level=DEBUG"), "left unchanged: it has no request")
	lab.CheckHas(t, run(runc.Bundle(refused(nil)), "--log-level=loud"), `warning: the log level "loud"`)

	// Under an engine, stderr is the container's own.
	log, bundle := filepath.Join(lab.TempDir(t), "log"), runc.Bundle(asking)
	if stderr := run(bundle, "--log", log, "--log-level", "debug"); stderr != "" {
		t.Errorf("with a log the wrapper wrote %q", stderr)
	}
	logged := strings.ReplaceAll(lab.ReadFile(t, log), `\"`, `"`)
	lab.CheckHas(t, logged, "gets share", "2Gi", `removed variable "NVIDIA_VISIBLE_DEVICES=0"`,
		`added device "/dev/nvidia0"`, `added mount "/.gpu-shared/limits"`, "added hook")
	if strings.Contains(logged, "secret") {
		t.Error("the log holds a variable that was not edited")
	}

	bind := bundle.Spec().Hooks.CreateRuntime[0]
	if !slices.Contains(bind.Env, "GPU_SHARED_LOG_LEVEL=debug") {
		t.Errorf("the hook's environment is %q", bind.Env)
	}
	hook := node.Command(bind.Path, "--log-level", "debug", "bind", "none")
	hook.Stdin = strings.NewReader(`{"id": "c", "pid": 1}`)
	lab.Fails(t, hook, `debug: binding share "none"`)
}

func TestShimLogsItsEditsToContainerdsLog(t *testing.T) {
	lab.Slow(t)
	t.Setenv("GPU_SHARED_LOG_LEVEL", "debug") // containerd passes its environment on
	engine := lab.StartNode(t, "t4").Containerd("1.7")
	lab.Output(t, engine.Run(refused(memory("2Gi"))))
	lab.Await(t, "the edits in containerd's log", func() bool { return strings.Contains(engine.Daemon.Stderr(), "spec: added device") })
}
