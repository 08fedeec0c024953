package kube_test

import (
	"flag"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"

	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"gpu-shared.io/gpu-shared/tests/lab"
)

var kueue = flag.String("kueue", "", "the `folder` of Kueue's source, with bin/manager built in it")

// startKueue runs it without its webhooks, which would only suspend the Jobs that the example suspends itself.
func (s *site) startKueue() {
	s.t.Helper()
	lab.Output(s.t, s.cluster.Kubectl("apply", "--server-side", "--filename="+*kueue+"/config/components/crd/bases"))
	lab.Output(s.t, s.cluster.Kubectl("wait", "--for=condition=Established", "crd", "--all"))
	config := lab.TempDir(s.t) + "/kueue.yaml"
	lab.WriteFile(s.t, config, fmt.Sprintf(`---
{apiVersion: config.kueue.x-k8s.io/v1beta2, kind: Configuration, leaderElection: {leaderElect: false},
  internalCertManagement: {enable: false}, webhook: {port: 20443, certDir: %s}, health: {healthProbeBindAddress: "0"}, metrics: {bindAddress: "0"},
  integrations: {frameworks: [batch/job]}, featureGates: {VisibilityOnDemand: false}}`, lab.CertDir), 0o644)
	for _, name := range []string{"tls.crt", "tls.key"} {
		lab.WriteFile(s.t, "/etc/kueue/metrics/certs/"+name, lab.ReadFile(s.t, lab.CertDir+"/"+name), 0o600)
	}
	lab.Start(s.t, exec.Command(*kueue+"/bin/manager", "--kubeconfig="+s.cluster.Kubeconfig, "--config="+config))
}

func TestKueueRunsAQueueOfJobsToTheEnd(t *testing.T) {
	if *kueue == "" {
		t.Skip("needs -kueue")
	}
	const jobs = 7
	s := withPlugin(t, "t4,t4", offerMemory, memoryGiB, 30)
	s.schedule(false)
	s.startKueue()
	watch, err := s.api.Pods(s.cluster.Namespace).Watch(t.Context(), meta.ListOptions{ResourceVersion: "0"})
	lab.Check(t, err)
	defer watch.Stop()
	example := strings.Split(strings.ReplaceAll(lab.ReadFile(t, lab.Source(examples+"kueue-jobs.yaml")), "ubuntu:24.04", lab.PodImage), "\n---\n")
	s.cluster.Apply(strings.Join(example[:3], "\n---\n"))
	for i := range jobs {
		s.cluster.Apply(strings.Replace(example[3], "generateName: train-", fmt.Sprint("name: train-", i), 1))
	}
	lab.Output(t, s.cluster.Kubectl("wait", "--for=condition=Complete", "--timeout=3m", "jobs", "--all"))

	live, ended, waited := map[string]bool{}, map[string]bool{}, false
	for len(ended) < jobs {
		pod := (<-watch.ResultChan()).Object.(*core.Pod)
		waited = waited || turnedDown(pod, "no GPU has room")
		if live[pod.Name] = true; pod.Status.Phase == core.PodSucceeded {
			ended[pod.Name] = true
		}
		broken := slices.ContainsFunc(pod.Status.ContainerStatuses, func(c core.ContainerStatus) bool {
			return c.State.Waiting != nil && c.State.Waiting.Reason != "ContainerCreating"
		})
		if broken || pod.Status.Phase == core.PodFailed || len(live)-len(ended) > 3 {
			t.Fatalf("with %d pods admitted, %s has the status %+v", len(live)-len(ended), pod.Name, pod.Status)
		}
	}
	if !waited {
		t.Errorf("no pod that Kueue admitted had to wait for a card")
	}
	s.awaitClean()
}
