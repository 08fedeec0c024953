// Command demo runs two containers on one card, with a private Docker engine. It leaves nothing
// behind, and does not touch the machine's own engine.
package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

const (
	greedyCap = 2 * lab.GiB
	steadyCap = 3 * lab.GiB
	step      = 512 * lab.MiB
)

func main() {
	lab.Sandbox()
	t := new(run)
	lab.NeedSandbox(t)

	node, gpu, whyNot := realCard(t)
	if whyNot == "" {
		fmt.Printf("Using a real card: GPU %d, %s.\n", gpu.Index, gpu.Name)
	} else {
		node = lab.StartNode(t, "rtx2080ti")
		gpu = node.Status().GPUs[0]
		fmt.Printf("Using a simulated %s, as %s.\n", gpu.Name, whyNot)
	}
	docker := node.Docker(dockerVersion())
	start := func(name string, size share.Bytes) *probe.Probe {
		env := lab.Request{"memory": size.String(), "devices": strconv.Itoa(gpu.Index)}.Variables()
		fmt.Printf("\n$ docker run --runtime gpu-shared -e %s -e %s --name %s ...\n", env[0], env[1], name)
		p := probe.Start(t, docker.Run(lab.Container{Name: name, Env: env})).Context(0)
		fmt.Printf("%s: my GPU has %d MiB by CUDA, and %d MiB by NVML\n", name, p.MemInfo().Total/lab.MiB, p.NVML(0).Total/lab.MiB)
		return p
	}
	greedy, steady := start("greedy", greedyCap), start("steady", steadyCap)

	fmt.Printf("\nEach takes %d MiB at a time.\n", step/lab.MiB)
	for held := step; ; held += step {
		_, err := greedy.Do("alloc %d", step)
		outcome := fmt.Sprintf("holds %d MiB", held/lab.MiB)
		if errors.Is(err, probe.OutOfMemory) {
			outcome = "CUDA_ERROR_OUT_OF_MEMORY"
		} else if err != nil || held > greedyCap {
			t.Fatalf("greedy was not refused at %d MiB: %v", held/lab.MiB, err)
		}
		steady.Alloc(step)
		fmt.Printf("greedy: %-26s steady: holds %d MiB\n", outcome, held/lab.MiB)
		if err != nil {
			break
		}
	}
	lab.Await(t, "the refusal's message", func() bool { return greedy.Stderr() != "" })
	fmt.Printf("\ngreedy's stderr:\n%s", greedy.Stderr())

	lab.Await(t, "the daemon to see it all", func() bool {
		return !slices.ContainsFunc(node.Status().Shares, func(s client.ShareStatus) bool {
			return s.Use[0].Memory < s.GPUs[0].Cap/2
		})
	})
	fmt.Printf("\n$ gpu-shared status\n%s\n", lab.Output(t, node.CLI("status")))

	greedy.Close()
	steady.Close()
	node.AwaitEmpty()
	t.end()
}

// realCard starts a daemon on the machine's own cards, and returns one that has room and whose
// processes NVML reports. If there is none, it says why.
func realCard(t lab.TB) (node *lab.Node, gpu client.GPUStatus, whyNot string) {
	node = lab.RealNode(t)
	p := probe.Launch(t, node.Command(lab.Built(t, "test/probe")))
	defer p.Close()
	for _, command := range []string{"nvml 0", "context 0"} {
		if _, err := p.Do("%s", command); err != nil {
			return nil, gpu, "this machine has no NVIDIA card that CUDA and NVML can use"
		}
	}
	node.StartDaemon()
	pid := p.PID()
	for deadline := time.Now().Add(3 * time.Second); time.Now().Before(deadline); time.Sleep(100 * time.Millisecond) {
		for _, gpu := range node.Status().GPUs {
			if !slices.ContainsFunc(gpu.Outsiders, func(o client.Process) bool { return o.PID == pid && o.Memory > 0 }) {
				continue
			}
			if gpu.Free < greedyCap+steadyCap {
				return nil, gpu, fmt.Sprintf("the real card has only %v free", gpu.Free)
			}
			return node, gpu, ""
		}
	}
	return nil, gpu, "NVML does not report the real card's processes"
}

// dockerVersion returns the Docker that `make demo` could fetch.
func dockerVersion() string {
	if _, err := os.Stat(lab.Source("build/tools/docker-ubuntu/.fetched")); err == nil {
		return "ubuntu"
	}
	return "26"
}
