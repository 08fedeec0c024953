// Package kube_test runs gpu-shared under a real API server, scheduler, kubelet and containerd.
package kube_test

import (
	"context"
	"flag"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	typed "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/clientcmd"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

const (
	memoryGiB = "gpu-shared.io/memory-gib"
	nvidiaGPU = "nvidia.com/gpu"

	offerAnnotation = "node.gpu-shared.io/offer"

	offerMemory   = "[kubernetes]\noffer = \"memory-gib\"\n"
	offerQuarters = "[kubernetes]\noffer = \"slices\"\nslices = 4\n"
)

var runSlow = flag.Bool("slow", false, "also run the tests that take minutes, or need more tools")

// slow leaves a test to `make test-kube-full`.
func slow(t *testing.T) {
	t.Helper()
	if !*runSlow {
		t.Skip("needs -slow")
	}
}

// newNode has the real nvidia-smi in its driver.
func newNode(t *testing.T, models string) *lab.Node {
	t.Helper()
	return lab.NewNode(t, models, func(c *simgpu.Config) { c.NvidiaSMI = lab.NvidiaSMI(t) })
}

func TestMain(m *testing.M) {
	lab.Sandbox()
	m.Run()
}

// site is a test's node, and its part of the cluster.
type site struct {
	*lab.KubeNode
	cluster *lab.Cluster
	api     typed.CoreV1Interface
	plugin  *lab.Process
	t       *testing.T
}

// newCluster has the RuntimeClass, without the node selector that the chart gives it.
func newCluster(t *testing.T) *lab.Cluster {
	t.Helper()
	lab.Slow(t)
	cluster := lab.SharedCluster(t)
	cluster.Apply("{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: gpu-shared}, handler: gpu-shared}")
	return cluster
}

// join starts a node's daemon, containerd and kubelet.
func join(t *testing.T, node *lab.Node, config string, options lab.KubeOptions) *site {
	t.Helper()
	return joinCluster(t, newCluster(t), node, config, options)
}

func joinCluster(t *testing.T, cluster *lab.Cluster, node *lab.Node, config string, options lab.KubeOptions) *site {
	t.Helper()
	node.Configure(config)
	node.StartDaemon()
	return newSite(t, cluster, cluster.Join(node, options))
}

func newSite(t *testing.T, cluster *lab.Cluster, node *lab.KubeNode) *site {
	t.Helper()
	return &site{KubeNode: node, cluster: cluster, api: coreAPI(t, cluster.Kubeconfig), t: t}
}

func coreAPI(t *testing.T, kubeconfig string) typed.CoreV1Interface {
	t.Helper()
	rest, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	lab.Check(t, err)
	rest.QPS = -1
	api, err := typed.NewForConfig(rest)
	lab.Check(t, err)
	return api
}

// withPlugin gives a node on which kubelet offers so many of a resource.
func withPlugin(t *testing.T, models, config, resource string, count int64) *site {
	t.Helper()
	s := join(t, newNode(t, models), config, lab.KubeOptions{})
	s.startPlugin()
	s.awaitAllocatable(resource, count)
	return s
}

func (s *site) startPlugin(flags ...string) {
	s.t.Helper()
	s.plugin = lab.Start(s.t, s.pluginCommand(flags...))
}

func (s *site) pluginCommand(flags ...string) *exec.Cmd {
	return s.Command(s.Program("gpu-shared-kubelet"), append(flags, "--node-name", s.Name, "--kubeconfig", s.cluster.Kubeconfig,
		"--kubelet-dir", s.KubeletDir, "--plugin-dir", s.KubeletDir+"/device-plugins", "--cdi-dir", s.CDIDir())...)
}

func (s *site) stopPlugin() {
	s.t.Helper()
	if status := s.plugin.Stop(syscall.SIGTERM); status != 0 {
		s.t.Errorf("the plugin ended with status %d", status)
	}
}

func (s *site) node() *core.Node {
	s.t.Helper()
	node, err := s.api.Nodes().Get(context.Background(), s.Name, meta.GetOptions{})
	lab.Check(s.t, err)
	return node
}

func (s *site) awaitAllocatable(resource string, count int64) {
	s.t.Helper()
	lab.Await(s.t, "the node to offer "+resource, func() bool {
		offered, ok := s.node().Status.Allocatable[core.ResourceName(resource)]
		return ok && offered.Value() == count
	})
}

// awaitEvent waits until a pod, or the node, has an event with all these words in its reason and message.
func (s *site) awaitEvent(name string, words ...string) {
	s.t.Helper()
	namespace := s.cluster.Namespace
	if name == s.Name {
		namespace = meta.NamespaceDefault
	}
	lab.Await(s.t, name+" to have an event with "+strings.Join(words, ", "), func() bool {
		events, err := s.api.Events(namespace).List(context.Background(), meta.ListOptions{FieldSelector: "involvedObject.name=" + name})
		lab.Check(s.t, err)
		return slices.ContainsFunc(events.Items, func(event core.Event) bool {
			return !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(event.Reason+" "+event.Message, word) })
		})
	})
}

// awaitClean waits until no share and no CDI device is left.
func (s *site) awaitClean() {
	s.t.Helper()
	s.AwaitEmpty()
	lab.Await(s.t, "the CDI devices to go", func() bool {
		files, err := filepath.Glob(s.CDIDir() + "/gpu-shared*")
		return err == nil && len(files) == 0
	})
}
