package config

import (
	"encoding/json"
	"reflect"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/share"
)

// The daemon of commit 95c7a4e starts with this file.
func TestConfigOfQuotasBorrowingAndParkingIsReadWhole(t *testing.T) {
	got, err := Load("testdata/95c7a4e/config.toml")
	if err != nil {
		t.Fatal(err)
	}
	request := func(r share.Request) (keys map[string]string) {
		text, _ := json.Marshal(r)
		if err := json.Unmarshal(text, &keys); err != nil {
			t.Fatal(err)
		}
		return keys
	}
	for name, setting := range map[string]struct{ got, want any }{
		"placement": {got.SpreadPods && !got.Pack, true},
		"defaults": {request(got.Defaults), map[string]string{
			"memory": "2Gi", "memory-limit": "50%", "priority": "low", "wait": "30m0s", "park-after": "5m0s",
		}},
		"max": {request(got.Max), map[string]string{"memory-limit": "12Gi", "priority": "normal"}},
		"quota": {got.QuotaOf("bob"), Quota{
			Memory: &share.Memory{Percent: 50}, MemoryLimit: &share.Memory{Bytes: 24 * share.GiB},
			Compute: new(share.Percent(150)), Shares: new(4),
		}},
		"quota.user.alice":            {got.QuotaOf("alice"), Quota{Compute: new(share.Percent(200)), Shares: new(0)}},
		"outsiders":                   {got.Outsiders, Outsiders{Report: true, Kill: true, Allow: []string{"root", "gdm"}}},
		"parking.host-memory":         {got.ParkingMemory, 64 * share.GiB},
		"kubernetes.offer":            {got.Kubernetes.Offer, OfferDRA},
		"kubernetes.priority-classes": {got.Kubernetes.Priorities, map[string]share.Priority{"inference": "high", "batch": "low"}},
	} {
		if !reflect.DeepEqual(setting.got, setting.want) {
			t.Errorf("%s is %+v, want %+v", name, setting.got, setting.want)
		}
	}
}
