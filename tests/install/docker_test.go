package install

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"syscall"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

const daemonJSON = "/etc/docker/daemon.json"

// stockDocker is a dockerd with the usual config file and socket, which knows nothing of us.
type stockDocker struct {
	*lab.Process
	t        *testing.T
	node     *lab.Node
	tool     string
	flags    []string
	morePath string // for the end of its PATH
}

func newStockDocker(t *testing.T, node *lab.Node, version string, flags ...string) stockDocker {
	t.Helper()
	node.UseTools("docker-" + version)
	return stockDocker{t: t, node: node, tool: "docker-" + version, flags: append([]string{
		"--data-root", lab.TempDir(t), "--group=root", "--bridge=none", "--iptables=false", "--exec-opt=native.cgroupdriver=cgroupfs",
	}, flags...)}
}

func startStockDocker(t *testing.T, node *lab.Node, version string, flags ...string) stockDocker {
	t.Helper()
	d := newStockDocker(t, node, version, flags...)
	d.start()
	return d
}

func (d *stockDocker) start() {
	d.t.Helper()
	args := append([]string{"-c", `PATH=$PATH$0 exec dockerd "$@"`, d.morePath}, d.flags...)
	d.Process = lab.Start(d.t, d.withLibraries(d.node.Command("/bin/sh", args...)))
	lab.Await(d.t, "dockerd to answer", func() bool { return d.Exited() || d.command("info").Run() == nil })
}

func (d *stockDocker) restart() {
	d.t.Helper()
	d.Stop(syscall.SIGTERM)
	d.start()
}

func (d *stockDocker) withLibraries(cmd *exec.Cmd) *exec.Cmd {
	return lab.WithLibraries(d.t, d.tool, cmd)
}

// setUp runs `gpu-shared setup docker`, and returns what it said.
func (d *stockDocker) setUp(flags ...string) string {
	d.t.Helper()
	return lab.Output(d.t, d.withLibraries(d.node.CLI(append([]string{"setup", "docker"}, flags...)...)))
}

func (d stockDocker) command(args ...string) *exec.Cmd {
	return d.node.Command("/usr/bin/env", append([]string{"docker", "--host", "unix:///run/docker.sock"}, args...)...)
}

func TestSetupTakesARunningDockerToACappedContainerAndBack(t *testing.T) {
	lab.Slow(t)
	for version, original := range map[string]string{
		"20.10": missing,
		"26":    `{"runtimes": {"nvidia": {"path": "runc"}}, "default-runtime": "nvidia"}`,
	} {
		t.Run(version, func(t *testing.T) {
			forgetSetUp(t)
			put(t, daemonJSON, original)
			node := lab.StartNode(t, "t4")
			docker := startStockDocker(t, node, version)
			cli := func(args ...string) string {
				return lab.Output(t, lab.WithLibraries(t, "docker-"+version, node.CLI(args...)))
			}
			archive, image := lab.NewImage(t).Archive()
			lab.Output(t, docker.command("load", "--input", archive))
			run := func(flags ...string) *probe.Probe {
				return probe.Start(t, docker.command(append(append([]string{"run", "--rm", "-i", "--network=none"}, flags...), image, lab.ProbePath)...))
			}
			const runtimes = "--format={{.DefaultRuntime}} {{range $_, $r := .Runtimes}}{{$r.Path}} {{end}}"
			before, _, _ := strings.Cut(lab.Output(t, docker.command("info", runtimes)), " ")
			bystander := run()

			lab.CheckHas(t, cli("setup", "docker", "--dry-run"), "+++ "+daemonJSON, `+    "gpu-shared": {`)
			checkContent(t, "after a dry run", daemonJSON, original)
			cli("setup", "docker")
			p := run("--runtime=gpu-shared", "--env=GPU_SHARED_MEMORY=2Gi")
			checkCap(t, p, 2*GiB)
			p.Close()
			cli("setup", "--default-runtime", "docker")
			p = run("--env=GPU_SHARED_MEMORY=3Gi")
			checkCap(t, p, 3*GiB)
			p.Close()

			cli("setup", "docker", "--undo")
			checkContent(t, "after the undo", daemonJSON, original)
			if after := lab.Output(t, docker.command("info", runtimes)); !strings.HasPrefix(after, before+" ") || strings.Contains(after, "gpu-shared") {
				t.Errorf("dockerd's default and runtimes are %q, and its default was %q", after, before)
			}
			run().Close()
			bystander.PID()
			bystander.Close()
			docker.Stop(syscall.SIGTERM)
		})
	}
}

func TestSetupLeavesADockerWithRuntimesInFlagsAbleToStart(t *testing.T) {
	lab.Slow(t)
	forgetSetUp(t)
	node := lab.NewNode(t, "t4")
	startStockDocker(t, node, "20.10", "--add-runtime", "nvidia=runc")
	lab.Fails(t, node.CLI("setup", "docker"), "flags", "is as it was")
	checkContent(t, "after the refusal", daemonJSON, missing)
}

// dockerAt returns a node that has dockerd's program, and a function that sets a config up with it.
func dockerAt(t *testing.T, original string) (path string, setUp func(flags ...string) *exec.Cmd) {
	t.Helper()
	lab.NeedSandbox(t)
	node := lab.RealNode(t)
	node.UseTools("docker-26")
	path = filepath.Join(lab.TempDir(t), "daemon.json")
	put(t, path, original)
	return path, func(flags ...string) *exec.Cmd {
		return node.CLI(append([]string{"setup", "docker", "--engine-config", path}, flags...)...)
	}
}

func parseJSON(t *testing.T, text string) (value map[string]any) {
	t.Helper()
	lab.Check(t, json.Unmarshal([]byte(text), &value))
	return value
}

func TestVariantsOfDaemonJSONGiveOneResult(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	const clean = "{\n  \"mtu\": 1400,\n  \"runtimes\": {\n    \"nvidia\": {\"path\": \"nvidia-container-runtime\"}\n  }\n}\n"
	const settings = `"mtu": 1400, "runtimes": {"nvidia": {"path": "nvidia-container-runtime"}, `
	for name, c := range map[string]struct{ text, kept string }{
		"clean":         {clean, settings},
		"one line":      {strings.Join(strings.Fields(clean), ""), settings},
		"tabs":          {strings.ReplaceAll(clean, "  ", "\t"), settings},
		"from Notepad":  {"\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"), settings},
		"UTF-16":        {"\xff\xfe" + strings.Join(strings.Split(clean, ""), "\x00") + "\x00", settings},
		"missing":       {missing, `"runtimes": {`},
		"empty":         {"", `"runtimes": {`},
		"blank":         {" \n", `"runtimes": {`},
		"null runtimes": {`{"runtimes": null}`, `"runtimes": {`},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			path, setUp := dockerAt(t, c.text)
			lab.Output(t, setUp())
			once := contentOf(t, path)
			want := fmt.Sprintf(`{%s"gpu-shared": {"path": %q}}}`, c.kept, lab.Built(t, "bin/gpu-shared-runtime"))
			if !reflect.DeepEqual(parseJSON(t, once), parseJSON(t, want)) {
				t.Errorf("the result is\n%s\nwant\n%s", once, want)
			}
			lab.CheckHas(t, lab.Output(t, setUp()), "up to date")
			checkContent(t, "after a second run", path, once)
			lab.Output(t, setUp("--undo"))
			checkContent(t, "after the undo", path, c.text)
		})
	}
}

func TestABadDaemonJSONIsNamedAndLeftAsItWas(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	for text, words := range map[string]string{
		"\n{\n  \"mtu\": 1400,\n}":         "line 4",
		"{\n  // for the VPN\n}":           "no comments",
		`{"runtimes": []}`:                 "cannot be a JSON array",
		`{"no-such-setting": 1}`:           "no-such-setting",
		strings.Repeat(" ", 1<<20) + "{} ": "larger than 1Mi",
	} {
		path, setUp := dockerAt(t, text)
		lab.Fails(t, setUp(), words)
		checkContent(t, "after the refusal", path, text)
	}
}

func TestUndoKeepsWhatTheOperatorChangedSince(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	path, setUp := dockerAt(t, missing)
	// As a tool for keeping configs might have it.
	target := filepath.Join(lab.TempDir(t), "kept.json")
	lab.WriteFile(t, target, `{"default-runtime": "runc"}`, 0o600)
	lab.Check(t, os.Symlink(target, path))
	lab.Output(t, setUp("--default-runtime"))
	put(t, path, strings.Replace(contentOf(t, path), "{", `{"mtu": 1400,`, 1))

	lab.Output(t, setUp("--undo"))
	if got := contentOf(t, target); !reflect.DeepEqual(parseJSON(t, got), parseJSON(t, `{"mtu": 1400, "default-runtime": "runc"}`)) {
		t.Errorf("the undo left\n%s", got)
	}
	if info, err := os.Stat(target); err != nil || info.Mode() != 0o600 {
		t.Errorf("the file is now %v, %v", info.Mode(), err)
	}
}
