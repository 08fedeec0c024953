package lab

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"sync"
)

// TestLabel is the label by which a test's pods find its nodes. Its value is the test's namespace.
const TestLabel = "lab/test"

// Cluster is one test's part of a real Kubernetes cluster: a namespace, whose pods are scheduled
// only to the nodes that the test joins. What has no namespace is shared with the other tests.
type Cluster struct {
	*ControlPlane
	Namespace string
	// Kubeconfig is the path of an administrator's.
	Kubeconfig string

	t TB
}

var sharedPlane struct {
	start sync.Once
	plane *ControlPlane
}

// SharedCluster starts the control plane unless an earlier test has. It runs until the program ends.
func SharedCluster(t TB) *Cluster {
	t.Helper()
	NeedSandbox(t)
	Tool(t, "kubernetes")
	sharedPlane.start.Do(func() { sharedPlane.plane = startControlPlane(t) })
	if sharedPlane.plane == nil {
		t.Fatalf("the control plane did not start in an earlier test")
	}
	c := &Cluster{ControlPlane: sharedPlane.plane, Namespace: uniqueName("test"), Kubeconfig: kubeconfig, t: t}
	c.must(http.MethodPost, "/api/v1/namespaces", fmt.Sprintf(
		`{"metadata": {"name": %[1]q, "annotations": {"scheduler.alpha.kubernetes.io/node-selector": "%[2]s=%[1]s"}}}`,
		c.Namespace, TestLabel,
	))
	t.Cleanup(func() {
		if t.Failed() {
			events, _ := c.Kubectl("events", "--types=Warning").CombinedOutput() // An error is in there too.
			t.Logf("the cluster's warnings:\n%s", events)
		}
		// The scheduler would go on trying to place what is left.
		for _, kind := range []string{"apis/apps/v1/%s/daemonsets", "apis/apps/v1/%s/deployments", "apis/batch/v1/%s/jobs", "api/v1/%s/pods"} {
			c.must(http.MethodDelete, "/"+fmt.Sprintf(kind, "namespaces/"+c.Namespace), `{"gracePeriodSeconds": 0}`)
		}
	})
	return c
}

// AwaitReady waits until pods can be made and scheduled. Join does so too.
func (c *Cluster) AwaitReady() {
	c.t.Helper()
	c.ControllerManager.await(c.t)
	c.Scheduler.await(c.t)
	for _, object := range []string{"serviceaccounts/default", "configmaps/kube-root-ca.crt"} {
		Await(c.t, object, func() bool { return c.answers(apiServer + "/api/v1/namespaces/" + c.Namespace + "/" + object) })
	}
}

// Kubectl returns a command of kubectl, in the test's namespace.
func (c *Cluster) Kubectl(args ...string) *exec.Cmd {
	c.t.Helper()
	return c.client(Tool(c.t, "kubernetes", "bin/kubectl"), args)
}

// Helm returns a command of helm, in the test's namespace.
func (c *Cluster) Helm(args ...string) *exec.Cmd {
	c.t.Helper()
	return c.client(Tool(c.t, "helm", "bin/helm"), args)
}

// Apply creates or updates the objects of a manifest. A field that the API lacks is an error.
func (c *Cluster) Apply(manifest string) {
	c.t.Helper()
	cmd := c.Kubectl("apply", "--server-side", "--force-conflicts", "--validate=strict", "--filename=-")
	cmd.Stdin = strings.NewReader(manifest)
	Output(c.t, cmd)
}

// Exec returns a command that runs a program in a pod's container; by default, the probe.
func (c *Cluster) Exec(pod, container string, program ...string) *exec.Cmd {
	c.t.Helper()
	if program == nil {
		program = []string{ProbePath}
	}
	return c.Kubectl(append([]string{"exec", "--stdin", pod, "--container=" + container, "--"}, program...)...)
}

func (c *Cluster) client(program string, args []string) *exec.Cmd {
	cmd := exec.Command(program, append([]string{"--namespace=" + c.Namespace}, args...)...)
	// With no more than this, it finds none of the user's own clusters, caches or proxies.
	cmd.Env = []string{"KUBECONFIG=" + kubeconfig, "HOME=" + planeDir, "TMPDIR=" + os.TempDir()}
	return thrifty(cmd)
}

func (c *Cluster) must(method, path, body string) {
	c.t.Helper()
	status, answer, err := c.call(method, apiServer+path, body)
	Check(c.t, err)
	if status >= http.StatusMultipleChoices {
		c.t.Fatalf("%s %s: %s", method, path, answer)
	}
}
