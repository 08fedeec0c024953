package e2e

import (
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

func TestDefaultsCapEveryListOfCardsThatNvidiaAccepts(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "t4,t4")
	node.Configure("[defaults]\nmemory = \"2Gi\"")
	node.StartDaemon()
	for _, list := range []string{",1", "0,,1", "0,all"} {
		p := probe.Start(t, node.Runc().Run(lab.Container{Env: []string{"NVIDIA_VISIBLE_DEVICES=" + list}}))
		checkContainerCap(t, p, 2*GiB)
	}
}

func TestAnotherSchedulersLimitIsNotDroppedWithAListThatCannotBeRead(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "t4")
	node.Configure("[schedulers]\nenforce = [\"hami\"]")
	node.StartDaemon()
	lab.Fails(t, node.Runc().Run(refused(nil, "CUDA_DEVICE_MEMORY_LIMIT=2000m", "NVIDIA_VISIBLE_DEVICES=/run/devices")), "NVIDIA_VISIBLE_DEVICES")
}

// crun's --cgroup-manager takes a value, which must not pass for the verb.
func TestCrunsGlobalFlagsArePassedOnAndTheCapHolds(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	bundle := node.Runc().Bundle(lab.Container{Request: memory("2Gi")})
	run := node.Command(node.Program("gpu-shared-runtime"),
		"--root", lab.TempDir(t), "--cgroup-manager", "cgroupfs", "run", "--bundle", bundle.Dir, bundle.Name)
	run.Env = append(run.Env, "PATH="+lab.PodmanPrograms(t))
	checkContainerCap(t, probe.Start(t, run), 2*GiB)
}
