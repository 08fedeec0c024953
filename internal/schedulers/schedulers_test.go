package schedulers

import (
	"encoding/json"
	"strings"
	"testing"
)

func TestEachSchedulersLimitBecomesARequest(t *testing.T) {
	for _, c := range []struct {
		scheduler, env string
		cards          int
		want           string // a request, or "error"
	}{
		{"volcano", "VOLCANO_GPU_ALLOCATED=4096", 1, `{"memory":"4Gi"}`},
		{"volcano", "VOLCANO_GPU_ALLOCATED=2", 2, `{"memory":"100%"}`},
		{"hami", "VOLCANO_GPU_ALLOCATED=4096", 1, `{}`},
		{"hami", "CUDA_DEVICE_MEMORY_LIMIT_0=4096m CUDA_DEVICE_MEMORY_LIMIT_1=2048m CUDA_DEVICE_SM_LIMIT=30", 2, `{"compute-limit":"30%","memory":"2Gi"}`},
		{"hami", "CUDA_DEVICE_MEMORY_LIMIT=much", 1, "error"},
		{"hami", "CUDA_DEVICE_MEMORY_LIMIT_0=2048m CUDA_DEVICE_SM_LIMIT=30 GPU_CORE_UTILIZATION_POLICY=disable", 1, `{"memory":"2Gi"}`},
		{"kai", "GPU_PORTION=0.25", 1, `{"memory":"25%"}`},
		{"kai", "GPU_PORTION=NaN", 1, "error"},
		{"alibaba", "ALIYUN_COM_GPU_MEM_CONTAINER=4 ALIYUN_COM_GPU_MEM_DEV=16 ALIYUN_COM_GPU_MEM_IDX=1", 1, `{"devices":"1","memory":"25%"}`},
		{"clearml", "CLEARML_AGENT_GPU_FRACTIONS=0.5,0.25", 2, `{"gpus":"2","memory":"25%"}`},
		{"nvidia", "NVIDIA_GPU_MEMORY_LIMIT=1 NVIDIA_GPU_MEMORY_LIMIT=1024", 1, `{"memory":"1Gi"}`},
	} {
		request, err := Read([]string{c.scheduler}, Container{Env: strings.Fields(c.env), Cards: c.cards})
		got, _ := json.Marshal(request)
		if err != nil {
			got = []byte("error")
		}
		if string(got) != c.want {
			t.Errorf("%s with %s gives %s (%v), want %s", c.scheduler, c.env, got, err, c.want)
		}
	}
}

func TestKAIsRequestAndLimitBecomeAGuaranteeAndALimit(t *testing.T) {
	for given, want := range map[[2]string]string{
		{"2Gi", "8Gi"}: `{"memory":"2Gi","memory-limit":"8Gi"}`, {"2G", ""}: `{"memory":"2000000000B"}`, {"", "512Mi"}: `{"memory":"512Mi"}`,
		{"", ""}: `{}`, {"2Gi", "lots"}: "error", {"50%", ""}: "error",
	} {
		request, err := Read([]string{"kai"}, Container{Name: "main", Annotations: map[string]string{
			"nvidia.com/container.main.gpu-memory.request": given[0], "nvidia.com/container.main.gpu-memory.limit": given[1],
			"nvidia.com/container.other.gpu-memory.request": "1Gi",
		}})
		if got, _ := json.Marshal(request); string(got) != want && err == nil || (err != nil) != (want == "error") {
			t.Errorf("%q gives %s (%v), want %s", given, got, err, want)
		}
	}
}
