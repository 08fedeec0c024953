package vulkan

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

const fillable = 960 * MiB // of 1Gi

func TestAllThatTheBudgetHasCanBeHadAndNoMore(t *testing.T) {
	t.Parallel()
	node := newNode(t, "t4")
	p := onCard(t, inShare(t, node, "memory=1Gi name=p"))
	p.want(fmt.Sprint(GiB), "size 0 0")
	p.want(fmt.Sprint(16*GiB), "size 0 1")
	p.awaitLeft(fillable - deviceCost)
	p.want("1", "left 0 2") // a budget is never 0
	p.want("vkAllocateMemory vkFreeMemory", "hooked")

	p.Must("alloc %d %d", 2*GiB, host)
	p.Must("alloc %d %d", 100*MiB, window)
	rest := p.number("alloc %d %d", p.number("left 0 0"), card)
	p.refused("alloc 1 %d", card)
	p.refused("alloc 1 %d", window)
	lab.CheckHas(t, p.Stderr(), "out of memory: a Vulkan allocation of 1Mi does not fit share", "Its cap is 1024Mi")
	p.Must("release %d 1", rest) // in a forked child
	p.refused("alloc 1 %d", card)
	if s := node.Share("p"); s.Refusals != 3 || !slices.Contains(s.Layers, client.LayerLibrary) {
		t.Errorf("the share is %+v", s)
	}
	node.CheckKills()
}

func TestFreesDestroyedDevicesAndAChangedCapAreFollowed(t *testing.T) {
	t.Parallel()
	node := newNode(t, "t4")
	p := onCard(t, inShare(t, node, "memory=1Gi name=p"))
	for range 3 {
		p.Must("release %d", p.number("alloc %d", 900*MiB))
	}
	p.Must("destroy")
	p.awaitLeft(fillable)
	p.Must("use 0")
	lab.Output(t, node.CLI("set", "p", "--memory", "4Gi"))
	p.Must("alloc %d", 1500*MiB)
	node.KillDaemon()
	p.Must("alloc %d", 1500*MiB)
	p.refused("alloc %d", 1500*MiB)

	// The validation layer must be there to complain.
	if _, err := p.Do("destroy"); err == nil || !strings.Contains(err.Error(), "Validation Error") {
		t.Errorf("destroying a device with its memory gives %v", err)
	}
	small := launch(t, inShare(t, lab.NewNode(t, "t4", lab.WithVulkan(t)), "memory=32Mi"))
	small.Must("start 3")
	small.refused("use 0")
}

func TestCUDAAndVulkanDrawOnOneCap(t *testing.T) {
	t.Parallel()
	node := newNode(t, "t4")
	runc := node.Runc()
	vulkan := program{probe.Start(t, runc.Run(container(t, node, "both", "memory=2Gi", lab.VulkanProbe(t)...))), t}
	vulkan.Must("start 3")
	vulkan.Must("use 0 1")
	cuda := probe.Start(t, runc.Exec("both", lab.ProbePath)).Context(0)
	held := cuda.Alloc(GiB)
	vulkan.refused("alloc %d", GiB)
	cuda.Free(held)
	vulkan.Must("alloc %d", GiB)
	cuda.Refused(GiB)
	cuda.Close()

	// Now in one process, where what one of them exports and Vulkan imports counts once.
	const context = 104 * MiB
	vulkan.Must("cuda_start")
	vulkan.Must("pass %d 1", 256*MiB)
	vulkan.Must("pass %d 0", 256*MiB)
	vulkan.awaitLeft(2*GiB - 128*MiB - deviceCost - context - GiB - 512*MiB)
	vulkan.refused("cuda_alloc %d", 256*MiB)
	vulkan.Must("cuda_alloc %d", 200*MiB)
	vulkan.refused("alloc %d", 100*MiB)
	node.CheckKills()
}

func TestATenantSeesOnlyItsOwnNVIDIACardsAndAllOthers(t *testing.T) {
	t.Parallel()
	node := newNode(t, "t4,rtx6000,p4")
	software := lab.TempDir(t) + "/software.json"
	lab.WriteFile(t, software, `{"file_format_version": "1.0.1", "ICD": {"api_version": "1.4.0", "library_path": "`+lab.Tool(t, "vulkan", "lib/libvulkan_lvp.so")+`"}}`, 0o644)
	for _, loader := range []string{lab.VulkanProbe(t)[1], lab.Tool(t, "vulkan-1.3", "usr/lib/x86_64-linux-gnu/libvulkan.so.1")} {
		for minor := range 2 {
			cmd := node.Exec(lab.Keys("memory=1Gi gpus=2 devices=0,2"), lab.VulkanProbe(t)[0], loader)
			cmd.Env = append(cmd.Env, "VK_DRIVER_FILES="+node.Sim.Root()+"/usr/share/vulkan/icd.d/nvidia_icd.json:"+software)
			p := launch(t, cmd)
			names := p.Must("start %d", minor)
			other := slices.Index(names, "other")
			if slices.Sort(names); !slices.Equal(names, []string{"Tesla-P4", "Tesla-T4", "other"}) {
				t.Fatalf("with Vulkan 1.%d on %s it sees %v", minor, loader, names)
			}
			if minor > 0 {
				p.want("1 1 1", "groups")
			}
			p.want(fmt.Sprint(GiB), "size %d 0", (other+1)%3)
			p.Must("use %d", other)
			p.want("", "hooked")
			p.Must("alloc %d", 1500*MiB)
		}
	}
}

func TestVulkanBorrowsAndBooksAsCUDADoes(t *testing.T) {
	t.Parallel()
	node := newNode(t, "p4")
	owner := onCard(t, inShare(t, node, "memory=5Gi name=owner"))
	auto := onCard(t, inShare(t, node, "memory=auto name=auto"))
	auto.Must("alloc %d", 1500*MiB)
	auto.refused("alloc %d", 1500*MiB)
	auto.Close()
	borrower := onCard(t, inShare(t, node, "memory=1Gi memory-limit=6Gi name=borrower"))
	for _, p := range []program{borrower, borrower, borrower, owner, owner} {
		p.Must("alloc %d", 1900*MiB)
	}
	lab.CheckHas(t, node.CheckKills("borrower")[0].Message, "owner", "It uses graphics")
}

func TestStatusSaysWhichTermsCannotHoldAndAParkedTenantIsWoken(t *testing.T) {
	t.Parallel()
	node := lab.StartParkingNode(t, "t4", lab.WithVulkan(t))
	p := launch(t, inShare(t, node, "memory=2Gi compute-limit=50 park-after=1s name=p"))
	p.Must("start 3")
	p.Must("cuda_start")
	if lab.Output(t, node.CLI("park", "p")); strings.Contains(lab.Output(t, node.CLI("status")), "Vulkan") {
		t.Error("status tells of Vulkan too soon")
	}
	p.Must("use 0")
	p.Must("alloc %d", GiB)
	lab.Fails(t, node.CLI("park", "p"), "graphics")
	lab.CheckHas(t, lab.Output(t, node.CLI("status")), "uses Vulkan or OpenGL. That work is not throttled", "stays on its GPU")
	node.CheckKills()
}

func TestAProgramThatTurnsTheLayerOffIsKilledAndToldWhy(t *testing.T) {
	t.Parallel()
	node := newNode(t, "t4")
	cmd := inShare(t, node, "memory=1Gi name=p")
	cmd.Env = append(cmd.Env, "DISABLE_VK_LAYER_GPUSHARED=1")
	p := onCard(t, cmd)
	_, _ = p.Do("alloc %d", 1500*MiB) // it may die first
	p.Wait()
	lab.CheckHas(t, node.CheckKills("p")[0].Message, "past its cap of 1Gi", "It uses graphics")
}

// A Vulkan device costs far less than a CUDA context, which must not be charged as little.
func TestADeviceTeachesNothingOfWhatAContextCosts(t *testing.T) {
	t.Parallel()
	node := newNode(t, "a100")
	onCard(t, inShare(t, node, "memory=1Gi")).awaitLeft(fillable - deviceCost)
	p := launch(t, inShare(t, node, "memory=256Mi"))
	p.refused("cuda_start")
	node.CheckKills()
}

// container has only the tool mounted: the driver and the layer come from us.
func container(t lab.TB, node *lab.Node, name, keys string, args ...string) lab.Container {
	tool := lab.Tool(t, "vulkan")
	env := slices.DeleteFunc(node.Sim.Env(), func(entry string) bool { return !strings.HasPrefix(entry, "SIMGPU_") })
	return lab.Container{Name: name, Request: lab.Keys(keys), Args: args, Env: append(env, "XDG_RUNTIME_DIR=/dev"), ReadOnly: true, Mounts: map[string]string{tool: tool, lab.VulkanProbe(t)[0]: lab.VulkanProbe(t)[0]}}
}

func TestRealVulkaninfoShowsTheCap(t *testing.T) {
	t.Parallel()
	lab.AddUsers(t)
	node := newNode(t, "t4,rtx6000")
	const keys = "memory=3Gi devices=1"
	vulkaninfo := lab.Tool(t, "vulkan", "bin/vulkaninfo")
	nested := append([]string{node.Program("gpu-shared"), "exec", "--memory=3Gi", "--"}, vulkaninfo)
	ways := map[string]func() *exec.Cmd{
		"root's exec": func() *exec.Cmd { return lab.Validated(t, node.Exec(lab.Keys(keys), vulkaninfo)) },
		"alice's exec": func() *exec.Cmd {
			return lab.As("alice", node.Exec(lab.Keys(keys), "env", "LD_LIBRARY_PATH="+node.Sim.LibraryDir(), vulkaninfo))
		},
		"nested exec": func() *exec.Cmd {
			return lab.As("alice", node.Exec(lab.Keys("memory=1Gi"), slices.Insert(nested, 2, "--devices=1")...))
		},
		"no daemon": func() *exec.Cmd {
			return lab.NewNode(t, "t4,rtx6000", lab.WithVulkan(t)).Exec(lab.Keys(keys), vulkaninfo)
		},
		"runc": func() *exec.Cmd { return node.Runc().Run(container(t, node, "", keys, vulkaninfo)) },
	}
	if !testing.Short() {
		ways["docker"] = func() *exec.Cmd { return node.Docker("26").Run(container(t, node, "", keys, vulkaninfo)) }
	}
	for name, cmd := range ways {
		out := lab.Output(t, cmd())
		if !regexp.MustCompile(`memoryHeaps\[0\]:\s+size += 3221225472 .*\s+budget = 3087007744 `).MatchString(out) ||
			!strings.Contains(out, "RTX 6000") || strings.Contains(out, "T4") || strings.Contains(out, "Validation Error") {
			t.Errorf("%s: %q", name, regexp.MustCompile(`.*(deviceName|Validation Error|  size  |budget =).*`).FindAllString(out, -1))
		}
	}
}

func TestAProgramThatUsesNoVulkanLoadsNothingAndALostLayerIsLoud(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "t4", lab.WithVulkan(t))
	prefix := node.Install()
	p := probe.Start(t, node.Exec(lab.Keys("memory=1Gi"))).Context(0)
	if maps := lab.ReadFile(t, fmt.Sprintf("/proc/%d/maps", p.PID())); strings.Contains(maps, "VkLayer") || !strings.Contains(maps, "libcuda") {
		t.Errorf("a CUDA program has\n%s", maps)
	}
	lab.Check(t, os.Remove(prefix+"/libexec/gpu-shared/system/libVkLayer_gpu_shared.so"))
	lab.Fails(t, node.Exec(lab.Keys("memory=1Gi"), "true"), "Vulkan layer", "install gpu-shared again")
}

func TestRealLlamaCppComputesTheSameAndKeepsToItsCap(t *testing.T) {
	lab.Frameworks(t)
	t.Parallel()
	node := newNode(t, "t4")
	model := lab.TempDir(t) + "/model.gguf"
	lab.Output(t, exec.Command(lab.Tool(t, "python", "bin/python"), lab.Source("tests/frameworks/testdata/make_model.py"), model, "noisy"))
	llama := []string{
		lab.Tool(t, "llama-vulkan", "bin/llama-completion"), "--model", model, "--prompt", "hello", "--predict", "12", "--temp", "0",
		"--ignore-eos", "--no-conversation", "--no-warmup", "--threads", "1", "--ctx-size", "64", "--verbosity", "4",
	}
	run := func(cmd *exec.Cmd) (text, layers string) {
		p := lab.Start(t, cmd)
		if status := p.Wait(); status != 0 {
			t.Fatalf("it ended with status %d", status)
		}
		tries := append([]string{""}, regexp.MustCompile(`offloaded \d+/17`).FindAllString(p.Stderr(), -1)...)
		return p.Stdout(), tries[len(tries)-1]
	}
	bare, all := run(node.Command(llama[0], llama[1:]...))
	if all != "offloaded 17/17" || len(bare) < len("hello")+8 {
		t.Fatalf("with no share it %s, and wrote %q", all, bare)
	}
	t.Logf("with no share it wrote %q", bare)
	if text, layers := run(node.Exec(lab.Keys("memory=2Gi name=large"), llama...)); text != bare || layers != all || node.History()[0].Peak < 100*MiB {
		t.Errorf("in a share it %s and wrote %q, and with none %q", layers, text, bare)
	}
	if _, layers := run(node.Exec(lab.Keys("memory=128Mi"), llama...)); layers == all {
		t.Errorf("in a small share it %s", layers)
	}
	lab.Fails(t, node.Exec(lab.Keys("memory=128Mi"), append(llama, "--gpu-layers", "17")...), "a Vulkan allocation of")
	node.CheckKills()
}

// BenchmarkAllocation takes the least of 9 turns, bare and in a share, on a simulator whose calls take no time.
func BenchmarkAllocation(b *testing.B) {
	node := lab.StartNode(b, "t4", lab.WithVulkan(b), func(c *simgpu.Config) { c.Instant = true })
	commands := lab.VulkanProbe(b)
	both := []program{{probe.Start(b, node.Command(commands[0], commands[1])), b}, {probe.Start(b, inShare(b, node, "memory=1Gi")), b}}
	var costs [2][]uint64
	for _, p := range both {
		p.Must("start 3")
		p.Must("use 0")
	}
	for range 9 {
		for i, p := range both {
			costs[i] = append(costs[i], p.number("cost 4096 100000"))
		}
	}
	b.ReportMetric(float64(slices.Min(costs[0])), "ns-bare")
	b.ReportMetric(float64(slices.Min(costs[1]))-float64(slices.Min(costs[0])), "ns-added")
	b.ReportMetric(0, "ns/op")
}
