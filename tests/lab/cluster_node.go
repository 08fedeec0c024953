package lab

import (
	"cmp"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"
)

// PodImage is on every node of a cluster. It holds what NewImage does.
const PodImage = "localhost/probe:lab"

const (
	pauseImage        = "localhost/pause:lab"
	defaultKubeletDir = "/var/lib/kubelet"
)

// KubeOptions are the choices that an operator has in setting a node up.
type KubeOptions struct {
	// DefaultRuntime makes our handler, gpu-shared, the default in place of runc.
	DefaultRuntime bool
	// NoHandler leaves our handler out.
	NoHandler bool
	// NRISocket turns NRI on, as it is by default. Only one node at a time can have /var/run/nri/nri.sock.
	NRISocket string
	// RequirePlugin makes containerd refuse containers while our NRI plugin is away.
	RequirePlugin bool
	// PodAnnotations are the patterns of those that reach our handler, besides gpu-shared.io/*.
	PodAnnotations []string
	// KubeletDir is a new folder by default. Only one node at a time can have /var/lib/kubelet.
	KubeletDir string
	// ReportEvery is kubelet's nodeStatusUpdateFrequency. It is 1 s by default, to save waiting.
	ReportEvery time.Duration
}

// KubeNode is a node with a containerd and a kubelet of its own.
type KubeNode struct {
	*Node
	Name string
	// KubeletDir is kubelet's root folder. It holds device-plugins/ too.
	KubeletDir          string
	Kubelet, Containerd *Part
	// CRISocket is containerd's.
	CRISocket string

	cluster *Cluster
	dir     string
	number  int64
}

var kubeNodes atomic.Int64

// Join adds a node to the cluster until the test ends, and waits until it can run pods.
func (c *Cluster) Join(n *Node, options KubeOptions) *KubeNode {
	t := c.t
	t.Helper()
	k := &KubeNode{Node: n, cluster: c, dir: TempDir(t), number: kubeNodes.Add(1)}
	k.Name = fmt.Sprint("node", k.number)
	k.KubeletDir = cmp.Or(options.KubeletDir, k.dir+"/kubelet")
	k.CRISocket = k.dir + "/containerd.sock"
	k.Containerd, k.Kubelet = k.containerd(options), k.kubelet(options)
	t.Cleanup(k.leave)

	k.Containerd.Start(t)
	k.Kubelet.launch(t)
	k.Load(pauseImage, newPauseImage(t))
	k.Load(PodImage, n.defaultImage())
	k.Kubelet.await(t)
	Await(t, k.Name+" to be Ready", k.isReady)
	c.AwaitReady()
	return k
}

func newPauseImage(t TB) *Image {
	t.Helper()
	pause, dir := BareImage(t), TempDir(t)
	config := Output(t, exec.Command("tar", "-xOf", pause.archive(), "config.json"))
	WriteFile(t, dir+"/config.json", strings.Replace(config, `"Env"`, `"Entrypoint":["/bin/sleep","inf"],"Env"`, 1), 0o644)
	Output(t, exec.Command("tar", "--append", "-f", pause.archive(), "-C", dir, "config.json"))
	return pause
}

// Load gives the node an image under a name, whose tag must not be "latest": that would be pulled.
func (k *KubeNode) Load(name string, image *Image) {
	k.t.Helper()
	Output(k.t, k.Ctr("images", "import", "--local", image.archive()))
	Output(k.t, k.Ctr("images", "tag", "--local", "--force", image.name, name))
}

// Ctr returns a command of ctr, in kubelet's namespace.
func (k *KubeNode) Ctr(args ...string) *exec.Cmd {
	k.t.Helper()
	return k.Command(Tool(k.t, "containerd-2", "bin/ctr"),
		append([]string{"--address", k.CRISocket, "--namespace", "k8s.io"}, args...)...)
}

// Without CAP_SYS_RESOURCE, no process can lower its OOM score.
const criConfig = `version = 3
root = "%[1]s/data"
state = "%[1]s/run"
[grpc]
address = "%[1]s/containerd.sock"
[debug]
level = "warn"
[plugins."io.containerd.cri.v1.images".pinned_images]
sandbox = "` + pauseImage + `"
[plugins."io.containerd.cri.v1.runtime"]
restrict_oom_score_adj = true
disable_apparmor = true
netns_mounts_under_state_dir = true
cdi_spec_dirs = [%[2]q, "/var/run/cdi"]
[plugins."io.containerd.cri.v1.runtime".cni]
bin_dirs = [%[3]q]
conf_dir = "%[1]s/cni"
use_internal_loopback = true
[plugins."io.containerd.cri.v1.runtime".containerd]
default_runtime_name = %[4]q
[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {SystemdCgroup = false}
[plugins."io.containerd.nri.v1.nri"]
disable = %[5]t
socket_path = %[6]q
`

const validatorConfig = `[plugins."io.containerd.nri.v1.nri".default_validator]
enable = true
required_plugins = ["gpu-shared"]
tolerate_missing_plugins_annotation = "gpu-shared-optional.noderesource.dev"
`

const handlerConfig = `[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.gpu-shared]
runtime_type = "io.containerd.runc.v2"
runtime_path = %q
pod_annotations = %s
options = {SystemdCgroup = false}
`

const cniConfig = `{"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "ptp", "ipam":
	{"type": "host-local", "subnet": "10.%d.0.0/16", "routes": [{"dst": "0.0.0.0/0"}], "dataDir": "%s/addresses"}}]}`

func (k *KubeNode) containerd(options KubeOptions) *Part {
	t := k.t
	t.Helper()
	runtime := "runc"
	if options.DefaultRuntime {
		runtime = "gpu-shared"
	}
	config, tool := k.dir+"/containerd.toml", Tool(t, "containerd-2")
	text := fmt.Sprintf(criConfig, k.dir, k.CDIDir(), Tool(t, "cni", "usr/lib/cni"), runtime, options.NRISocket == "", options.NRISocket)
	if options.RequirePlugin {
		text += validatorConfig
	}
	if !options.NoHandler {
		text += fmt.Sprintf(handlerConfig, k.Program("containerd-shim-gpu-shared-v2"), toJSON(t, append([]string{"gpu-shared.io/*"}, options.PodAnnotations...)))
	}
	WriteFile(t, config, text, 0o644)
	WriteFile(t, k.dir+"/cni/lab.conflist", fmt.Sprintf(cniConfig, k.number, k.dir), 0o644)
	Check(t, os.MkdirAll(k.CDIDir(), 0o755))
	path := k.enginePath(tool)
	return &Part{
		Log: k.dir + "/containerd.log",
		command: func() *exec.Cmd {
			cmd := k.Command(tool+"/bin/containerd", "--config", config)
			cmd.Env = append(cmd.Env, path)
			return cmd
		},
		ready: func() bool { return listens(k.CRISocket) },
	}
}

// With protectKernelDefaults, kubelet would sooner stop than write a sysctl. syncFrequency is how
// soon it tries again to prepare a pod's claims.
const kubeletConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://%[1]s/containerd.sock
podLogsDir: %[1]s/logs
volumePluginDir: %[1]s/volume-plugins
cgroupRoot: /%[2]s
port: %[3]d
healthzPort: 0
tlsCertFile: ` + planeCert + `
tlsPrivateKeyFile: ` + planeKey + `
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
protectKernelDefaults: true
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
makeIPTablesUtilChains: false
localStorageCapacityIsolation: false
resolvConf: ""
clusterDNS: [` + ClusterIP + `]
evictionHard: {memory.available: "0%%"}
imageGCHighThresholdPercent: 100
kubeAPIQPS: 1000
kubeAPIBurst: 1000
eventRecordQPS: 1000
eventBurst: 1000
nodeStatusUpdateFrequency: %[4]v
syncFrequency: 3s
`

// kubeletStart runs in a mount namespace of its own. It shows kubelet the machine-wide sysctls
// that it insists on, and moves the one folder that ignores --root-dir.
const kubeletStart = `
	dir=$1 root=$2
	shift 2
	mount --make-private /proc
	for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
		kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
		name=${setting%=*}
		echo "${setting#*=}" >"$dir/${name##*/}"
		mount --bind "$dir/${name##*/}" "/proc/sys/$name"
	done
	if [ "$root" != ` + defaultKubeletDir + ` ]; then
		mount --make-rslave /var
		mkdir -p ` + defaultKubeletDir + `
		mount --bind "$root" ` + defaultKubeletDir + `
	fi
	exec "$@"`

func (k *KubeNode) kubelet(options KubeOptions) *Part {
	t := k.t
	t.Helper()
	config, port := k.dir+"/kubelet.yaml", 20000+k.number
	WriteFile(t, config, fmt.Sprintf(kubeletConfig, k.dir, k.Name, port, cmp.Or(options.ReportEvery, time.Second)), 0o644)
	Check(t, os.MkdirAll(k.KubeletDir+"/device-plugins", 0o755))
	k.makeCgroup()
	args := []string{
		"--mount", "--propagation=unchanged", "sh", "-euc", kubeletStart, "sh", k.dir, k.KubeletDir,
		Tool(t, "kubernetes", "bin/kubelet"), "--config=" + config, "--kubeconfig=" + kubeconfig, featureGates,
		"--root-dir=" + k.KubeletDir, "--hostname-override=" + k.Name, "--node-ip=" + ClusterIP,
		"--node-labels=" + TestLabel + "=" + k.cluster.Namespace,
	}
	return &Part{
		Log:     k.dir + "/kubelet.log",
		command: func() *exec.Cmd { return thrifty(exec.Command("unshare", args...)) },
		// It serves a while before it has taken up its pods again.
		ready: func() bool {
			var known, running struct{ Items []struct{} }
			return k.cluster.get(fmt.Sprintf("%s:%d/pods", apiServer, port), &known) &&
				k.cluster.get(apiServer+"/api/v1/pods?fieldSelector=status.phase=Running,spec.nodeName="+k.Name, &running) &&
				len(known.Items) >= len(running.Items)
		},
	}
}

// makeCgroup makes the node's own root, so that its kubelet removes no other node's pods.
func (k *KubeNode) makeCgroup() {
	k.t.Helper()
	if controllers, err := os.ReadFile(cgroupRoot + "/cgroup.controllers"); err == nil {
		for name := range strings.FieldsSeq(string(controllers)) {
			Check(k.t, os.WriteFile(cgroupRoot+"/cgroup.subtree_control", []byte("+"+name), 0))
		}
		Check(k.t, os.Mkdir(filepath.Join(cgroupRoot, k.Name), 0o755))
		return
	}
	hierarchies, err := os.ReadDir(cgroupRoot)
	Check(k.t, err)
	for _, hierarchy := range hierarchies {
		Check(k.t, os.Mkdir(filepath.Join(cgroupRoot, hierarchy.Name(), k.Name), 0o755))
	}
}

func (k *KubeNode) isReady() bool {
	type condition struct{ Type, Status string }
	var node struct {
		Status struct{ Conditions []condition }
	}
	return k.cluster.get(apiServer+"/api/v1/nodes/"+k.Name, &node) && slices.Contains(node.Status.Conditions, condition{"Ready", "True"})
}

func (k *KubeNode) leave() {
	t := k.t
	k.Kubelet.Kill()
	defer k.Containerd.Kill()
	if t.Failed() {
		for _, part := range []*Part{k.Containerd, k.Kubelet} {
			if part.process != nil {
				t.Logf("%s", part.tail(t))
			}
		}
	}
	// Containerd may be down, and a task that is on its way out may be gone by now.
	if tasks, _ := k.Ctr("tasks", "list", "--quiet").Output(); len(tasks) > 0 {
		_ = k.Ctr(append([]string{"tasks", "delete", "--force"}, strings.Fields(string(tasks))...)...).Run()
	}
	if err := removeAll(k.KubeletDir); err != nil {
		t.Errorf("%v", err)
	}
	_, _, _ = k.cluster.call(http.MethodDelete, apiServer+"/api/v1/nodes/"+k.Name, "") // It may never have joined.
}
