# `make image` builds it. Push it to a registry of yours, or import it on each node.
image: localhost/gpu-shared:local
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The text of the nodes' config.toml; only with install.enabled. Empty: every card is
# offered as gpu-shared.io/memory-gib, or through DRA if dra.enabled is set.
config: ""

# For nodes where you cannot install the package: a privileged pod puts the programs and the
# config on each node, registers the runtime with its container engine, and runs the daemon.
install:
  enabled: false
  # On GKE's Container-Optimized OS: /home/kubernetes/bin/gpu-shared
  prefix: /opt/gpu-shared
  # The root folder of NVIDIA's driver. Empty: wait for it in the GPU Operator's
  # folder, GKE's, or /, and take the first that has it.
  driverRoot: ""
  # containerd or crio, or "" to leave the engine alone.
  engine: containerd
  # The engine's config file. Empty: the one that the running engine reads.
  engineConfig: ""
  # The engine reads its runtimes only when it starts. Restarting it stops no container.
  restartEngine: true
  # Makes gpu-shared the engine's default runtime. Needed to enforce the limits that
  # other schedulers, such as Volcano or KAI, put on pods.
  defaultRuntime: false

# Installs the DeviceClasses and RBAC rules that cards with offer = "dra" need.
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
