package dra

import (
	"reflect"
	"strings"
	"testing"

	resourceapi "k8s.io/api/resource/v1"
	"sigs.k8s.io/yaml"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// claimOf fills in what the scheduler would, for requests, results and configs that are written short.
func claimOf(t *testing.T, requests, results, configs string) *resourceapi.ResourceClaim {
	t.Helper()
	claim := new(resourceapi.ResourceClaim)
	if err := yaml.UnmarshalStrict([]byte("{metadata: {uid: u, namespace: ns, name: c}, spec: {devices: {requests: ["+requests+"]}},"+
		"status: {allocation: {devices: {results: ["+results+"], config: ["+configs+"]}}}}"), claim); err != nil {
		t.Fatal(err)
	}
	return claim
}

func result(request, device, consumed string) string {
	return "{driver: gpu-shared.io, request: " + request + ", device: " + device + ", consumedCapacity: {" + consumed + "}},"
}

func parameters(source, values string) string {
	return "{source: " + source + ", opaque: {driver: gpu-shared.io, parameters: {" + values + "}}},"
}

func TestClaimBecomesWhatTheSchedulerBooked(t *testing.T) {
	status := client.Status{GPUs: []client.GPUStatus{card(0), card(1), migCard(2)}}
	one := result("a", "gpu-0", "memory: 4Gi, compute: 0")
	onePart := []share.GPU{{UUID: "GPU-0", Cap: 4 * share.GiB}}
	for name, test := range map[string]struct {
		results, configs string
		parts            []share.GPU
		request          share.Request
	}{
		"two cards": {
			results: one + result("a", "gpu-1", "memory: 2Gi, compute: 12500m"),
			parts:   []share.GPU{onePart[0], {UUID: "GPU-1", Cap: 2 * share.GiB, Compute: 12.5}},
		},
		"two requests on one card": {
			results: result("a", "gpu-0", "memory: 1Gi, compute: 10") + result("b", "gpu-0", "memory: 2Gi, compute: 20"),
			parts:   []share.GPU{{UUID: "GPU-0", Cap: 3 * share.GiB, Compute: 30}},
		},
		"a whole card": {results: result("a", "gpu-1", ""), parts: []share.GPU{{UUID: "GPU-1", Cap: 16 * share.GiB}}},
		"a partition": {
			results: result("a", "gpu-2-2g-12gb-2", ""),
			parts:   []share.GPU{{UUID: "GPU-2", Partition: share.Partition{Profile: "2g.12gb", Start: 2}}},
		},
		"another driver's too": {
			results: one + "{driver: nic.example, request: b, device: gpu-1}",
			configs: "{source: FromClaim, opaque: {driver: nic.example, parameters: {mtu: 9000}}}", parts: onePart,
		},
		"the claim beats its class": {
			results: one, parts: onePart, request: share.Request{ComputeLimit: 50, OnOverrun: share.KillContainer},
			configs: parameters("FromClass", "compute-limit: 20%, on-overrun: Kill_Container") +
				parameters("FromClaim", "compute-limit: 50") + parameters("FromClaim", "compute-limit: ' 50 % '"),
		},
	} {
		ask, err := askOf(claimOf(t, "", test.results, test.configs), status, byDRA())
		want := client.Ask{Owner: share.Owner{Kind: share.KindClaim, ID: "u", Name: "ns/c"}, Namespace: "ns", Exact: test.parts, Request: test.request}
		if err != nil || !reflect.DeepEqual(ask, want) {
			t.Errorf("%s: got %+v, %v; want %+v", name, ask, err, want)
		}
	}
}

func TestBadClaimIsRefusedWithItsFix(t *testing.T) {
	status := client.Status{GPUs: []client.GPUStatus{card(0), card(1), migCard(2), card(3), card(4)}}
	settings := byDRA()
	settings.Max.GPUs = 2
	settings.Cards = map[string]config.Card{"4": {Offer: config.OfferMemory}}
	on := func(request, device string) string { return result(request, device, "memory: 1Mi") }
	asking := func(amounts string) string { return "{name: a, exactly: {capacity: {requests: {" + amounts + "}}}}" }
	one := on("a", "gpu-0")
	for _, test := range []struct{ requests, results, configs, words string }{
		{asking("memory: 4096"), one, "", "512Mi"},
		{asking("memory: 0"), one, "", "512Mi"},
		{asking("memory: -1Gi"), one, "", "512Mi"},
		{asking("compute: 0.3"), one, "", "write 30"},
		{asking("compute: -5"), one, "", "write 30"},
		{"{name: a, firstAvailable: [{name: x}, {name: z, capacity: {requests: {memory: 4m}}}]}", on("a/z", "gpu-0"), "", "512Mi"},
		{"", one + one, "", "distinctAttribute"},
		{"", one + on("b", "gpu-2-1g-6gb-0"), "", "soft.gpu-shared.io"},
		{"", one + on("a", "gpu-1") + on("a", "gpu-3"), "", "max.gpus"},
		{"", on("a", "gpu-4"), "", "does not offer"},
		{"", on("a", "gpu-2"), "", "does not offer"},
		{"", on("a", "padding-cards-0"), "", "does not offer"},
		{"", "{driver: gpu-shared.io, request: a, device: gpu-0, adminAccess: true}", "", "adminAccess"},
		{"", "", "", "no device"},
		{"", one, parameters("FromClaim", "computeLimit: 50"), "memory-limit, compute-limit, on-overrun, priority, park-after"},
		{"", one, parameters("FromClaim", "memory: 8Gi"), "capacity.requests"},
		{"", one, parameters("FromClaim", "compute-limit: 0.5"), "ambiguous"},
		{"", one, parameters("FromClass", "on-overrun: null"), "empty"},
		{"", one, parameters("FromClaim", "compute-limit: 50") + parameters("FromClaim", "compute-limit: 60"), "disagree"},
	} {
		if _, err := askOf(claimOf(t, test.requests, test.results, test.configs), status, settings); err == nil || !strings.Contains(err.Error(), test.words) {
			t.Errorf("%+v: got %v", test, err)
		}
	}
}
