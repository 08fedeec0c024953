package kube_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	core "k8s.io/api/core/v1"

	"gpu-shared.io/gpu-shared/tests/lab"
)

func TestDRARestartsLoseAndLeakNothing(t *testing.T) {
	t.Parallel()
	draRestarts(t, 4)
}

func TestDRARestartsUnderLoadLoseAndLeakNothing(t *testing.T) {
	slow(t)
	t.Parallel()
	draRestarts(t, 16)
}

// draRestarts kills each part in turn, while a wave of that many short pods comes and goes.
func draRestarts(t *testing.T, wave int) {
	c, n := startDRA(t, "t4,t4")
	c.run("steady", draRequests(2, "memory: 2Gi"))
	n.awaitRunning("steady")
	steady := n.shareOf("steady").ID

	restart := map[string]func(){
		"driver":  func() { n.plugin.Stop(syscall.SIGKILL); n.startDriver() },
		"daemon":  func() { n.KillDaemon(); n.StartDaemon() },
		"kubelet": func() { n.Kubelet.Restart(t) },
	}
	for _, part := range []string{"driver", "daemon", "kubelet"} {
		var pods []string
		for j := range wave {
			name, size := fmt.Sprint(part, "-", j), (5+j%4*2)*lab.GiB
			pods = append(pods, name)
			c.claim(name, draRequest(fmt.Sprint("memory: ", size)))
			pod := draPod(name, fmt.Sprintf(`[ "$(probe 'total 0' 'context 0' 'alloc %d' | xargs)" = 'ok %[1]d ok error 2' ]`, size), name)
			if part == "kubelet" {
				// Containerd fails any container that it is starting when kubelet dies.
				pod.Spec.RestartPolicy = core.RestartPolicyOnFailure
			}
			n.create(pod)
		}
		lab.Await(t, "the wave to be under way", func() bool { return len(n.Status().Shares) > 1 })
		restart[part]()
		for _, pod := range pods {
			n.expect(pod)
		}
		n.AwaitShares(1)
	}

	if now := n.shareOf("steady").ID; now != steady {
		t.Errorf("the steady pod had share %s, and has %s", steady, now)
	}
	p := n.enter("steady", "main")
	draCheckCap(t, p, 0, 2*lab.GiB)
	draCheckCap(t, p, 1, 2*lab.GiB)
	// A kubelet that has restarted prepares the claim a second time.
	n.create(draPod("joiner", idle, "steady"))
	draCheckCap(t, n.enter("joiner", "main"), 1, 2*lab.GiB)
	n.remove("steady", "joiner")
	n.awaitClean()
}

func TestDRAShareGoesWithItsClaimThoughKubeletForgot(t *testing.T) {
	t.Parallel()
	c, n := startDRA(t, "t4")
	// It never gets a container, so only its claim keeps its share.
	c.claim("kept", draRequest("memory: 2Gi"))
	kept := draPod("kept", idle, "kept")
	kept.Spec.Containers[0].Image, kept.Spec.Containers[0].ImagePullPolicy = "localhost/missing:lab", core.PullNever
	n.create(kept)
	c.run("forgotten", draRequest("memory: 2Gi"))
	n.awaitRunning("forgotten")
	n.awaitEvent("kept", "ErrImageNeverPull")

	n.stopPlugin()
	n.Kubelet.Kill()
	lab.Check(t, os.Remove(filepath.Join(n.KubeletDir, "dra_manager_state")))
	n.Kubelet.Start(t)
	n.remove("forgotten")
	lab.Await(t, "the claim to be deallocated", func() bool { return c.claims()[0].Status.Allocation == nil })
	n.AwaitShares(2)

	n.startDriver()
	lab.Await(t, "the sweep", func() bool { return strings.Contains(n.plugin.Stderr(), "its share has ended") })
	n.AwaitShares(1)
	n.shareOf("kept")
}

// killContainers kills a pod's sandbox and containers behind kubelet's back.
func (n *draNode) killContainers(pod string) {
	n.t.Helper()
	ids := lab.Output(n.t, n.Ctr("containers", "list", "--quiet", `labels."io.kubernetes.pod.name"==`+pod))
	for id := range strings.FieldsSeq(ids) {
		lab.Output(n.t, n.Ctr("tasks", "kill", "--signal=KILL", id))
	}
}

func TestDRAClaimIsGrantedAgainAfterAReboot(t *testing.T) {
	t.Parallel()
	c, n := startDRA(t, "rtx2080ti,t4")
	c.example("two-gpus")
	n.awaitRunning("two-gpus")
	before := n.shareOf("two-gpus")

	// A reboot ends every process, and empties /run, where the ledger and the CDI devices are.
	n.Kubelet.Kill()
	n.plugin.Stop(syscall.SIGKILL)
	n.KillDaemon()
	n.killContainers("two-gpus")
	lab.Output(t, n.Command("sh", "-ec", `umount -l "$0"/shares/*; rm -r "$0" "$1"/*`, n.StateDir(), n.CDIDir()))
	n.StartDaemon()
	n.Kubelet.Start(t)
	n.startDriver()

	lab.Await(t, "the pod to run again", func() bool {
		status := n.pod("two-gpus").Status.ContainerStatuses[0]
		return status.RestartCount > 0 && status.Ready
	})
	draCheckCap(t, n.enter("two-gpus", "main"), 1, 4*lab.GiB)
	if after := n.shareOf("two-gpus"); after.ID == before.ID || after.Owner != before.Owner {
		t.Errorf("the claim had %+v, and has %+v", before.Share, after.Share)
	}
	n.checkBooks()
}

// It restarts the shared control plane, and so runs alone.
func TestDRAWithoutItsGatesOverbooksNothing(t *testing.T) {
	slow(t)
	plane := lab.SharedCluster(t)
	plane.AwaitReady()
	restart := func(flags ...string) {
		plane.APIServer.Restart(t, flags...)
		plane.Scheduler.Restart(t, flags...)
		plane.ControllerManager.Restart(t)
	}
	restart("--feature-gates=DRAConsumableCapacity=false,DRAPartitionableDevices=false")
	defer restart()
	c, n := startDRA(t, "t4,a100+mig")
	lab.Await(t, "the partitions to be withdrawn", func() bool { return len(c.devicesOf(n.Name, "mig")) == 0 })
	for _, gate := range []string{"DRAConsumableCapacity", "DRAPartitionableDevices"} {
		lab.Await(t, "word of "+gate, func() bool { return strings.Contains(n.plugin.Stderr(), gate+" is off") })
	}

	c.run("first", draRequest("memory: 2Gi"))
	draCheckCap(t, n.enter("first", "main"), 0, uint64(n.Status().GPUs[0].Usable))
	c.run("second", draRequest("memory: 2Gi"))
	n.awaitNoRoom("second")
}

func TestClaimsShareEndsAfterTheOfferHasChanged(t *testing.T) {
	t.Parallel()
	c, n := joinDRA(t, newNode(t, "t4"), draConfig, lab.KubeOptions{})
	c.run("left", draRequest("memory: 12Gi"))
	n.awaitRunning("left")
	n.stopPlugin()
	n.Configure(offerMemory)
	n.StopDaemon()
	n.StartDaemon()
	n.startPlugin()
	n.awaitAllocatable(memoryGiB, 15)
	n.create(sized("next", reportGPUs, 8))
	n.awaitEvent("next", "WaitingForGPU")
	n.remove("left")
	n.expect("next", "main=8192")
	n.awaitClean()
	lab.Output(t, c.Kubectl("wait", "--for=delete", "pod/left"))
}
