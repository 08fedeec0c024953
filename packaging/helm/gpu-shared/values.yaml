# `make image` builds it. Push it to a registry of yours, or import it on each node.
image: localhost/gpu-shared:local
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The nodes' config.toml, with install.enabled. Empty: every card is offered as
# gpu-shared.io/memory-gib, or with dra.enabled through DRA.
config: ""

# For nodes that cannot take the package: a privileged pod puts the programs and the
# config on each node, sets its engine up, and runs the daemon.
install:
  enabled: false
  # On GKE's Container-Optimized OS: /home/kubernetes/bin/gpu-shared
  prefix: /opt/gpu-shared
  # Empty: the GPU Operator's, GKE's or the node's own, whichever comes.
  driverRoot: ""
  # containerd or crio, or "" to leave the engine alone.
  engine: containerd
  # Empty: the file that the running engine reads.
  engineConfig: ""
  # The engine reads its runtimes only at start. Containers outlive its restart.
  restartEngine: true
  # Needed to enforce other schedulers' hand-overs.
  defaultRuntime: false

# The DeviceClasses and rights that cards with offer = "dra" need.
dra:
  enabled: false

kubeletDir: /var/lib/kubelet
cdiDir: /var/run/cdi

# Empty: the nodes that the GPU Operator, NFD, GKE or EKS label as having an NVIDIA
# GPU, and those that you label gpu-shared.io/deploy=true.
nodeSelector: {}
tolerations:
  - operator: Exists
# GKE allows this one outside kube-system only with a ResourceQuota for it.
priorityClassName: system-node-critical
resources:
  requests:
    cpu: 10m
    memory: 64Mi
