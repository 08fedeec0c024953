package install

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/pelletier/go-toml/v2"

	"gpu-shared.io/gpu-shared/tests/lab"
)

// criRuntimes is what containerd itself makes of a config.
type criRuntimes struct {
	Default  string `toml:"default_runtime_name"`
	Runtimes map[string]struct {
		Type        string   `toml:"runtime_type"`
		Path        string   `toml:"runtime_path"`
		Annotations []string `toml:"pod_annotations"`
		Options     struct{ SystemdCgroup bool }
	}
}

// containerdAt is a config of one version of containerd.
type containerdAt struct {
	t    *testing.T
	node *lab.Node
	path string
}

func newContainerdAt(t *testing.T, version string) containerdAt {
	t.Helper()
	lab.NeedSandbox(t)
	node := lab.RealNode(t)
	node.UseTools("containerd-" + version)
	return containerdAt{t, node, filepath.Join(lab.TempDir(t), "config.toml")}
}

func (c containerdAt) setUp(flags ...string) *exec.Cmd {
	return c.node.CLI(append([]string{"setup", "containerd", "--engine-config", c.path}, flags...)...)
}

func (c containerdAt) print(args ...string) string {
	return lab.Output(c.t, c.node.Command("/usr/bin/env", append([]string{"containerd"}, args...)...)) + "\n"
}

func (c containerdAt) loaded() criRuntimes {
	c.t.Helper()
	var config struct {
		Plugins map[string]struct {
			CDI        *bool `toml:"enable_cdi"`
			Containerd criRuntimes
		}
	}
	lab.Check(c.t, toml.Unmarshal([]byte(c.print("--config", c.path, "config", "dump")), &config))
	for _, plugin := range config.Plugins {
		if cri := plugin.Containerd; cri.Default != "" {
			if _, ours := cri.Runtimes["gpu-shared"]; ours && plugin.CDI != nil && !*plugin.CDI {
				c.t.Errorf("CDI is off")
			}
			return cri
		}
	}
	c.t.Fatalf("containerd has no CRI runtimes")
	return criRuntimes{}
}

const (
	criV2 = `plugins."io.containerd.grpc.v1.cri".containerd`
	criV3 = `plugins.'io.containerd.cri.v1.runtime'.containerd`
)

func customised(version int, cri string) string {
	return fmt.Sprintf(`# Ours, not the distribution's.
version = %d

[%s.runtimes.runc]
  runtime_type = "io.containerd.runc.v2" # as kubeadm says
  [%[2]s.runtimes.runc.options]
    SystemdCgroup = true
`, version, cri)
}

func TestEveryKindOfContainerdConfigGetsAHandlerLikeItsOwn(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	const builtIn, runcShim = "(its own default)", `runtime_type = "io.containerd.runc.v2"`
	nvidia := fmt.Sprintf("version = 2\n[%s]\ndefault_runtime_name = \"nvidia\"\n[%[1]s.runtimes.nvidia]\n%s\noptions.SystemdCgroup = true\n", criV2, runcShim)
	every, newest := []string{"1.6", "1.7", "2"}, []string{"2"}
	for name, c := range map[string]struct {
		versions       []string
		text, imported string
		systemd        bool
	}{
		"missing":      {every, missing, missing, false},
		"empty":        {every, "", missing, false},
		"minimal":      {every, "version = 2", missing, false},
		"no version":   {every, "oom_score = 0\n", missing, false},
		"generated":    {every, builtIn, missing, true},
		"version 1":    {every, customised(1, "plugins.cri.containerd"), missing, true},
		"version 2":    {every, customised(2, criV2), missing, true},
		"version 3":    {newest, customised(3, criV3), missing, true},
		"version 4":    {newest, customised(4, criV3), missing, true},
		"CRLF":         {every, strings.ReplaceAll(customised(2, criV2), "\n", "\r\n"), missing, true},
		"from Notepad": {every, "\ufeff" + customised(2, criV2), missing, true},
		"inline":       {every, fmt.Sprintf("version = 2\n[%s]\nruntimes = {runc = {%s, options = {SystemdCgroup = true}}}\n", criV2, runcShim), missing, true},
		"NVIDIA's":     {every, "imports = [\"DIR/conf.d/*.toml\"]\n" + customised(2, criV2), nvidia, true},
	} {
		for _, version := range c.versions {
			t.Run(name+" on "+version, func(t *testing.T) {
				t.Parallel()
				containerd, text := newContainerdAt(t, version), c.text
				if text == builtIn {
					text = strings.Replace(containerd.print("config", "default"), "SystemdCgroup = false", "SystemdCgroup = true", 1)
				}
				text = strings.Replace(text, "DIR", filepath.Dir(containerd.path), 1)
				imported := filepath.Join(filepath.Dir(containerd.path), "conf.d/99-nvidia.toml")
				put(t, containerd.path, text)
				put(t, imported, c.imported)

				lab.Output(t, containerd.setUp())
				cri := containerd.loaded()
				ours := cri.Runtimes["gpu-shared"]
				if ours.Type != "io.containerd.runc.v2" || ours.Path != lab.Built(t, "bin/containerd-shim-gpu-shared-v2") ||
					ours.Options.SystemdCgroup != c.systemd || !slices.Contains(ours.Annotations, "gpu-shared.io/*") {
					t.Errorf("containerd has the handler %+v", ours)
				}
				if old := cri.Runtimes[cri.Default]; cri.Default == "gpu-shared" || old.Type == "" || old.Options.SystemdCgroup != c.systemd {
					t.Errorf("its default runtime is now %q: %+v", cri.Default, old)
				}
				checkContent(t, "in the GPU Operator's file", imported, c.imported)
				once := contentOf(t, containerd.path)
				if strings.Contains(text, "# Ours") {
					lab.CheckHas(t, once, "# Ours", "# as kubeadm says")
				}
				lab.CheckHas(t, lab.Output(t, containerd.setUp()), "up to date")
				checkContent(t, "after a second run", containerd.path, once)

				lab.Output(t, containerd.setUp("--default-runtime"))
				if got := containerd.loaded().Default; got != "gpu-shared" {
					t.Errorf("its default runtime is %q", got)
				}
				lab.Output(t, containerd.setUp("--undo"))
				checkContent(t, "after the undo", containerd.path, text)
				checkContent(t, "after the undo", filepath.Join(filepath.Dir(imported), "zz-gpu-shared.toml"), missing)
			})
		}
	}
}

func TestSetupFollowsTheOperatorsFileAndLeavesAGeneratedConfigAlone(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	containerd, text := newContainerdAt(t, "1.7"), "# File generated by k3s. DO NOT EDIT. Use config.toml.tmpl instead.\nversion = 2\n"
	put(t, containerd.path, text)
	lab.Fails(t, containerd.setUp(), "another program writes", "nri.enabled")
	checkContent(t, "after the refusal", containerd.path, text)

	folder := filepath.Join(filepath.Dir(containerd.path), "conf.d")
	text += fmt.Sprintf("imports = [%q]\n", folder+"/*.toml")
	put(t, containerd.path, text)
	lab.Output(t, containerd.setUp())
	put(t, folder+"/99-nvidia.toml", strings.ReplaceAll(customised(2, criV2), "runtimes.runc", "runtimes.nvidia")+"["+criV2+"]\ndefault_runtime_name = 'nvidia'\n")
	lab.Output(t, containerd.setUp())
	if cri := containerd.loaded(); cri.Default != "nvidia" || !cri.Runtimes["gpu-shared"].Options.SystemdCgroup {
		t.Errorf("containerd now has %+v", cri)
	}
	checkContent(t, "afterwards", containerd.path, text)
}

func TestAConfigThatContainerdRejectsIsRolledBack(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	containerd, text := newContainerdAt(t, "1.7"), customised(3, criV3)
	put(t, containerd.path, text)
	lab.Fails(t, containerd.setUp(), "does not accept", "is as it was")
	checkContent(t, "after the refusal", containerd.path, text)
}

func TestContainerdWithNoCRIIsLeftAlone(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	containerd, text := newContainerdAt(t, "1.7"), "disabled_plugins = [\"cri\"]\n"
	put(t, containerd.path, text)
	lab.CheckHas(t, lab.Output(t, containerd.setUp()), "nothing to do")
	lab.Fails(t, containerd.setUp("--default-runtime"), "disabled_plugins")
	checkContent(t, "afterwards", containerd.path, text)
}

func TestUndoTakesOnlyOursOutOfAContainerdConfigThatHasChanged(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	containerd := newContainerdAt(t, "1.7")
	put(t, containerd.path, customised(2, criV2))
	lab.Output(t, containerd.setUp("--default-runtime"))
	put(t, containerd.path, contentOf(t, containerd.path)+"# Added later.\n["+criV2+".runtimes.kata]\nruntime_type = \"io.containerd.kata.v2\"\n")

	lab.Output(t, containerd.setUp("--undo"))
	if cri := containerd.loaded(); cri.Default != "runc" || len(cri.Runtimes) != 2 || cri.Runtimes["kata"].Type == "" {
		t.Errorf("containerd now has %+v", cri)
	}
	lab.CheckHas(t, contentOf(t, containerd.path), customised(2, criV2), "# Added later.")
}
