package simgpu_test

import (
	"testing"

	"github.com/NVIDIA/go-nvlib/pkg/nvlib/device"
	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func TestInstancesFollowThePlacementRules(t *testing.T) {
	withNVML(t, simgpu.Config{Models: "a100+mig"}, func(_ *simgpu.Node, library nvml.Interface) {
		card := must(library.DeviceGetHandleByIndex(0))
		one := must(card.GetGpuInstanceProfileInfo(nvml.GPU_INSTANCE_PROFILE_1_SLICE))
		three := must(card.GetGpuInstanceProfileInfo(nvml.GPU_INSTANCE_PROFILE_3_SLICE))
		equal(t, "ids", []uint32{one.Id, three.Id}, []uint32{19, 9})
		places := must(card.GetGpuInstancePossiblePlacements(&three))
		equal(t, "placements", places, []nvml.GpuInstancePlacement{{Start: 0, Size: 4}, {Start: 4, Size: 4}})
		odd := nvml.GpuInstancePlacement{Start: 2, Size: 4}
		equal(t, "misplaced", resultOf(card.CreateGpuInstanceWithPlacement(&three, &odd)), nvml.ERROR_INVALID_ARGUMENT)

		large := must(card.CreateGpuInstanceWithPlacement(&three, &places[0]))
		equal(t, "room", must(card.GetGpuInstanceRemainingCapacity(&one)), 3)
		for range 3 {
			must(card.CreateGpuInstance(&one))
		}
		equal(t, "a full card", resultOf(card.CreateGpuInstance(&one)), nvml.ERROR_INSUFFICIENT_RESOURCES)
		equal(t, "destroy", large.Destroy(), nvml.SUCCESS)
		equal(t, "room", must(card.GetGpuInstanceRemainingCapacity(&one)), 4)
		equal(t, "listed", len(must(card.GetGpuInstances(&one))), 3)
	})
}

func TestAPartitionHasItsOwnMemoryAndIsKeptWhileInUse(t *testing.T) {
	withNVML(t, simgpu.Config{Models: "a100+mig"}, func(n *simgpu.Node, library nvml.Interface) {
		n.Tune(func(k *simgpu.Knobs) { k.ReturnDelay = 0 })
		card := must(library.DeviceGetHandleByIndex(0))
		profile := must(card.GetGpuInstanceProfileInfo(nvml.GPU_INSTANCE_PROFILE_2_SLICE))
		gi := must(card.CreateGpuInstance(&profile))
		shape := must(gi.GetComputeInstanceProfileInfo(nvml.COMPUTE_INSTANCE_PROFILE_2_SLICE, 0))
		ci := must(gi.CreateComputeInstance(&shape))
		mig := must(card.GetMigDeviceHandleByIndex(0))
		neighbour, err := n.Partition(0, "1g.5gb", 6)
		lab.Check(t, err)

		p := startProbe(t, n, "CUDA_VISIBLE_DEVICES="+must(mig.GetUUID())).Context(0)
		equal(t, "total", p.Total(0), profile.MemorySizeMB*MiB)
		p.Fill()
		p.Refused(1)
		startProbe(t, n, "CUDA_VISIBLE_DEVICES="+neighbour).Context(0).Alloc(4 * GiB)
		equal(t, "its processes", byPID(mig.GetComputeRunningProcesses()), map[int]uint64{p.PID(): 9856 * MiB})
		equal(t, "the card's", len(byPID(card.GetComputeRunningProcesses())), 2)
		equal(t, "utilisation", resultOf(card.GetUtilizationRates()), nvml.ERROR_NOT_SUPPORTED)

		equal(t, "busy", []nvml.Return{ci.Destroy(), gi.Destroy()}, []nvml.Return{nvml.ERROR_IN_USE, nvml.ERROR_IN_USE})
		p.Close()
		equal(t, "idle", []nvml.Return{ci.Destroy(), gi.Destroy()}, []nvml.Return{nvml.SUCCESS, nvml.SUCCESS})
	})
}

func TestProfilesHaveTheNamesThatNVIDIAsLibraryWorksOut(t *testing.T) {
	withNVML(t, simgpu.Config{Models: "a30+mig,a100+mig,h100+mig"}, func(n *simgpu.Node, library nvml.Interface) {
		for index, names := range [][]string{
			{"1g.6gb", "1g.6gb+me", "2g.12gb", "4g.24gb"},
			{"1g.5gb", "1g.10gb", "2g.10gb", "3g.20gb", "4g.20gb", "7g.40gb"},
			{"1g.10gb", "1g.20gb", "2g.20gb", "3g.40gb", "4g.40gb", "7g.80gb"},
		} {
			card := must(library.DeviceGetHandleByIndex(index))
			for _, name := range names {
				uuid, err := n.Partition(index, name, 0)
				lab.Check(t, err)
				mig, err := device.New(library, device.WithVerifySymbols(false)).NewMigDeviceByUUID(uuid)
				lab.Check(t, err)
				profile, err := mig.GetProfile()
				lab.Check(t, err)
				equal(t, "name", profile.String(), name)
				lab.Check(t, n.Reset(index))
				equal(t, "back to MIG", must(card.SetMigMode(nvml.DEVICE_MIG_ENABLE)), nvml.SUCCESS)
			}
		}
	})
}

func TestAnA100NeedsAResetToSwitchAndAnH100ForgetsAtOne(t *testing.T) {
	withNVML(t, simgpu.Config{Models: "a100,h100"}, func(n *simgpu.Node, library nvml.Interface) {
		n.Tune(func(k *simgpu.Knobs) { k.ReturnDelay = 0 })
		a100, h100 := must(library.DeviceGetHandleByIndex(0)), must(library.DeviceGetHandleByIndex(1))
		modes := func() (all []int) {
			for _, card := range []nvml.Device{a100, h100} {
				current, pending, result := card.GetMigMode()
				all = append(all, must(current, result), pending)
			}
			return all
		}
		busy := startProbe(t, n).Context(0).Context(1)
		equal(t, "busy A100", must(a100.SetMigMode(1)), nvml.ERROR_IN_USE)
		equal(t, "busy H100", resultOf(h100.SetMigMode(1)), nvml.ERROR_IN_USE)
		busy.Close()
		equal(t, "A100", must(a100.SetMigMode(1)), nvml.ERROR_RESET_REQUIRED)
		equal(t, "H100", must(h100.SetMigMode(1)), nvml.SUCCESS)
		equal(t, "modes", modes(), []int{0, 1, 1, 1})
		lab.Check(t, n.Reset(0))
		lab.Check(t, n.Reset(1))
		equal(t, "modes after a reset", modes(), []int{1, 1, 0, 0})
	})
}
