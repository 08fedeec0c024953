package install

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"
	"unicode"

	"github.com/containerd/console"
	"github.com/opencontainers/runtime-spec/specs-go"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

// watchedNode has a daemon that is to serve metrics on an address which the test holds.
func watchedNode(t *testing.T) (*lab.Node, net.Listener) {
	t.Helper()
	lab.NeedSandbox(t)
	held, err := net.Listen("tcp", "127.0.0.1:0")
	lab.Check(t, err)
	t.Cleanup(func() { held.Close() })
	node := lab.NewNode(t, "t4,t4")
	node.Configure(fmt.Sprintf("[metrics]\naddress = %q\n", held.Addr()))
	node.StartDaemon()
	return node, held
}

// scrape lets go of the address, and gives the metrics once they are served there.
func scrape(t *testing.T, held net.Listener) (metrics string) {
	t.Helper()
	held.Close()
	lab.Await(t, "the metrics", func() bool {
		response, err := http.Get(fmt.Sprintf("http://%s/metrics", held.Addr()))
		if err != nil {
			return false
		}
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		metrics = string(body)
		return err == nil
	})
	return metrics
}

func promtool(t *testing.T, args ...string) *exec.Cmd {
	return exec.Command(lab.Tool(t, "promtool", "usr/bin/promtool"), args...)
}

func startNamed(t *testing.T, node *lab.Node, name string, request lab.Request) *probe.Probe {
	t.Helper()
	bundle := node.Runc().Bundle(lab.Container{Request: request}).Edit(func(spec *specs.Spec) { spec.Annotations["nerdctl/name"] = name })
	return probe.Start(t, bundle.Run()).Context(0)
}

// overrun has the watchdog kill a program of that name, which goes around the library.
func overrun(t *testing.T, node *lab.Node, name string) {
	t.Helper()
	program := filepath.Join(lab.TempDir(t), name)
	lab.Check(t, os.Symlink(lab.Built(t, "test/probe"), program))
	lab.Fails(t, node.Exec(lab.Request{"memory": "1Gi", "devices": "1"},
		program, "driver "+node.CopyOfDriver(), "context 0", fmt.Sprint("alloc ", 2*GiB), "wait"), "kill")
}

func TestMetricsShowEachTenantItsOwnAndPromtoolAcceptsThem(t *testing.T) {
	t.Parallel()
	node, held := watchedNode(t)
	lab.Await(t, "word of the busy address", func() bool { return strings.Contains(node.Daemon.Stderr(), "metrics.address") })
	for i, name := range []string{"small", "middle", "large"} {
		p := startNamed(t, node, name, lab.Request{"memory": "4Gi", "devices": "0"})
		p.Alloc(uint64(i+1) * GiB)
		for range i {
			p.Refused(4 * GiB)
		}
	}
	overrun(t, node, "greedy")
	node.Sim.Tune(func(k *simgpu.Knobs) { k.Cards[1].Health = simgpu.Lost })

	metrics := scrape(t, held)
	value := func(name, label string) (v float64) {
		match := regexp.MustCompile(`(?m)^gpu_shared_` + name + `\{.*` + label + `.*\} (\S+)$`).FindStringSubmatch(metrics)
		if match == nil {
			t.Fatalf("no %s has %s in\n%s", name, label, metrics)
		}
		_, err := fmt.Sscan(match[1], &v)
		lab.Check(t, err)
		return v
	}
	context := value("share_memory_used_bytes", `name="small"`) - GiB
	if context <= 0 || context >= GiB {
		t.Errorf("a context comes to %v bytes", context)
	}
	for _, c := range []struct {
		name, label string
		want        float64
	}{
		{"share_memory_used_bytes", `name="middle"`, 2*GiB + context},
		{"share_memory_peak_bytes", `name="large"`, 3*GiB + context},
		{"share_memory_cap_bytes", `name="small"`, 4 * GiB},
		{"share_refusals_total", `name="small"`, 0},
		{"share_refusals_total", `name="large"`, 2},
		{"share_layer", `layer="library",name="small"`, 1},
		{"share_layer", `layer="mig",name="small"`, 0},
		{"card_memory_booked_bytes", `gpu="0"`, 12 * GiB},
		{"card_kills_total", `gpu="0"`, 0},
		{"card_kills_total", `gpu="1"`, 1},
		{"card_healthy", `gpu="0"`, 1},
		{"card_healthy", `gpu="1"`, 0},
	} {
		if got := value(c.name, c.label); got != c.want {
			t.Errorf("%s{%s} is %v, want %v", c.name, c.label, got, c.want)
		}
	}

	check := promtool(t, "check", "metrics")
	check.Stdin = strings.NewReader(metrics)
	lab.Output(t, check)
	names := regexp.MustCompile(`gpu_shared_[a-z_]+`)
	for _, file := range []string{"packaging/monitoring/alerts.yml", "packaging/monitoring/dashboard.json", "docs/monitoring.md"} {
		for _, name := range names.FindAllString(lab.ReadFile(t, lab.Source(file)), -1) {
			if !strings.Contains(metrics, "# TYPE "+name+" ") {
				t.Errorf("%s names %s, which is not served", file, name)
			}
		}
	}
	lab.CheckHas(t, lab.ReadFile(t, lab.Source("docs/monitoring.md")), names.FindAllString(metrics, -1)...)
}

func TestCardWithNoSamplesShowsInStatusTopAndTheMetrics(t *testing.T) {
	t.Parallel()
	node, held := watchedNode(t)
	startNamed(t, node, "train", lab.Request{"memory": "2Gi", "devices": "1"})
	node.Sim.Tune(func(k *simgpu.Knobs) { k.Cards[1].NoProcessMemory = true })
	lab.Await(t, "the next listing", func() bool { return node.Status().GPUs[1].Unwatched != "" })
	lab.CheckHas(t, lab.Output(t, node.CLI("status")), "unwatched", "GPU 1: the watchdog gets no samples")
	lab.CheckHas(t, lab.Output(t, node.CLI("top", "--interval", "100ms")), "the watchdog gets no samples")
	if metrics := scrape(t, held); !regexp.MustCompile(`card_unwatched\{gpu="0".* 0\n.*card_unwatched\{gpu="1".* 1\n`).MatchString(metrics) {
		t.Errorf("GPU 1 alone should be unwatched in\n%s", metrics)
	}
}

func TestAlertsFireAndTheDashboardsQueriesParse(t *testing.T) {
	t.Parallel()
	lab.Output(t, promtool(t, "check", "rules", "--lint-fatal", lab.Source("packaging/monitoring/alerts.yml")))
	lab.Output(t, promtool(t, "test", "rules", lab.Source("tests/install/testdata/alerts.yml")))

	rules := "groups:\n- name: dashboard\n  rules:\n"
	variables := strings.NewReplacer("$__rate_interval", "1m", "$__range", "6h")
	for i, panel := range parseJSON(t, lab.ReadFile(t, lab.Source("packaging/monitoring/dashboard.json")))["panels"].([]any) {
		query := panel.(map[string]any)["targets"].([]any)[0].(map[string]any)["expr"].(string)
		rules += fmt.Sprintf("  - {record: panel%d, expr: %q}\n", i, variables.Replace(query))
	}
	path := filepath.Join(t.TempDir(), "rules.yml")
	put(t, path, rules)
	lab.CheckHas(t, lab.Output(t, promtool(t, "check", "rules", path)), "19 rules")
}

func TestNamesWithControlCharactersStayText(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	// What follows the newline must not pass for a share's ID, which also starts a line.
	const name = "a\x1b[2J\r\nforged\u009b\u202e"
	node, held := watchedNode(t)
	startNamed(t, node, name, memory("2Gi"))
	hold(t, node, name, GiB)
	overrun(t, node, name)

	outputs := map[string]string{"the metrics": scrape(t, held), "the log": node.Daemon.Stderr()}
	for _, verb := range []string{"top", "status", "events"} {
		outputs[verb] = lab.Output(t, node.CLI(verb))
	}
	for where, text := range outputs {
		if strings.Contains(text, "\nforged") || strings.ContainsFunc(text, func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }) {
			t.Errorf("the name acts on %s: %q", where, text)
		}
		lab.CheckHas(t, text, `x1b[2J`)
	}
	check := promtool(t, "check", "metrics")
	check.Stdin = strings.NewReader(outputs["the metrics"])
	lab.Output(t, check)
}

func TestTopDrawsLiveOnATerminalAndPlainInAPipe(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4,t4")
	tenant := startNamed(t, node, "train", memory("4Gi"))
	overrun(t, node, "greedy")
	piped := lab.Output(t, node.CLI("top", "--interval", "100ms"))
	lab.CheckHas(t, piped, "GPU 1  Tesla T4", "train", "/ 4Gi", "Recent kills", "greedy")
	if strings.Contains(piped, "\x1b") {
		t.Errorf("a pipe got %q", piped)
	}

	for i, noColour := range []string{"", "1"} {
		terminal, path, err := console.NewPty()
		lab.Check(t, err)
		defer terminal.Close()
		theirs, err := os.OpenFile(path, os.O_RDWR|syscall.O_NOCTTY, 0)
		lab.Check(t, err)
		cmd := node.CLI("top", "--interval", "100ms")
		cmd.Env = append(cmd.Env, "TERM=xterm", "NO_COLOR="+noColour)
		cmd.Stdin, cmd.Stdout = theirs, theirs
		top := lab.Start(t, cmd)
		theirs.Close()
		defer time.AfterFunc(lab.Patience, func() { top.Signal(syscall.SIGKILL) }).Stop()
		screen, buffer := "", make([]byte, 4096)
		await := func(pattern string) {
			t.Helper()
			for !regexp.MustCompile(pattern).MatchString(screen) {
				n, err := terminal.Read(buffer)
				if screen += string(buffer[:n]); err != nil {
					t.Fatalf("%v before %s came in %q", err, pattern, screen)
				}
			}
		}
		await("train")
		tenant.Alloc(GiB)
		await(fmt.Sprintf(`train .* %d\.\d+Gi / 4Gi`, i+1))
		_, err = io.WriteString(terminal, "q")
		lab.Check(t, err)
		await(`\x1b\[\?1049l`)
		if coloured := regexp.MustCompile(`\x1b\[\d*m`).MatchString(screen); top.Wait() != 0 || coloured != (noColour == "") {
			t.Errorf("with NO_COLOR=%s it ended with status %d, after %q", noColour, top.Wait(), screen)
		}
	}
}

func TestSystemdHearsOfLifeWithACardHungButNotWithTheSocketDead(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	lab.NeedSandbox(t)
	node, socket := lab.NewNode(t, "t4,t4"), filepath.Join(lab.TempDir(t), "notify")
	systemd, err := net.ListenPacket("unixgram", socket)
	lab.Check(t, err)
	defer systemd.Close()
	next := func(within time.Duration) string {
		buffer := make([]byte, 100)
		lab.Check(t, systemd.SetReadDeadline(time.Now().Add(within)))
		n, _, _ := systemd.ReadFrom(buffer)
		return string(buffer[:max(n, 0)])
	}
	cmd := node.CLI("daemon")
	cmd.Env = append(cmd.Env, "NOTIFY_SOCKET="+socket, "WATCHDOG_USEC=200000")
	daemon := lab.Start(t, cmd)
	if got := next(lab.Patience); got != "READY=1" {
		t.Fatalf("it said %q first", got)
	}

	node.Sim.Tune(func(k *simgpu.Knobs) { k.Cards[0].Health = simgpu.Hung })
	lab.Await(t, "the card to count as hung", func() bool { return next(time.Millisecond) == "" && !node.Status().GPUs[0].Healthy })
	for range 20 { // more than the socket can hold from before
		if got := next(lab.Patience); got != "WATCHDOG=1" {
			t.Fatalf("with a card hung it said %q", got)
		}
	}

	lab.Check(t, os.Remove(filepath.Join(node.StateDir(), "daemon.sock")))
	failures := func() int { return strings.Count(daemon.Stderr(), "not answering") }
	lab.Await(t, "it to miss its socket", func() bool { return next(10*time.Millisecond) == "" && failures() > 0 })
	from := failures()
	lab.Await(t, "more rounds", func() bool { return failures() > from+2 })
	if got := next(10 * time.Millisecond); got != "" {
		t.Errorf("with no socket it said %q", got)
	}
}
