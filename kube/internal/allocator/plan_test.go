package allocator

import (
	"fmt"
	"strings"
	"testing"

	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"sigs.k8s.io/yaml"

	"gpu-shared.io/gpu-shared/internal/config"
)

func TestPlanGivesEachSetOfUnitsOneShare(t *testing.T) {
	const class, two = "runtimeClassName: gpu-shared, ", "containers: [{name: a}, {name: b}]"
	has := func(container string, units ...string) entry {
		return entry{podUID: "u", container: container, resource: config.MemoryResource, units: units, device: container}
	}
	for name, test := range map[string]struct {
		annotations, spec string
		entries           []entry
		want              string // each allocation's owner, devices and memory; or words of the error or note
	}{
		"a limit each":         {"", two, []entry{has("a", "0"), has("b", "1")}, "u/a [a] 0; u/b [b] 0; "},
		"an init container":    {"", "initContainers: [{name: i}], " + two, []entry{has("a", "0"), has("i", "0")}, "u/a [i a] 0; "},
		"another pod's units":  {"", two, []entry{{podUID: "v", container: "a", device: "x"}, has("b", "1")}, "u/b [b] 0; "},
		"an annotation":        {"gpu-shared.io/memory: 1Gi", class + two, []entry{has("a", "0")}, "u/a [a] 1Gi; "},
		"a variable":           {"", "containers: [{name: a, env: [{name: GPU_SHARED_MEMORY, value: 2Gi}]}]", []entry{has("a", "0")}, "u/a [a] 2Gi; "},
		"one limit for two":    {"gpu-shared.io/containers: b", class + two, []entry{has("a", "0")}, "u [a] 0; "},
		"no runtime class":     {"gpu-shared.io/memory: 1Gi", two, []entry{has("a", "0")}, "u/a [a] 1Gi; "},
		"a list and no class":  {"gpu-shared.io/containers: b", two, []entry{has("a", "0")}, "u/a [a] 0; gpu-shared.io/containers is ignored"},
		"an uneven split":      {"gpu-shared.io/gpus: '2'", two, []entry{has("a", "0")}, "the limit `gpu-shared.io/memory-gib: 1` of container \"a\" does not split"},
		"valueFrom":            {"", "containers: [{name: a, env: [{name: GPU_SHARED_MEMORY, valueFrom: {}}]}]", []entry{has("a", "0")}, "u/a [a] 0; "},
		"a reference":          {"", "containers: [{name: a, env: [{name: SIZE, value: '3'}, {name: GPU_SHARED_MEMORY, value: '$(SIZE)Gi'}]}]", []entry{has("a", "0")}, "u/a [a] 3Gi; "},
		"an unknown reference": {"", "containers: [{name: a, env: [{name: GPU_SHARED_MEMORY, value: '$(SIZE)'}]}]", []entry{has("a", "0")}, "u/a [a] 0; "},
		"an unknown container": {"gpu-shared.io/containers: c", class + two, []entry{has("a", "0")}, `gpu-shared.io/containers names "c"`},
		"two limits to share":  {"gpu-shared.io/containers: b", class + two, []entry{has("a", "0"), has("b", "1")}, "gpu-shared.io/containers shares one GPU limit"},
		"two resources":        {"", two, []entry{has("a", "0"), {podUID: "u", container: "a", resource: "nvidia.com/gpu", units: []string{"0"}, device: "x"}}, `container "a" has limits on both`},
		"variables that differ": {
			"", "initContainers: [{name: i, env: [{name: GPU_SHARED_MEMORY, value: 2Gi}]}], " + two,
			[]entry{has("a", "0"), has("i", "0")},
			`containers "i" and "a" run one after the other`,
		},
	} {
		pod := new(core.Pod)
		if err := yaml.UnmarshalStrict(fmt.Appendf(nil, "{metadata: {annotations: {%s}}, spec: {%s}}", test.annotations, test.spec), pod); err != nil {
			t.Fatal(err)
		}
		for _, list := range [][]core.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
			for i, c := range list {
				list[i].Resources.Limits = core.ResourceList{}
				for _, e := range test.entries {
					if e.podUID == "u" && e.container == c.Name {
						list[i].Resources.Limits[core.ResourceName(e.resource)] = *resource.NewQuantity(int64(len(e.units)), resource.DecimalSI)
					}
				}
			}
		}
		p, err := planFor(pod, "u", test.entries, false)
		got := ""
		for _, alloc := range p.allocations {
			got += fmt.Sprintf("%s %v %v; ", alloc.owner.ID, alloc.devices, alloc.Request.Memory)
		}
		if got += strings.Join(p.notes, ""); err != nil {
			got = err.Error()
		}
		if !strings.HasPrefix(got, test.want) || strings.HasSuffix(test.want, "; ") && got != test.want {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}
