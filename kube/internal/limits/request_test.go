package limits

import (
	"fmt"
	"reflect"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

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
		Cards:      map[string]config.Card{"2": {Offer: config.OfferSlices}, "3": {Offer: config.OfferSlices}},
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
		{memory, 4, "devices=2", "", "only 0 match"},
		{memory, 17, "", "", "the largest here holds 16"},
		{quarters, 2, "", "memory=25% compute=25 gpus=2 devices=GPU-2,GPU-3", ""},
		{quarters, 4, "", "memory=50% compute=50 gpus=2 devices=GPU-2,GPU-3", "sees 2, with 2 slices on each"},
		{quarters, 3, "", "memory=75% compute=75 devices=GPU-2,GPU-3", "sees 1, with 3 slices on each"},
		{quarters, 2, "gpus=1 compute-limit=30", "memory=50% compute=30 compute-limit=30 devices=GPU-2,GPU-3", ""},
	} {
		limit := Limit{Resource: test.resource, Count: test.units, Request: parse(test.asks)}
		got, notes, err := limit.On(settings, cardsWith(16, 16, 16, 16))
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
