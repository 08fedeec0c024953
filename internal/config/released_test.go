package config

import (
	"encoding/json"
	"reflect"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/share"
)

func TestReleasedConfigOpensWhole(t *testing.T) {
	got, err := Load("testdata/released.toml")
	if err != nil {
		t.Fatal(err)
	}
	request := func(text string) (r share.Request) {
		if err := json.Unmarshal([]byte(text), &r); err != nil {
			t.Fatal(err)
		}
		return r
	}
	size := func(text string) *share.Memory {
		m, err := share.ParseMemory(text)
		if err != nil {
			t.Fatal(err)
		}
		return &m
	}
	want := Config{
		Pack: true, ReportOnly: true, MetricsAddress: "127.0.0.1:9835", EnableMIG: []string{"2", "3"},
		Defaults: request(`{"memory": "4Gi", "compute": "20%", "compute-limit": "60%", "gpus": "1", "devices": "0,1",
			"isolation": "soft", "on-overrun": "kill-container"}`),
		Max:  request(`{"memory": "50%", "compute": "80%", "gpus": "2"}`),
		Card: Card{Reserve: size("512Mi"), Capacity: size("96Gi")},
		Cards: map[string]Card{
			"0": {Reserve: size("10%"), Capacity: size("24Gi"), Offer: "memory-gib"},
			"GPU-2054568a-5915-a789-46f7-312a9b0de423": {Reserve: new(share.Memory), Offer: "dra"},
		},
		Kubernetes: Kubernetes{Offer: "slices", Slices: 4, SliceResource: "example.com/gpu"},
		Schedulers: []string{"volcano", "kai"},
	}
	// Fields that came later are left zero above, and are not compared.
	for field, value := range reflect.ValueOf(want).Fields() {
		if read := reflect.ValueOf(got).FieldByIndex(field.Index); !value.IsZero() && !reflect.DeepEqual(read.Interface(), value.Interface()) {
			t.Errorf("%s is %+v, want %+v", field.Name, read, value)
		}
	}
}
