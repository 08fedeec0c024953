package intercept

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

const (
	KiB = 1 << 10
	MiB = lab.MiB
	GiB = lab.GiB

	// Most tests run under this cap, with contexts of this cost.
	shareCap    = 1 * GiB
	ceiling     = shareCap - shareCap/16
	contextCost = 64 * MiB
	room        = ceiling - contextCost

	outOfMemory  = probe.OutOfMemory
	notPermitted = probe.Code(800)
)

// A build is the plain one, or one with sanitizers.
type build string

const plain build = "plain"

func (b build) libraries(t lab.TB) string {
	if b == plain {
		return lab.Built(t, "libexec/gpu-shared/host")
	}
	return lab.Built(t, "test/intercept/"+string(b))
}

// A rig is a simulated node with a share on each of its cards, and no limiter.
type rig struct {
	*Share
	t     *testing.T
	sim   *simgpu.Node
	build build
}

// eachBuild runs a test on the plain libraries, under ASan with UBSan, and under TSan.
func eachBuild(t *testing.T, config simgpu.Config, test func(*testing.T, *rig)) {
	t.Helper()
	t.Parallel()
	builds := []build{plain, "address", "thread"}
	if testing.Short() {
		builds = builds[:1]
	}
	for _, b := range builds {
		t.Run(string(b), func(t *testing.T) { test(t, newRig(t, b, config)) })
	}
}

var (
	oneCard = simgpu.Config{Models: "t4"}
	// CUDA's device 0 is NVML's 1, and the second GPU of the share.
	twoCards = simgpu.Config{Models: "t4,t4", Shuffled: true}
)

func newRig(t *testing.T, b build, config simgpu.Config) *rig {
	t.Helper()
	sim, err := simgpu.Start(config)
	lab.Check(t, err)
	t.Cleanup(func() { lab.Check(t, sim.Close()) })
	sim.Tune(func(k *simgpu.Knobs) {
		k.SetContextCost(contextCost)
		k.ModuleCost, k.ContextTime, k.AllocTime, k.ReturnDelay = 0, 0, 0, 0
	})
	var gpus []GPU
	for _, card := range sim.Cards() {
		gpus = append(gpus, GPU{card.UUID, shareCap, contextCost})
	}
	return &rig{NewShare(t, b.libraries(t), sim.LibraryDir(), gpus...), t, sim, b}
}

// program returns a command that runs one of the programs of c/ in the share.
func (r *rig) program(name string, args ...string) *exec.Cmd {
	path := lab.Built(r.t, filepath.Join("test/intercept", string(r.build), name))
	if r.build == plain {
		return r.Command(path, args...)
	}
	// The sanitizers of older compilers cannot cope with the randomised addresses of newer kernels.
	cmd := r.Command("setarch", append([]string{"--addr-no-randomize", path}, args...)...)
	cmd.Env = append(cmd.Env, "TSAN_OPTIONS=halt_on_error=1 atexit_sleep_ms=0 die_after_fork=0 suppressions="+
		lab.Source("tests/intercept/testdata/tsan.supp"),
		"LSAN_OPTIONS=print_suppressions=0 suppressions="+lab.Source("tests/intercept/testdata/lsan.supp"))
	return cmd
}

// watch fails the test if a sanitizer has spoken, by the time that the process has been stopped.
func watch[P interface{ Stderr() string }](t *testing.T, start func() P) P {
	t.Helper()
	text := func() string { return "" }
	t.Cleanup(func() {
		if strings.Contains(text(), "Sanitizer") || strings.Contains(text(), "runtime error") {
			t.Errorf("a sanitizer reports:\n%s", text())
		}
	})
	p := start()
	text = p.Stderr
	return p
}

// start starts a caller that has not touched CUDA.
func (r *rig) start() *caller {
	r.t.Helper()
	return startCaller(r.t, r.program("caller"))
}

// process starts a caller with a context on device 0.
func (r *rig) process() *caller {
	r.t.Helper()
	c := r.start()
	c.context(0)
	return c
}

// charge is what a process's account on a GPU adds up to.
func (r *rig) charge(gpu, pid int) (bytes uint64) {
	for _, a := range r.accounts(gpu) {
		if a.pid == pid {
			bytes += a.tracked + a.managed + a.unseen
		}
	}
	return bytes
}

// truth is what the simulator says that a process holds on a card.
func (r *rig) truth(gpu, pid int) uint64 {
	p := r.sim.Cards()[gpu].Process(pid)
	return p.Memory + p.Managed
}

// holds checks that a process is charged that much on the first GPU, and that the simulator agrees.
func (r *rig) holds(c *caller, want uint64) {
	r.t.Helper()
	if charge, truth := r.charge(0, c.pid), r.truth(0, c.pid); charge != want || truth != want {
		r.t.Fatalf("charged %s, and the simulator holds %s; want %s", size(charge), size(truth), size(want))
	}
}

func size(bytes uint64) string { return fmt.Sprintf("%gMi", float64(bytes)/MiB) }

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s is %v, want %v", what, got, want)
	}
}

// words is memory that a call is given a pointer to, and may write.
type words []uint64

// out is one word for a call to fill.
var out = words{0}

// A caller is one thread of a running c/caller.c.
type caller struct {
	*probe.Probe
	t           *testing.T
	pid, thread int
	// resolve, if set, turns a function's name into the name or address to call.
	resolve func(name string) string
}

func startCaller(t *testing.T, cmd *exec.Cmd) *caller {
	t.Helper()
	p := watch(t, func() *probe.Probe { return probe.Start(t, cmd) })
	return &caller{Probe: p, t: t, pid: p.PID()}
}

func (c *caller) on(thread int) *caller {
	other := *c
	other.thread = thread
	return &other
}

// try makes a call, and returns all the words that it was given, as it left them.
func (c *caller) try(name string, args ...any) (words, error) {
	c.t.Helper()
	if c.resolve != nil {
		name = c.resolve(name)
	}
	line := fmt.Sprint(c.thread, " ", name)
	for _, arg := range args {
		switch arg := arg.(type) {
		case words:
			line += " {" + strings.ReplaceAll(strings.Trim(fmt.Sprint(arg), "[]"), " ", ",") + "}"
		case string:
			line += " '" + arg
		default:
			line += fmt.Sprint(" ", arg)
		}
	}
	reply, err := c.Do("%s", line)
	if err != nil && !errors.As(err, new(probe.Code)) {
		c.t.Fatalf("%s: %v", line, err)
	}
	values := make(words, len(reply), len(reply)+1)
	for i, text := range reply {
		values[i], _ = strconv.ParseUint(text, 10, 64)
	}
	return values, err
}

func (c *caller) all(name string, args ...any) words {
	c.t.Helper()
	values, err := c.try(name, args...)
	if err != nil {
		c.t.Fatalf("%s%v: %v", name, args, err)
	}
	return values
}

// call makes a call that has to succeed, and returns the first word, if there is one.
func (c *caller) call(name string, args ...any) uint64 {
	c.t.Helper()
	return append(c.all(name, args...), 0)[0]
}

func (c *caller) fails(want probe.Code, name string, args ...any) {
	c.t.Helper()
	if _, err := c.try(name, args...); !errors.Is(err, want) {
		c.t.Fatalf("%s%v gave %v, want %v", name, args, err, want)
	}
}

// context makes a device's primary context current.
func (c *caller) context(device int) uint64 {
	c.t.Helper()
	c.call("cuInit", 0)
	context := c.call("cuDevicePrimaryCtxRetain", out, device)
	c.call("cuCtxSetCurrent", context)
	return context
}

func (c *caller) alloc(bytes uint64) uint64 {
	c.t.Helper()
	return c.call("cuMemAlloc_v2", out, bytes)
}

func (c *caller) refused(bytes uint64) {
	c.t.Helper()
	c.fails(outOfMemory, "cuMemAlloc_v2", out, bytes)
}

func (c *caller) free() uint64 {
	c.t.Helper()
	return c.call("cuMemGetInfo_v2", out, out)
}

// symbol returns what dlsym gives: an address, which may be "0", and the file that it lies in.
func (c *caller) symbol(nameAndLibrary ...string) (address, file string) {
	c.t.Helper()
	reply := c.Must("symbol %s", strings.Join(nameAndLibrary, " "))
	return reply[0], reply[1]
}

// said ends the process, and checks that it wrote one line, with each of the phrases in it.
func (c *caller) said(phrases ...string) {
	c.t.Helper()
	c.Close()
	text := c.Stderr()
	if !strings.HasPrefix(text, "gpu-shared: ") || strings.Count(text, "\n") != 1 {
		c.t.Fatalf("want one line of ours on stderr, got %q", text)
	}
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			c.t.Errorf("%q lacks %q", text, phrase)
		}
	}
}

// compile builds a program with the machine's C compiler, and returns its path.
func compile(t *testing.T, args ...string) string {
	t.Helper()
	program := filepath.Join(lab.TempDir(t), "program")
	lab.Output(t, exec.Command("cc", append([]string{"-o", program}, args...)...))
	return program
}

func source(name string) string { return lab.Source("tests/intercept/c", name) }

func rewrite(t *testing.T, path string, offset int64, data ...byte) {
	t.Helper()
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	lab.Check(t, err)
	_, err = file.WriteAt(data, offset)
	lab.Check(t, errors.Join(err, file.Close()))
}
