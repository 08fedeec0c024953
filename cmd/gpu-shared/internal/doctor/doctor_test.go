package doctor

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"gpu-shared.io/gpu-shared/cmd/gpu-shared/internal/setup"
	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// expect matches all the findings, each written as a line "RESULT DETAIL => FIX".
func (v *visit) expect(t *testing.T, pattern string) {
	t.Helper()
	got := ""
	for _, f := range v.findings {
		got += fmt.Sprintf("%s %s => %s\n", f.Result, f.Detail, f.Fix)
	}
	if !regexp.MustCompile(`^` + pattern + `\n?$`).MatchString(got) {
		t.Errorf("found\n%swant %s", got, pattern)
	}
}

func TestEachFaultOfACardHasItsFix(t *testing.T) {
	desktop := []client.Process{{Command: "Xorg"}}
	for want, g := range map[string]client.GPUStatus{
		`ok GPU 1 has 2Gi free of 8Gi => `:                               {Healthy: true, Free: 2 * share.GiB, Usable: 8 * share.GiB, Unlisted: share.GiB - 1},
		`fail .*lost => .*dmesg.*--gpu-reset -i 1.*`:                     {Problem: "unhealthy: lost"},
		`fail .*it needs a reset => reboot`:                              {Problem: "it needs a reset; reboot"},
		`warn .*no samples \(no figures\).* => .*nvidia-smi.*`:           {Healthy: true, Unwatched: "no figures"},
		`warn .*EXCLUSIVE_PROCESS.* => .*nvidia-smi -i 1 -c DEFAULT.*`:   {Healthy: true, Exclusive: true, Problem: "it is in use"},
		`warn .*3Gi is in use .* no process.* => .*fuser.*`:              {Healthy: true, Unlisted: 3 * share.GiB},
		`warn .*Xorg.* => .*reserve = "2Gi".*\nwarn .*EXCLUSIVE.* => .*`: {Healthy: true, Exclusive: true, Outsiders: desktop, Others: 600 * share.MiB},
	} {
		g.Index, g.Total = 1, 8*share.GiB
		v := &visit{config: &config.Config{}, status: &client.Status{GPUs: []client.GPUStatus{g}}}
		v.checkCards(t.Context())
		v.expect(t, want)
	}

	v := &visit{
		config: &config.Config{Cards: map[string]config.Card{"GPU-a": {Reserve: &share.Memory{}}, "7": {}}},
		status: &client.Status{GPUs: []client.GPUStatus{{UUID: "GPU-ab", Healthy: true, Total: 1, Outsiders: desktop}}},
	}
	v.checkCards(t.Context())
	v.expect(t, `ok .*\nwarn \[gpu.7\] .* matches no GPU.*`)
}

func TestDaemonsConfigIsComparedWithTheFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "config.toml")
	load := func(text string) (config.Config, error) {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		return config.Load(path)
	}
	old, _ := load("reserve = 0")
	read := client.ConfigFile{Path: old.Path, SHA256: old.SHA256}
	for text, want := range map[string]string{
		"reserve = 0":     ``,
		"reserve = '1Gi'": `warn it has an older config.* => .*systemctl restart.*`,
		"reserve = 1Gi":   `warn .*no longer loads => correct the file first.*`,
	} {
		v := new(visit)
		if c, err := load(text); err == nil {
			v.config = &c
		}
		v.checkDaemonsConfig(read)
		v.expect(t, want)
	}
	_, _ = load("reserve = 0")
	v := &visit{config: &config.Config{Path: "/other.toml"}}
	v.checkDaemonsConfig(read)
	v.expect(t, `warn .*doctor checked /other.toml => .*`)
}

func TestRequestInALabelIsFoundHoweverItIsSpelt(t *testing.T) {
	const found = `warn container "web" .*never passes labels.* => .*GPU_SHARED_MEMORY=4Gi.*environment:.*`
	for label, want := range map[string]string{
		"gpu-shared.io/memory": found, "GPU_SHARED_MEMORY": found, "gpu-shared.memory": found, "gpu_shared_memory": found,
		"com.docker.compose.project": `ok no container.*`, "gpu": `ok no container.*`,
	} {
		v := new(visit)
		v.judgeLabels([]setup.DockerContainer{{Names: []string{"/web"}, Labels: map[string]string{label: "4Gi"}}})
		v.expect(t, want)
	}
}
