package share_test

import (
	"encoding/json"
	"reflect"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/share"
)

func size(b share.Bytes) share.Request { return share.Request{Memory: share.Memory{Bytes: b}} }

func TestValuesAsPeopleTypeThem(t *testing.T) {
	for _, c := range []struct {
		key    string
		values []string
		want   share.Request
	}{
		{"memory", []string{"16Gi", "16G", "16384Mi", "16gb", "16 GiB", " 16Gi\r\n", `"16Gi"`, "16.0G", "17179869184B"}, size(16 * share.GiB)},
		{"memory", []string{"1.5 GB", "1536m"}, size(1536 * share.MiB)},
		{"memory", []string{".5g", "512M", "524288k"}, size(512 * share.MiB)},
		{"memory", []string{"12.5%", "12.5 %"}, share.Request{Memory: share.Memory{Percent: 12.5}}},
		{"compute", []string{"30", "30%", "30.0 %"}, share.Request{Compute: 30}},
		{"compute-limit", []string{"1%"}, share.Request{ComputeLimit: 1}},
		{"gpus", []string{"2", "02 "}, share.Request{GPUs: 2}},
		{"devices", []string{"0,2", "0, 02,", "0,2,0"}, share.Request{Devices: []string{"0", "2"}}},
		{"devices", []string{"gpu-AB12", "GPU-ab12"}, share.Request{Devices: []string{"GPU-ab12"}}},
		{"devices", []string{"ALL"}, share.Request{Devices: []string{"all"}}},
		{"isolation", []string{"MIG"}, share.Request{Isolation: share.IsolationMIG}},
		{"on-overrun", []string{"Kill_Container"}, share.Request{OnOverrun: share.KillContainer}},
		{"containers", []string{"train, eval"}, share.Request{Containers: []string{"train", "eval"}}},
	} {
		for _, value := range c.values {
			var got share.Request
			if err := got.Set(c.key, value); err != nil || !reflect.DeepEqual(got, c.want) {
				t.Errorf("%s=%q gives %+v, %v; want %+v", c.key, value, got, err, c.want)
			}
		}
	}
}

func TestBadValuesNameTheirCause(t *testing.T) {
	for _, c := range [][3]string{
		{"memory", "", "empty"},
		{"memory", " \r\n", "empty"},
		{"memory", "0", "unit"},
		{"memory", "4096", "4096Mi"},
		{"memory", "0Gi", "too small"},
		{"memory", "-1", "not a size"},
		{"memory", "1e30", "not a size"},
		{"memory", "1,5Gi", "comma"},
		{"memory", "99999999999999999999Gi", "large"},
		{"memory", "101%", "range"},
		{"memory", "0%", "range"},
		{"memory", strings.Repeat("1", 1<<20), "4096"},
		{"compute", "0.3", "30%"},
		{"compute", "1", "ambiguous"},
		{"compute", "0", "range"},
		{"compute", "NaN", "not a percentage"},
		{"gpus", "0", "1 to 16"},
		{"gpus", "17", "1 to 16"},
		{"devices", "0,,1", "index, UUID or model"},
		{"devices", "0,all", "index, UUID or model"},
		{"isolation", "hard", "auto, mig, soft"},
		{"containers", "a b", "name"},
		{"mem", "4Gi", "memory"},
	} {
		var r share.Request
		if err := r.Set(c[0], c[1]); err == nil || !strings.Contains(err.Error(), c[2]) || !r.IsZero() {
			t.Errorf("%s=%.20q gives %+v, %v; want an error with %q", c[0], c[1], r, err, c[2])
		}
	}
}

func TestAnnotationBeatsVariable(t *testing.T) {
	got, err := share.Parse(
		map[string]string{"gpu-shared.io/memory": "2Gi", "other.io/memory": "x"},
		[]string{"GPU_SHARED_MEMORY=4Gi", "GPU_SHARED_COMPUTE_LIMIT=bad", "GPU_SHARED_COMPUTE_LIMIT=50"},
	)
	want := size(2 * share.GiB)
	want.ComputeLimit = 50
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v; want %+v", got, err, want)
	}
}

func TestSlipInANameIsAnError(t *testing.T) {
	for name, meant := range map[string]string{
		"GPU_SHARED_MEM": "MEMORY", "GPU_SHARED_MEMROY": "MEMORY", "gpu_shared_memory": "MEMORY", "GPUSHARED_MEMORY": "MEMORY",
		"GPU_SHARE_MEMORY": "MEMORY", "GPU_SHARED_MEMORY_LIMT": "MEMORY_LIMIT", "GPU_SHARED_VRAM": "MEMORY",
		"GPU_SHARED_MEMORY ": "MEMORY", //nolint:gocritic // as from `GPU_SHARED_MEMORY =4Gi`
		"GPU_SHARED_GPU":     "GPUS", "GPU_SHARED_DEVICE": "DEVICES", "GPU_SHARED_COMPUTE-LIMIT": "COMPUTE_LIMIT",
	} {
		if _, err := share.Parse(nil, []string{name + "=4Gi"}); err == nil || !strings.Contains(err.Error(), "GPU_SHARED_"+meant+"?") {
			t.Errorf("%q gives %v; want a hint of %s", name, err, meant)
		}
	}
	for _, name := range []string{"gpu-shared.io/mem", "gpu-shared.io/Memory", "GPU-SHARED.IO/memory", "gpu-shared/memory", "gpushared.io/memory"} {
		if _, err := share.Parse(map[string]string{name: "4Gi"}, nil); err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("the annotation %q gives %v", name, err)
		}
	}
}

func TestOtherVariablesAreNoRequest(t *testing.T) {
	for _, name := range []string{
		"GPU_SHARED_METRICS_PORT", "GPU_SHARED_MEMORY_SERVICE_HOST", "GPU_SHARED_PORT", "GPU_SHARED_METRICS_PORT_9835_TCP_ADDR",
		"GPU_SHARED_SERVICE_PORT_HTTP", "GPU_SHARED_CONFIG", "GPU_SHARED_STATE_DIR", "GPU_SHARED_DRIVER_ROOT", "GPU_SHARED_VERSION",
		"GPU_MEMORY", "SHARED_MEMORY", "CPU_SHARED_MEMORY", "PATH",
	} {
		if r, err := share.Parse(nil, []string{name + "=1"}); err != nil || !r.IsZero() {
			t.Errorf("%s gives %+v, %v", name, r, err)
		}
	}
}

func TestPrintedSizeIsNeverMoreThanTheSize(t *testing.T) {
	for b := share.MiB; b < 200*share.GiB; b += b/7 + 1 {
		back, err := share.ParseMemory(b.String())
		if err != nil || back.Bytes > b || back.Bytes < b-b/90 {
			t.Errorf("%d prints as %v, which is %d (%v)", b, b, back.Bytes, err)
		}
	}
}

// What parses must ask for something, and mean the same to the daemon; what does not must print safely.
func FuzzParse(f *testing.F) {
	for _, seed := range [][2]string{
		{"memory", "4Gi"},
		{"memory", "0.1g"},
		{"memory", "33.3%"},
		{"compute", "30"},
		{"gpus", "2"},
		{"devices", "0,GPU-a"},
		{"isolation", "soft"},
		{"containers", "a,b"},
		{"\x1b[2J", "\x1b[2J"},
		{"devices", "\x1b"},
	} {
		f.Add(seed[0], seed[1])
	}
	f.Fuzz(func(t *testing.T, key, value string) {
		r, err := share.Parse(map[string]string{"gpu-shared.io/" + key: value}, []string{key + "=" + value})
		if err != nil {
			if strings.ContainsFunc(err.Error(), func(r rune) bool { return r < ' ' }) {
				t.Fatalf("the message holds a control character: %q", err)
			}
			return
		}
		var back share.Request
		data, err := json.Marshal(r)
		if err == nil {
			err = json.Unmarshal(data, &back)
		}
		if r.IsZero() || err != nil || !reflect.DeepEqual(r, back) {
			t.Fatalf("%+v went as %s and came back as %+v (%v)", r, data, back, err)
		}
	})
}
