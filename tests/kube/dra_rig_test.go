package kube_test

import (
	"fmt"
	"maps"
	"strings"
	"testing"

	core "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	resourceclient "k8s.io/client-go/kubernetes/typed/resource/v1"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/yaml"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

const draConfig = "[kubernetes]\noffer = \"dra\"\n"

// draCluster is a test's cluster, with the chart's DeviceClasses and permissions.
type draCluster struct {
	*lab.Cluster
	t        testing.TB
	core     coreclient.CoreV1Interface
	resource resourceclient.ResourceV1Interface
}

func newDRACluster(t testing.TB) *draCluster {
	t.Helper()
	lab.Slow(t)
	c := &draCluster{Cluster: lab.SharedCluster(t), t: t}
	rest, err := clientcmd.BuildConfigFromFlags("", c.Kubeconfig)
	lab.Check(t, err)
	rest.QPS = -1
	c.core, c.resource = coreclient.NewForConfigOrDie(rest), resourceclient.NewForConfigOrDie(rest)
	c.Apply(lab.Output(t, c.Helm("template", c.Namespace, chart, "--set=dra.enabled=true",
		"--show-only=templates/dra.yaml", "--show-only=templates/rbac.yaml")))
	return c
}

func (c *draCluster) startDriver(node *lab.Node, name, kubeletDir, kubeconfig string) *lab.Process {
	c.t.Helper()
	driver := lab.Start(c.t, node.Command(node.Program("gpu-shared-kubelet"), "--node-name", name, "--kubeconfig", kubeconfig,
		"--kubelet-dir", kubeletDir, "--plugin-dir", kubeletDir+"/device-plugins", "--cdi-dir", node.CDIDir()))
	lab.Await(c.t, "the slices of "+name, func() bool {
		if driver.Exited() {
			c.t.Fatal("the driver has ended")
		}
		all := c.slicesOf(name)
		return len(all) > 0 && int64(len(all)) == all[0].Spec.Pool.ResourceSliceCount
	})
	return driver
}

func (c *draCluster) slicesOf(node string) []resourceapi.ResourceSlice {
	c.t.Helper()
	list, err := c.resource.ResourceSlices().List(c.t.Context(), meta.ListOptions{FieldSelector: "spec.nodeName=" + node})
	lab.Check(c.t, err)
	return list.Items
}

// devicesOf returns a node's devices of one type, by name.
func (c *draCluster) devicesOf(node, kind string) map[string]resourceapi.Device {
	c.t.Helper()
	devices := map[string]resourceapi.Device{}
	for _, slice := range c.slicesOf(node) {
		for _, device := range slice.Spec.Devices {
			if *device.Attributes["type"].StringValue == kind {
				devices[device.Name] = device
			}
		}
	}
	return devices
}

// draRequest returns spec.devices for one GPU of our default class, with capacity like "memory: 4Gi".
func draRequest(capacity string) string {
	return "{requests: [{name: gpu, exactly: {deviceClassName: gpu-shared.io, capacity: {requests: {" + capacity + "}}}}]}"
}

// draRequests is draRequest for that many distinct cards.
func draRequests(count int, capacity string) string {
	return fmt.Sprintf(`{constraints: [{distinctAttribute: gpu-shared.io/uuid}],
		requests: [{name: gpu, exactly: {deviceClassName: gpu-shared.io, count: %d, capacity: {requests: {%s}}}}]}`, count, capacity)
}

// run makes a claim with that spec.devices, and an idle pod of the same name that uses it.
func (c *draCluster) run(name, devices string) {
	c.t.Helper()
	c.claim(name, devices)
	_, err := c.core.Pods(c.Namespace).Create(c.t.Context(), draPod(name, idle, name), meta.CreateOptions{})
	lab.Check(c.t, err)
}

func (c *draCluster) claim(name, devices string) {
	c.t.Helper()
	claim := &resourceapi.ResourceClaim{ObjectMeta: meta.ObjectMeta{Name: name}}
	lab.Check(c.t, yaml.UnmarshalStrict([]byte(strings.ReplaceAll(devices, "\t", " ")), &claim.Spec.Devices))
	_, err := c.resource.ResourceClaims(c.Namespace).Create(c.t.Context(), claim, meta.CreateOptions{})
	lab.Check(c.t, err)
}

// draPod returns a pod whose container, main, uses claims.
func draPod(name, script string, claims ...string) *core.Pod {
	pod := newPod(name, container("main", script))
	resources := &pod.Spec.Containers[0].Resources
	for _, claim := range claims {
		pod.Spec.ResourceClaims = append(pod.Spec.ResourceClaims, core.PodResourceClaim{Name: claim, ResourceClaimName: &claim})
		resources.Claims = append(resources.Claims, core.ResourceClaim{Name: claim})
	}
	return pod
}

// example applies one of the shipped examples, with an image that the nodes have.
func (c *draCluster) example(name string) {
	c.t.Helper()
	c.Apply(strings.ReplaceAll(lab.ReadFile(c.t, lab.Source("packaging/examples/kubernetes/dra-"+name+".yaml")), "ubuntu:24.04", lab.PodImage))
}

func (c *draCluster) pods() []core.Pod {
	c.t.Helper()
	list, err := c.core.Pods(c.Namespace).List(c.t.Context(), meta.ListOptions{})
	lab.Check(c.t, err)
	return list.Items
}

func (c *draCluster) claims() []resourceapi.ResourceClaim {
	c.t.Helper()
	list, err := c.resource.ResourceClaims(c.Namespace).List(c.t.Context(), meta.ListOptions{})
	lab.Check(c.t, err)
	return list.Items
}

func draTurnedDown(pod *core.Pod) bool {
	return turnedDown(pod, "cannot allocate all claims")
}

// draNode is a site whose plugin has only the chart's permissions.
type draNode struct {
	*site
	c *draCluster
}

func joinDRA(t *testing.T, node *lab.Node, config string, options lab.KubeOptions) (*draCluster, *draNode) {
	t.Helper()
	c := newDRACluster(t)
	node.Configure(config)
	node.StartDaemon()
	n := &draNode{site: newSite(t, c.Cluster, c.Join(node, options)), c: c}
	n.startDriver()
	return c, n
}

func startDRA(t *testing.T, models string) (*draCluster, *draNode) {
	t.Helper()
	return joinDRA(t, lab.NewNode(t, models), draConfig, lab.KubeOptions{})
}

func (n *draNode) startDriver() {
	n.t.Helper()
	n.plugin = n.c.startDriver(n.Node, n.Name, n.KubeletDir, kubeconfigAs(n.t, n.cluster, n.cluster.Namespace, n.Name))
}

// awaitNoRoom waits until the scheduler has found no room for a pod's claim.
func (n *draNode) awaitNoRoom(name string) {
	n.t.Helper()
	lab.Await(n.t, "pod "+name+" to be turned down", func() bool {
		pod := n.pod(name)
		if pod.Spec.NodeName != "" {
			n.t.Fatalf("the scheduler found room for pod %s", name)
		}
		return draTurnedDown(pod)
	})
}

// enter waits until a pod runs, and starts a probe in one of its containers.
func (n *draNode) enter(pod, container string) *probe.Probe {
	n.t.Helper()
	n.awaitRunning(pod)
	return n.probe(pod, container)
}

// shareOf returns the share of the claim whose name starts so.
func (n *draNode) shareOf(claim string) client.ShareStatus {
	n.t.Helper()
	for _, s := range n.Status().Shares {
		if s.Owner.Kind == share.KindClaim && strings.HasPrefix(s.Owner.Name, n.c.Namespace+"/"+claim) {
			return s
		}
	}
	n.t.Fatalf("claim %s has no share", claim)
	return client.ShareStatus{}
}

// checkBooks checks that the ledger holds what the scheduler has booked of whole cards, claim by claim.
func (n *draNode) checkBooks() {
	n.t.Helper()
	type booking struct{ memory, compute int64 }
	scheduler, ledger := map[string]booking{}, map[string]booking{}
	for _, claim := range n.c.claims() {
		if claim.Status.Allocation == nil {
			continue
		}
		for _, r := range claim.Status.Allocation.Devices.Results {
			if r.Pool == n.Name && r.ShareID != nil {
				key, memory, compute := string(claim.UID)+" on "+r.Device, r.ConsumedCapacity["memory"], r.ConsumedCapacity["compute"]
				scheduler[key] = booking{scheduler[key].memory + memory.Value(), scheduler[key].compute + compute.Value()}
			}
		}
	}
	for _, s := range n.Status().Shares {
		for _, g := range s.GPUs {
			if s.Owner.Kind == share.KindClaim && !s.Partitioned() {
				ledger[s.Owner.ID+" on "+strings.ToLower(g.UUID)] = booking{int64(g.Cap), int64(g.Compute)}
			}
		}
	}
	if len(ledger) == 0 || !maps.Equal(scheduler, ledger) {
		n.t.Errorf("the scheduler has booked %v, and the ledger %v", scheduler, ledger)
	}
}

// draCheckCap checks that a probe is told of a cap on one of its GPUs, and is held to it.
func draCheckCap(t testing.TB, p *probe.Probe, ordinal int, size uint64) {
	t.Helper()
	if cuda, nvml := p.Context(ordinal).MemInfo().Total, p.NVML(ordinal).Total; cuda != size || nvml != size {
		t.Errorf("GPU %d has %d MiB by CUDA and %d by NVML, want %d", ordinal, cuda/lab.MiB, nvml/lab.MiB, size/lab.MiB)
	}
	p.Refused(size)
	p.Free(p.Alloc(size / 2))
}
