package allocator

import (
	"fmt"
	"reflect"
	"strings"
	"testing"

	core "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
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
		"no runtime class":     {"gpu-shared.io/memory: 1Gi", two, []entry{has("a", "0")}, "u/a [a] 0; the pod's gpu-shared.io annotations are ignored"},
		"valueFrom":            {"", "containers: [{name: a, env: [{name: GPU_SHARED_MEMORY, valueFrom: {}}]}]", []entry{has("a", "0")}, "u/a [a] 0; "},
		"a reference":          {"", "containers: [{name: a, env: [{name: SIZE, value: '3'}, {name: GPU_SHARED_MEMORY, value: '$(SIZE)Gi'}]}]", []entry{has("a", "0")}, "u/a [a] 3Gi; "},
		"an unknown reference": {"", "containers: [{name: a, env: [{name: GPU_SHARED_MEMORY, value: '$(SIZE)'}]}]", []entry{has("a", "0")}, "u/a [a] 0; "},
		"an unknown container": {"gpu-shared.io/containers: c", class + two, []entry{has("a", "0")}, `gpu-shared.io/containers names "c"`},
		"two limits to share":  {"gpu-shared.io/containers: b", class + two, []entry{has("a", "0"), has("b", "1")}, "gpu-shared.io/containers shares one GPU limit"},
		"two resources":        {"", two, []entry{has("a", "0"), has("a", "1")}, `container "a" has limits on both`},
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
		p, err := planFor(pod, "u", test.entries, false)
		got := ""
		for _, alloc := range p.allocations {
			got += fmt.Sprintf("%s %v %v; ", alloc.owner.ID, alloc.devices, alloc.podRequest.Memory)
		}
		if got += strings.Join(p.notes, ""); err != nil {
			got = err.Error()
		}
		if !strings.HasPrefix(got, test.want) || strings.HasSuffix(test.want, "; ") && got != test.want {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}

func cardsWith(free ...share.Bytes) (cards []client.GPUStatus) {
	for i, f := range free {
		cards = append(cards, client.GPUStatus{Index: i, UUID: fmt.Sprint("GPU-", i), Usable: 16 * share.GiB, Free: f * share.GiB})
	}
	return cards
}

func TestPodRequestLowersItsLimitAndNeverRaisesIt(t *testing.T) {
	const memory, quarters = config.MemoryResource, "nvidia.com/gpu"
	settings := config.Config{
		Kubernetes: config.Kubernetes{Offer: config.OfferMemory, Slices: 4, SliceResource: quarters},
		Cards:      map[string]config.Card{"2": {Offer: config.OfferSlices}},
	}
	parse := func(keys string) (r share.Request) {
		for pair := range strings.FieldsSeq(keys) {
			name, value, _ := strings.Cut(pair, "=")
			if err := r.Set(name, value); err != nil {
				t.Fatal(err)
			}
		}
		return r
	}
	for _, test := range []struct {
		resource          string
		units             int
		asks, gets, words string
	}{
		{memory, 4, "", "memory=4Gi", ""},
		{memory, 4, "memory=1Gi compute=10", "memory=1Gi compute=10", ""},
		{memory, 4, "memory=50%", "memory=4Gi", "gets the 4Gi"},
		{memory, 4, "compute=90", "memory=4Gi compute=25", "guaranteed the 25%"},
		{memory, 4, "gpus=2", "memory=2Gi gpus=2", ""},
		{memory, 4, "devices=1", "memory=4Gi devices=GPU-1", ""},
		{memory, 4, "devices=2", "", "only 0 on this node match"},
		{memory, 5, "gpus=2", "", "does not split evenly"},
		{memory, 17, "", "", "the largest here holds 16"},
		{quarters, 2, "", "memory=50% compute=50 devices=GPU-2", ""},
		{quarters, 2, "compute-limit=30", "memory=50% compute=30 compute-limit=30 devices=GPU-2", ""},
	} {
		alloc := deviceAllocation{resource: test.resource, units: make([]string, test.units), podRequest: parse(test.asks)}
		got, notes, err := requestFor(settings, alloc, cardsWith(16, 16, 16))
		if err != nil {
			notes = append(notes, err.Error())
		} else if want := parse("gpus=1 devices=GPU-0,GPU-1 " + test.gets); !reflect.DeepEqual(got, want) {
			t.Errorf("%+v: got %+v", test, got)
		}
		if said := strings.Join(notes, ""); (err != nil) != (test.gets == "") || (said == "") != (test.words == "") || !strings.Contains(said, test.words) {
			t.Errorf("%+v: it said %q", test, said)
		}
	}
}
