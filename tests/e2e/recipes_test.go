package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

// recipe gives the first block of code under a heading of docs/recipes.md.
func recipe(t *testing.T, heading string) string {
	t.Helper()
	found := regexp.MustCompile("(?s)\n## " + heading + "\n.*?```\\w*\n(.*?)```").FindStringSubmatch(lab.ReadFile(t, lab.Source("docs/recipes.md")))
	if found == nil {
		t.Fatalf("docs/recipes.md has no recipe for %s", heading)
	}
	return found[1]
}

func TestComposeRecipe(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	node := lab.StartNode(t, "t4")
	docker, dir := node.Docker("26"), lab.TempDir(t)
	args := docker.Args(lab.Container{})
	service := fmt.Sprintf("{image: %q, command: [sleep, '999'], network_mode: none, stop_grace_period: 0s}", args[len(args)-2])
	lab.WriteFile(t, dir+"/compose.yaml", recipe(t, "Compose"), 0o644)
	lab.WriteFile(t, dir+"/compose.override.yaml", fmt.Sprintf("services: {serve: %s, train: %[1]s}", service), 0o644)
	compose := func(args ...string) {
		lab.Output(t, docker.Compose(append([]string{"--project-directory", dir, "--project-name=app"}, args...)...))
	}
	compose("up", "--detach")
	for name, size := range map[string]uint64{"app-serve-1": 6 * GiB, "app-train-1": 4 * GiB} {
		p := probe.Start(t, docker.Exec(name, lab.ProbePath))
		checkContainerCap(t, p, size)
		p.Close()
	}
	compose("down")
	node.AwaitEmpty()
}

// vLLM needs a card. At its start it makes a context, and stops unless its fraction of the total is free.
func TestVLLMRecipesFractionFitsOnTheCardWithTheLargestContext(t *testing.T) {
	t.Parallel()
	found := regexp.MustCompile(`(?s)GPU_SHARED_MEMORY=(\w+).*--gpu-memory-utilization ([0-9.]+)`).FindStringSubmatch(recipe(t, "vLLM"))
	fraction, err := strconv.ParseFloat(found[2], 64)
	lab.Check(t, err)
	p := probe.Start(t, lab.StartNode(t, "h100").Runc().Run(lab.Container{Request: memory(found[1])})).Context(0)
	info := p.MemInfo()
	wanted := uint64(fraction * float64(info.Total))
	if wanted > info.Free {
		t.Fatalf("vLLM would want %d MiB, and %d MiB is free", wanted/MiB, info.Free/MiB)
	}
	p.Alloc(wanted)
}

func TestSlurmRecipe(t *testing.T) {
	t.Parallel()
	node, dir := lab.StartNode(t, "rtx6000,t4"), lab.TempDir(t)
	lab.WriteFile(t, dir+"/python", fmt.Sprintf("#!/bin/sh\nexec %s 'total 0' 'uuid 0'", lab.Built(t, "test/probe")), 0o755)
	job := node.Command("sh", "-c", recipe(t, "Slurm"))
	job.Env = append(job.Env, "CUDA_VISIBLE_DEVICES=0", "PATH="+dir+":"+node.Program("")+":"+os.Getenv("PATH"))
	out := lab.Output(t, batchJob(t, node, 1)(job))
	if strings.Count(out, fmt.Sprint("ok ", 4*GiB)) != 3 || strings.Count(out, node.Sim.Cards()[1].UUID) != 3 {
		t.Errorf("the three runs did not each get 4Gi of the job's card:\n%s", out)
	}
}

var ollamaPort atomic.Int32

func TestOllamaFindsItsCapAsTheCardsMemory(t *testing.T) {
	lab.Slow(t)
	lab.NeedSandbox(t)
	tool := lab.Tool(t, "ollama")
	serve := func(home string) []string {
		return []string{"env", "HOME=" + home, fmt.Sprint("OLLAMA_HOST=127.0.0.1:", 21434+ollamaPort.Add(1)), filepath.Join(tool, "bin/ollama"), "serve"}
	}
	check := func(t *testing.T, cmd *exec.Cmd) {
		p := lab.Start(t, cmd)
		lab.Await(t, "Ollama to find a card", func() bool { return p.Exited() || strings.Contains(p.Stderr(), "available=") })
		lab.CheckHas(t, p.Stderr(), "library=cuda", `total="2.0 GiB"`)
	}
	t.Run("container", func(t *testing.T) {
		t.Parallel()
		image := lab.NewImage(t)
		image.Copy("/lib/x86_64-linux-gnu/libresolv.so.2", "/lib/x86_64-linux-gnu/libresolv.so.2")
		check(t, lab.StartNode(t, "rtx6000").Docker("26").Run(lab.Container{
			Image: image, Request: memory("2Gi"), Mounts: map[string]string{tool: tool}, Args: serve("/tmp"),
		}))
	})
	t.Run("exec", func(t *testing.T) {
		inEachWay(t, func(t *testing.T, run execFunc) {
			home := lab.TempDir(t)
			lab.Check(t, os.Chmod(home, 0o777))
			check(t, run(memory("2Gi"), serve(home)...))
		})
	})
}
