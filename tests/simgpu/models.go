package simgpu

// #include "state.h"
import "C"

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// MiB is the unit in which the models are sized.
const MiB = 1 << 20

// A model is one kind of card. Sizes are in MiB.
type model struct {
	name                        string
	total, reserved, context    uint64
	sms, ccMajor, ccMinor       uint32
	pciDevice, arch, brand      uint32
	profiles                    []profile
	switchesLive, startsWithMIG bool
}

// A profile is one shape of GPU instance. Its kind is NVML's enum value, which is not its id.
type profile struct {
	name                         string
	kind, id                     uint32
	slices, size, count, sms, mb uint32
	starts                       []uint32
}

// NVML's architectures and brands.
const (
	pascal, turing, ampere, hopper    = 4, 6, 7, 9
	tesla, geforce, quadroRTX, nvidia = 2, 5, 12, 14
)

// sevenSlices returns the profiles of an A100 or H100, given the sizes of an eighth, a quarter, a
// half and the whole of its memory, and the SMs of 1, 2, 3, 4 and 7 slices.
func sevenSlices(gb uint32, mb [4]uint32, oneDouble uint32, sms [5]uint32) []profile {
	name := func(slices, size uint32) string { return fmt.Sprintf("%dg.%dgb", slices, gb*size/8) }
	each := []uint32{0, 1, 2, 3, 4, 5, 6}
	return []profile{
		{name(1, 1), 0, 19, 1, 1, 7, sms[0], mb[0], each},
		{name(1, 1) + "+me", 7, 20, 1, 1, 1, sms[0], mb[0], each},
		{name(1, 2), 9, 15, 1, 2, 4, oneDouble, mb[1], []uint32{0, 2, 4, 6}},
		{name(2, 2), 1, 14, 2, 2, 3, sms[1], mb[1], []uint32{0, 2, 4}},
		{name(3, 4), 2, 9, 3, 4, 2, sms[2], mb[2], []uint32{0, 4}},
		{name(4, 4), 3, 5, 4, 4, 1, sms[3], mb[2], []uint32{0}},
		{name(7, 8), 4, 0, 7, 8, 1, sms[4], mb[3], []uint32{0}},
	}
}

var models = map[string]model{
	"p4": {
		name: "Tesla P4", total: 8192, reserved: 80, context: 112,
		sms: 20, ccMajor: 6, ccMinor: 1, pciDevice: 0x1bb3, arch: pascal, brand: tesla,
	},
	"t4": {
		name: "Tesla T4", total: 16384, reserved: 448, context: 104,
		sms: 40, ccMajor: 7, ccMinor: 5, pciDevice: 0x1eb8, arch: turing, brand: nvidia,
	},
	"rtx2080ti": {
		name: "NVIDIA GeForce RTX 2080 Ti", total: 11264, reserved: 260, context: 156,
		sms: 68, ccMajor: 7, ccMinor: 5, pciDevice: 0x1e07, arch: turing, brand: geforce,
	},
	"rtx6000": {
		name: "Quadro RTX 6000", total: 24576, reserved: 356, context: 164,
		sms: 72, ccMajor: 7, ccMinor: 5, pciDevice: 0x1e30, arch: turing, brand: quadroRTX,
	},
	"a30": {
		name: "NVIDIA A30", total: 24576, reserved: 324, context: 228,
		sms: 56, ccMajor: 8, pciDevice: 0x20b7, arch: ampere, brand: nvidia,
		profiles: []profile{
			{"1g.6gb", 0, 14, 1, 1, 4, 14, 5952, []uint32{0, 1, 2, 3}},
			{"1g.6gb+me", 7, 21, 1, 1, 1, 14, 5952, []uint32{0, 1, 2, 3}},
			{"2g.12gb", 1, 5, 2, 2, 2, 28, 11968, []uint32{0, 2}},
			{"2g.12gb+me", 8, 6, 2, 2, 1, 28, 11968, []uint32{0, 2}},
			{"4g.24gb", 3, 0, 4, 4, 1, 56, 24000, []uint32{0}},
		},
	},
	"a100": {
		name: "NVIDIA A100-SXM4-40GB", total: 40960, reserved: 620, context: 416,
		sms: 108, ccMajor: 8, pciDevice: 0x20b0, arch: ampere, brand: nvidia,
		profiles: sevenSlices(40, [4]uint32{4864, 9856, 19968, 40192}, 14, [5]uint32{14, 28, 42, 56, 98}),
	},
	"h100": {
		name: "NVIDIA H100 80GB HBM3", total: 81920, reserved: 560, context: 524,
		sms: 132, ccMajor: 9, pciDevice: 0x2330, arch: hopper, brand: nvidia, switchesLive: true,
		profiles: sevenSlices(80, [4]uint32{9984, 20096, 40448, 81152}, 26, [5]uint32{16, 32, 60, 64, 132}),
	},
}

func parseModels(list string) ([]model, error) {
	var parsed []model
	for entry := range strings.SplitSeq(strings.ToLower(list), ",") {
		words := strings.Split(entry, "+")
		m, ok := models[strings.TrimSpace(words[0])]
		if !ok {
			return nil, fmt.Errorf("no model is named %q: choose from %s",
				words[0], strings.Join(slices.Sorted(maps.Keys(models)), ", "))
		}
		for _, option := range words[1:] {
			if err := m.apply(strings.TrimSpace(option)); err != nil {
				return nil, fmt.Errorf("%q: %w", entry, err)
			}
		}
		parsed = append(parsed, m)
	}
	if len(parsed) > C.MAX_CARDS {
		return nil, fmt.Errorf("%d cards are too many: a node holds %d", len(parsed), C.MAX_CARDS)
	}
	return parsed, nil
}

func (m *model) apply(option string) error {
	key, value, _ := strings.Cut(option, "=")
	number, err := strconv.ParseUint(value, 10, 20)
	switch {
	case option == "mig" && m.profiles == nil:
		return fmt.Errorf("the %s has no MIG: use a30, a100 or h100", m.name)
	case option == "mig":
		m.startsWithMIG = true
	case key == "sms" && err == nil && number > 0:
		m.sms = uint32(number)
	case key == "mib" && err == nil && number > m.reserved:
		m.total = number
	default:
		return fmt.Errorf("a model takes +mig, +sms=COUNT and +mib=SIZE (over %d, under 1048576)", m.reserved)
	}
	return nil
}
