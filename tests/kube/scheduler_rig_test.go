package kube_test

import (
	"encoding/base64"
	"fmt"
	"net"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	apps "k8s.io/api/apps/v1"
	core "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"gpu-shared.io/gpu-shared/tests/lab"
)

// scheduler is the chart's, with its config and its rights, but outside a pod and for one test's namespace.
type scheduler struct {
	t       testing.TB
	cluster *lab.Cluster
	port    int32
	evict   bool

	kubeconfig, config string
	parts              []*lab.Process
}

var schedulerPorts atomic.Int32

func newScheduler(t testing.TB, cluster *lab.Cluster, evict bool) *scheduler {
	t.Helper()
	s := &scheduler{t: t, cluster: cluster, port: 21000 + schedulerPorts.Add(2), evict: evict, config: lab.TempDir(t) + "/scheduler.yaml"}
	name := cluster.Namespace + "-scheduler"
	s.kubeconfig = kubeconfigAs(t, cluster, name, "none")
	var objects []string
	manifest := lab.Output(t, cluster.Helm("template", cluster.Namespace, chart, "--show-only=templates/scheduler.yaml", fmt.Sprint("--set=evict.enabled=", evict)))
	for object := range strings.SplitSeq(manifest, "\n---\n") {
		switch {
		case strings.Contains(object, "kind: Deployment"):
			var deployment apps.Deployment
			lab.Check(t, yaml.Unmarshal([]byte(object), &deployment))
			config := strings.Replace(deployment.Spec.Template.Annotations["chart.gpu-shared/config"], ":9836", fmt.Sprint(":", s.port), 1)
			lab.WriteFile(t, s.config, config+s.connection(), 0o644)
		case strings.Contains(object, "kind: MutatingWebhookConfiguration"):
			before, rest, _ := strings.Cut(object, "    clientConfig:\n")
			_, after, _ := strings.Cut(rest, "    rules:\n")
			objects = append(objects, fmt.Sprintf("%s    clientConfig: {url: 'https://%s:%d/admit', caBundle: %s}\n"+
				"    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: %s}}\n    rules:\n%s",
				before, lab.ClusterIP, s.port+1, base64.StdEncoding.EncodeToString([]byte(lab.ReadFile(t, lab.CertDir+"/tls.crt"))), cluster.Namespace, after))
		default:
			objects = append(objects, object)
		}
	}
	cluster.Apply(strings.Join(objects, "\n---\n"))
	t.Cleanup(func() { lab.Output(t, cluster.Kubectl("delete", "mutatingwebhookconfiguration", name)) })
	return s
}

func (s *scheduler) connection() string {
	return fmt.Sprintf("\nclientConnection: {kubeconfig: %s, qps: 5000, burst: 5000}\n", s.kubeconfig)
}

func (s *scheduler) start() *scheduler {
	s.t.Helper()
	s.parts = []*lab.Process{lab.Start(s.t, exec.Command(lab.Built(s.t, "bin/gpu-shared-kubelet"), "--kubeconfig="+s.kubeconfig, "scheduler", "--name="+s.cluster.Namespace,
		fmt.Sprint("--extender-address=127.0.0.1:", s.port), fmt.Sprint("--webhook-address=:", s.port+1), "--cert-dir="+lab.CertDir, fmt.Sprint("--evict=", s.evict)))}
	lab.Await(s.t, "the webhook to listen", func() bool {
		conn, err := net.Dial("tcp", fmt.Sprint("127.0.0.1:", s.port+1))
		return err == nil && conn.Close() == nil
	})
	s.parts = append(s.parts, startKubeScheduler(s.t, s.config))
	return s
}

func startKubeScheduler(t testing.TB, config string) *lab.Process {
	t.Helper()
	cmd := exec.Command(lab.Tool(t, "kubernetes", "bin/kube-scheduler"), "--config="+config, "--secure-port=0", "--leader-elect=false")
	cmd.Env = []string{"GOGC=400"}
	return lab.Start(t, cmd)
}

func (s *scheduler) kill() {
	for _, part := range s.parts {
		part.Stop(syscall.SIGKILL)
	}
}

// schedule gives a site's namespace our scheduler.
func (s *site) schedule(evict bool) *scheduler {
	s.t.Helper()
	return newScheduler(s.t, s.cluster, evict).start()
}

// another joins one more node to a site's cluster.
func (s *site) another(models, config, resource string, count int64) *site {
	s.t.Helper()
	other := joinCluster(s.t, s.cluster, newNode(s.t, models), config, lab.KubeOptions{})
	other.startPlugin()
	other.awaitAllocatable(resource, count)
	return other
}

// awaitUnschedulable waits until the scheduler has turned a pod down with these words.
func (s *site) awaitUnschedulable(name, words string) {
	s.t.Helper()
	lab.Await(s.t, name+" to be unschedulable, with "+words, func() bool {
		s.t.Helper()
		pod := s.pod(name)
		if pod.Spec.NodeName != "" {
			s.t.Fatalf("pod %s is bound to %s", name, pod.Spec.NodeName)
		}
		return turnedDown(pod, words)
	})
}

func turnedDown(pod *core.Pod, words string) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c core.PodCondition) bool {
		return c.Reason == core.PodReasonUnschedulable && strings.Contains(c.Message, words)
	})
}

// on gives a pod to one node, still by way of a scheduler.
func on(s *site, pod *core.Pod) *core.Pod {
	pod.Spec.NodeSelector = map[string]string{core.LabelHostname: s.Name}
	return pod
}

func gibPod(name string, gib int64, env ...string) *core.Pod {
	return newPod(name, container("main", idle).limit(memoryGiB, gib).env(env...))
}
