package config_test

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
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

func TestSeveralMistakesAreReportedAtOnceWithoutTheirEchoes(t *testing.T) {
	_, err := loadText(t, `[quota]
shares = -1
[outsiders]
action = "warn"
[parking]
host-memory = "5%"
[kubernetes]
offer = "slice"
slices = 4`)
	want := `quota.shares: "-1": write a whole number, or "unlimited"
outsiders.action: "warn": write "ignore", "report" or "kill"
kubernetes.offer: "slice": write "memory-gib", "slices", "dra" or "none"
parking.host-memory: write a size like 64Gi, not a percentage`
	if err == nil || !strings.HasSuffix(err.Error(), "config.toml: "+want) {
		t.Errorf("got %v, want %s", err, want)
	}
}

func TestOneSettingWrittenTwiceIsAnError(t *testing.T) {
	for text, want := range map[string]string{
		"[watchdog]\naction = 'kill'\n[Watchdog]\naction = 'report'": `"Watchdog" and "watchdog"`,
		"reserve = '1Gi'\nReserve = '2Gi'":                           `"Reserve" and "reserve"`,
		"[max]\nmemory = '1Gi'\nMEMORY = '2Gi'":                      `"max.MEMORY" and "max.memory"`,
		"gpu.0 = {offer = 'dra', Offer = 'none'}":                    `"gpu.0.Offer" and "gpu.0.offer"`,
		"[gpu.0]\n[GPU.1]":                                           `"GPU" and "gpu"`,
		"[gpu.GPU-ab]\n[gpu.gpu-AB]":                                 "differ only by case",
		"[gpu.0]\n[gpu.00]":                                          "[gpu.0] and [gpu.00] name the same GPU",
		"[gpu.1]\n[gpu.' 1']":                                        "name the same GPU",
		"[gpu.GPU-ab]\n[gpu.GPU-ab12]":                               "name the same GPU",
		"reserve = '1Gi'\nreserve = '2Gi'":                           "line 2: key reserve is already defined; remove one",
	} {
		if _, err := loadText(t, text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gives %v, want %q", text, err, want)
		}
	}
	if c, err := loadText(t, "[gpu.1]\n[gpu.10]\n[gpu.GPU-1a]\n[gpu.GPU-1b]"); err != nil || len(c.Cards) != 4 {
		t.Errorf("four cards give %v, %v", c.Cards, err)
	}
}

func TestReserveOfZeroInAnyUnitIsNone(t *testing.T) {
	for _, zero := range []string{"0", "0.0", `"0"`, `"0Mi"`, `"0%"`, `" 0 GB "`, `"0.00gi"`, `"0B"`} {
		c, err := loadText(t, "reserve = '1Gi'\n[gpu.0]\nreserve = "+zero)
		if got := c.Cards["0"].Reserve; err != nil || got == nil || *got != (share.Memory{}) {
			t.Errorf("reserve = %s gives %v, %v", zero, got, err)
		}
	}
	if c, err := loadText(t, "reserve = '0.5Gi'"); err != nil || c.Card.Reserve.Bytes != 512*share.MiB {
		t.Errorf("half a GiB gives %v, %v", c.Card.Reserve, err)
	}
}

func TestMistypedLineGivesItsCauseAndFixWithNoGoType(t *testing.T) {
	goType := regexp.MustCompile(`struct|interface|map\[|config\.[a-z]+File|\bstring\b|int64|toml: [a-z]+ decode`)
	for text, want := range map[string]string{
		"\nplacement = “pack”":         "line 2: the curly quote “ is not a quote in TOML; type a straight",
		"reserve = \"1Gi”":             "curly quote ”",
		"reserve\u00a0= '1Gi'":         "U+00A0",
		"[metrics]\naddress = 9835":    `like address = "127.0.0.1:9835"`,
		"[metrics]\naddress = true":    "host and a port",
		"placement = 1":                `"spread" or "pack"`,
		"[watchdog]\naction = false":   `"kill" or "report"`,
		"[kubernetes]\noffer = 4":      `"memory-gib"`,
		"[reserve]\nmemory = '1Gi'":    "a table",
		"watchdog = 'kill'":            `line 1: "watchdog = 'kill'" has the wrong form`,
		"defaults = ['4Gi']":           "wrong form",
		"[gpu]\nreserve = '1Gi'":       "[gpu.0]",
		"[[gpu]]\nreserve = '1Gi'":     "wrong form",
		"[[metrics]]\naddress = ':80'": "wrong form",
	} {
		if _, err := loadText(t, text); err == nil || !strings.Contains(err.Error(), want) || goType.MatchString(err.Error()) {
			t.Errorf("%q gives %v, want %q", text, err, want)
		}
	}
}

func TestCardsOwnOfferBeatsTheNodes(t *testing.T) {
	c, err := loadText(t, "[kubernetes]\noffer = 'dra'\nslices = 4\n[gpu.1]\noffer = 'slices'\n[gpu.GPU-ab]\noffer = 'none'")
	if err != nil {
		t.Fatal(err)
	}
	got := []config.Offer{c.OfferOf(0, "GPU-00"), c.OfferOf(1, "GPU-11"), c.OfferOf(2, "GPU-abcd")}
	if want := []config.Offer{config.OfferDRA, config.OfferSlices, config.OfferNone}; !reflect.DeepEqual(got, want) {
		t.Errorf("the cards are offered as %v, want %v", got, want)
	}
	if want := map[string]config.Offer{"nvidia.com/gpu": config.OfferSlices}; !reflect.DeepEqual(c.Resources(), want) {
		t.Errorf("the device plugin gets %v, want %v", c.Resources(), want)
	}
}
