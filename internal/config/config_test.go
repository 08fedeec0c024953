package config_test

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/limiter/share"
)

func loadText(t *testing.T, text string) (config.Config, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "config.toml")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	c, err := config.Load(path)
	if want := fmt.Sprintf("%x", sha256.Sum256([]byte(text))); err == nil && (c.Path != path || c.SHA256 != want) {
		t.Errorf("it read %s with digest %s, want %s with %s", c.Path, c.SHA256, path, want)
	}
	c.Path, c.SHA256 = "", ""
	return c, err
}

// Operators have files like this one. It must load in every release.
const everyKey = `placement = "pack"
reserve = "512Mi"
capacity = "96Gi"

[defaults]
memory = "25%"
compute = 10
devices = [0, 2]

[max]
memory = "8Gi"
compute = "50%"
gpus = 2

[watchdog]
action = "report"

[metrics]
address = "127.0.0.1:9835"

[mig]
enable = [1]

[gpu.1]
reserve = 0
`

func TestEveryKeyIsRead(t *testing.T) {
	c, err := loadText(t, everyKey)
	if err != nil {
		t.Fatal(err)
	}
	for name, pair := range map[string][2]any{
		"placement": {c.Pack, true},
		"action":    {c.ReportOnly, true},
		"reserve":   {c.Card.Reserve, &share.Memory{Bytes: 512 * share.MiB}},
		"capacity":  {c.Card.Capacity, &share.Memory{Bytes: 96 * share.GiB}},
		"gpu.1":     {c.Cards["1"].Reserve, &share.Memory{}},
		"defaults":  {c.Defaults, share.Request{Memory: share.Memory{Percent: 25}, Compute: 10, Devices: []string{"0", "2"}}},
		"max":       {c.Max, share.Request{Memory: share.Memory{Bytes: 8 * share.GiB}, Compute: 50, GPUs: 2}},
		"metrics":   {c.MetricsAddress, "127.0.0.1:9835"},
		"mig":       {c.EnableMIG, []string{"1"}},
	} {
		if !reflect.DeepEqual(pair[0], pair[1]) {
			t.Errorf("%s is %+v, want %+v", name, pair[0], pair[1])
		}
	}
}

func TestFileAsEditorsSaveItMeansTheSame(t *testing.T) {
	want, _ := loadText(t, everyKey)
	for name, text := range map[string]string{
		"CRLF":   strings.ReplaceAll(everyKey, "\n", "\r\n"),
		"BOM":    "\ufeff" + everyKey,
		"upper":  strings.ToUpper(everyKey),
		"spaces": strings.NewReplacer(`= "`, `=" `, "\"\n", " \"  \n").Replace(everyKey),
	} {
		if got, err := loadText(t, text); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
	}
}

func TestBadConfigNamesItsCause(t *testing.T) {
	for text, want := range map[string]string{
		"\nplacment = 'pack'":               `line 2: unknown key "placment"`,
		"placement = 'tight'":               `"spread" or "pack"`,
		"[defaults]\nmemory = 4Gi":          "line 2",
		"[defaults]\nmemory = 4096":         "unit",
		"[defaults]\nmem = '4Gi'":           `no key "mem"`,
		"[max]\nisolation = 'mig'":          `no key "isolation"`,
		"[watchdog]\naction = ''":           "watchdog.action",
		"[gpu.first]\nreserve = '1Gi'":      "index or UUID",
		"capacity = '50%'":                  "not a percentage",
		"[metrics]\naddress = '9835'":       "host and a port",
		"[mig]\nenable = true":              "mig.enable",
		"#" + strings.Repeat("long", 1<<19): "1Mi at most",
	} {
		if _, err := loadText(t, text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40q gives %v, want %q", text, err, want)
		}
	}
	if _, err := config.Load(filepath.Join(t.TempDir(), "missing.toml")); err == nil {
		t.Error("a config that was named but is missing was accepted")
	}
}
