package kube_test

import (
	"flag"
	"os/exec"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
)

var volcano = flag.String("volcano", "", "the `folder` of Volcano's source, with vc-scheduler built in it")

func TestVolcanosSchedulerPlacesAGangOfSharesWholeOrNotAtAll(t *testing.T) {
	if *volcano == "" {
		t.Skip("needs -volcano")
	}
	s := withPlugin(t, "t4,t4", offerMemory, memoryGiB, 30)
	lab.Output(t, s.cluster.Kubectl("apply", "--server-side", "--filename="+*volcano+"/config/crd/volcano/bases"))
	lab.Output(t, s.cluster.Kubectl("wait", "--for=condition=Established", "crd", "--all"))
	lab.Start(t, exec.Command(*volcano+"/vc-scheduler", "--kubeconfig="+s.cluster.Kubeconfig, "--leader-elect=false", "--cache-dumper=false",
		"--scheduler-conf="+*volcano+"/installer/helm/chart/volcano/config/volcano-scheduler.conf"))
	// Volcano's controllers would open the queue, and make the group and its pods from the example's Job.
	lab.Await(t, "its queue", func() bool {
		return s.cluster.Kubectl("patch", "queues.scheduling.volcano.sh", "default", "--subresource=status", "--type=merge", `--patch={"status":{"state":"Open"}}`).Run() == nil
	})
	s.cluster.Apply("{apiVersion: scheduling.volcano.sh/v1beta1, kind: PodGroup, metadata: {name: gang}, spec: {minMember: 2, queue: default}}")
	s.create(sized("before", idle, 15))
	s.awaitStep("before")
	for _, name := range []string{"a", "b"} {
		pod := annotated(volcanoPod(t, "volcano-job"), "scheduling.k8s.io/group-name=gang")
		pod.Name, pod.Spec.SchedulerName = name, "volcano"
		s.create(pod)
	}
	s.awaitEvent("gang", "Unschedulable", memoryGiB)
	if a, b := s.pod("a").Spec.NodeName, s.pod("b").Spec.NodeName; a+b != "" {
		t.Errorf("with room for one, they are bound to %q and %q", a, b)
	}
	s.remove("before")
	s.expect("a", "main=4096 4096")
	s.expect("b", "main=4096 4096")
	s.awaitClean()
}
