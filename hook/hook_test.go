package hook

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/share"
)

func TestPrestartBooksEveryCardOrRefuses(t *testing.T) {
	for words, r := range map[string]share.Request{
		"compute":    {ComputeLimit: 50},
		"MIG":        {Isolation: share.IsolationMIG},
		"asks for 1": {GPUs: 1},
	} {
		if _, err := bareRequest(r, 2); err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("%+v gives %v", r, err)
		}
	}
	if r, err := bareRequest(share.Request{}, 2); err != nil || r.GPUs != 2 || r.Isolation != share.IsolationSoft {
		t.Errorf("two cards give %+v, %v", r, err)
	}
}

func TestPrecreatePassesARefusalOnToTheRuntime(t *testing.T) {
	t.Setenv(layout.StateDirVariable, t.TempDir())
	run := func(spec string) []byte {
		var out bytes.Buffer
		if err := Run(t.Context(), layout.HookProgram, []string{"precreate"}, strings.NewReader(spec), &out); err != nil {
			t.Fatal(err)
		}
		return out.Bytes()
	}
	if plain := `{"process": {}, "linux": {}, "new": 1}`; string(run(plain)) != plain {
		t.Error("a spec with no request was changed")
	}
	var spec specs.Spec
	if err := json.Unmarshal(run(`{"process": {"env": ["GPU_SHARED_MEMORY=4096"]}, "linux": {}}`), &spec); err != nil {
		t.Fatal(err)
	}
	if err := Run(t.Context(), layout.HookProgram, spec.Hooks.CreateRuntime[0].Args[1:], nil, nil); err == nil || !strings.Contains(err.Error(), "4096") {
		t.Errorf("the added hook gives %v", err)
	}
}

func TestPoststopNeverFails(t *testing.T) {
	t.Setenv(layout.StateDirVariable, t.TempDir())
	if err := Run(t.Context(), layout.HookProgram, []string{"release", "id"}, strings.NewReader("no state"), nil); err != nil {
		t.Error(err)
	}
}
