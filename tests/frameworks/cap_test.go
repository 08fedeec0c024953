package frameworks

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
)

func TestAScriptTrainsUnderItsCapAndGoesOnAfterAnError(t *testing.T) {
	t.Parallel()
	request, scripts := lab.Keys("memory=2Gi"), lab.Source("tests/frameworks/testdata")
	type runner func(args []string) *exec.Cmd
	for place, prepare := range map[string]func(r rig) runner{
		"exec": func(r rig) runner {
			return func(args []string) *exec.Cmd { return r.Exec(request, args...) }
		},
		"docker": func(r rig) runner {
			docker := r.Docker("26")
			return func(args []string) *exec.Cmd {
				return docker.Run(lab.Container{Request: request, Mounts: map[string]string{r.tool: r.tool, scripts: scripts}, Args: args})
			}
		},
		"pod": func(r rig) runner {
			cluster := lab.SharedCluster(r.t)
			cluster.Apply("{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: gpu-shared}, handler: gpu-shared}")
			cluster.Join(r.Node, lab.KubeOptions{})
			cluster.Apply(fmt.Sprintf(`
apiVersion: v1
kind: Pod
metadata: {name: train, annotations: {gpu-shared.io/memory: 2Gi}}
spec:
  runtimeClassName: gpu-shared
  volumes: [{name: tool, hostPath: {path: %[2]q}}, {name: scripts, hostPath: {path: %[3]q}}]
  containers:
  - name: main
    image: %[1]s
    command: [/bin/sleep, inf]
    volumeMounts: [{name: tool, mountPath: %[2]q, readOnly: true}, {name: scripts, mountPath: %[3]q, readOnly: true}]
`, lab.PodImage, r.tool, scripts))
			lab.Output(r.t, cluster.Kubectl("wait", "--for=condition=Ready", "--timeout=80s", "pod/train"))
			return func(args []string) *exec.Cmd { return cluster.Exec("train", "main", args...) }
		},
	} {
		t.Run(place, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, "t4")
			run := prepare(r)
			for _, allocator := range []string{native, expandable, async} {
				script := lab.Start(t, run(r.python(allocator, "train.py")))
				const want = "trained 8 steps of 2048Mi\nout of memory after 4 tensors\ntrained 8 steps more\n"
				if status := script.Wait(); status != 0 || script.Stdout() != want {
					t.Errorf("with %s it ended with status %d, and said:\n%s", allocator, status, script.Stdout())
				}
				lab.CheckHas(t, script.Stderr(), "Its cap is 2048Mi")
			}
			r.checkNoHarm()
		})
	}
}

func TestOurLineComesWithPyTorchsErrorAndNotBefore(t *testing.T) {
	eachAllocator(t, func(t *testing.T, r rig, allocator string) {
		n := r.notebook("memory=2Gi", allocator)
		// The first is left in the cache of another stream, where the second cannot use it.
		n.Must("with torch.cuda.stream(torch.cuda.Stream()): tensor(GiB)")
		n.Must("torch.cuda.synchronize(); tensor(1200 * MiB)")
		n.Must("torch.cuda.mem_get_info()")
		n.Must("print('healthy', file=sys.stderr)")
		n.runsOut("tensor(1900 * MiB)")
		n.checkWhole()
		said := n.Stderr()
		if !strings.HasPrefix(said, "healthy\ngpu-shared: out of memory") || strings.Count(said, "gpu-shared:") != 1 || strings.Contains(said, "vLLM") {
			t.Errorf("it said %q", said)
		}
		lab.CheckHas(t, said, "Use smaller batches")
	})
}

// checkFigures checks that CUDA and NVML agree on a total, within which the notebook sees itself alone.
func checkFigures(t *testing.T, n notebook, least, most int) {
	t.Helper()
	var cuda, nvml []int
	lab.Await(t, "CUDA and NVML to agree", func() bool {
		cuda, nvml = n.figures("(*torch.cuda.mem_get_info(), torch.cuda.memory_reserved())"), n.figures("nvml()")
		return cuda[0] == nvml[2] && cuda[1] == nvml[0]
	})
	free, total, reserved := cuda[0], cuda[1], cuda[2]
	if total < least || total > most || free+reserved > total {
		t.Errorf("%d MiB in total, with %d free and %d reserved", total/MiB, free/MiB, reserved/MiB)
	}
	if len(nvml) != 5 || nvml[3] != n.PID() || nvml[4] < reserved || nvml[4] > total || nvml[1]+free != total {
		t.Errorf("NVML's total, use, free memory and processes are %v", nvml)
	}
}

func TestWhatATenantIsToldAddsUp(t *testing.T) {
	eachAllocator(t, func(t *testing.T, r rig, allocator string) {
		neighbour := r.owner("memory=9Gi")
		theirs := neighbour.Alloc(8 * GiB)
		n := r.notebook(borrower, allocator)
		checkFigures(t, n, 2*GiB, 2*GiB)

		n.Must("large = tensor(3 * GiB)")
		checkFigures(t, n, 3*GiB, 3*GiB+256*MiB)
		n.runsOut("tensor(20 * GiB)")
		if strings.Contains(n.Stderr(), fmt.Sprint("Process ", neighbour.PID())) {
			t.Errorf("PyTorch's error names the neighbour: %s", n.Stderr())
		}

		// What does not fit the new terms is only cache.
		n.Must("del large")
		neighbour.Free(theirs)
		r.run("set", "borrower", "--memory", "1Gi", "--memory-limit", "1Gi")
		checkFigures(t, n, GiB, GiB)
		n.checkWhole()
		r.checkNoHarm()
	})
}

func TestACapThatGrowsCannotCrashAnAllocator(t *testing.T) {
	eachAllocator(t, func(t *testing.T, r rig, allocator string) {
		n := r.notebook("name=n memory=2Gi", allocator)
		r.run("set", "n", "--memory", "8Gi")
		checkFigures(t, n, 8*GiB, 8*GiB)
		if allocator == expandable {
			n.runsOut("tensor(3 * GiB)")
			lab.AwaitHas(t, n.Stderr, "must be started again")
		} else {
			n.Must("tensor(3 * GiB)")
		}
		n.Must("peak(7)")
		n.checkWhole()
	})
}

// Such a driver gives pids that mean nothing in a container, in longer records than its header has.
func TestAnOldDriversListShowsTheTenantToo(t *testing.T) {
	t.Parallel()
	tool, node := lab.Frameworks(t), lab.NewNode(t, "t4")
	lab.Check(t, node.Sim.UpgradeDriver("535.54.03"))
	node.StartDaemon()
	r := rig{node, t, tool}
	r.owner("memory=9Gi").Alloc(8 * GiB)
	checkFigures(t, r.notebook("memory=2Gi", native), 2*GiB, 2*GiB)
}

func TestGpustatShowsTheShareAndItsOwnProcesses(t *testing.T) {
	t.Parallel()
	r := newRig(t, "t4")
	r.owner("memory=9Gi").Alloc(8 * GiB)
	const script = `"$0" "context 0" "alloc 1073741824" wait | { read -r _; read -r _; "$@"; pkill -P $$; }; true`
	shown := lab.Output(t, r.Exec(lab.Keys("memory=4Gi"), "sh", "-c", script, lab.Built(t, "test/probe"), r.tool+"/bin/python", "-m", "gpustat", "--no-color"))
	if lab.CheckHas(t, shown, "/  4096 MB", "(1128M)"); strings.Count(shown, "M)") != 1 {
		t.Errorf("gpustat shows:\n%s", shown)
	}
}

func TestLlamaCppSizesItselfToItsCap(t *testing.T) {
	t.Parallel()
	r := newRig(t, "t4")
	model := filepath.Join(lab.TempDir(t), "model.gguf")
	lab.Output(t, exec.Command(r.tool+"/bin/python", "testdata/make_model.py", model))
	llama := []string{r.tool + "/bin/llama-completion", "--model", model, "--prompt", "a", "--predict", "4", "--no-conversation", "--threads", "1"}
	offloaded := func(keys string) int {
		p := lab.Start(t, r.Exec(lab.Keys(keys), llama...))
		status, found := p.Wait(), regexp.MustCompile(`offloaded (\d+)/17 layers`).FindStringSubmatch(p.Stderr())
		if status != 0 || found == nil || strings.Contains(p.Stderr(), "out of memory") {
			t.Fatalf("with %s it ended with status %d", keys, status)
		}
		layers, _ := strconv.Atoi(found[1])
		return layers
	}
	small, borrowing, large := offloaded("memory=2Gi"), offloaded(borrower), offloaded("memory=4Gi")
	if small == 0 || small >= 17 || borrowing != small || large != 17 {
		t.Errorf("of 17 layers it put %d in 2Gi, %d in a guarantee of 2Gi, and %d in 4Gi", small, borrowing, large)
	}
	lab.Fails(t, r.Exec(lab.Keys("memory=1Gi"), append(llama, "--gpu-layers", "17")...), "Put fewer layers on the GPU")
	r.checkNoHarm()
}
