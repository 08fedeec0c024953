# `make image` builds it. Push it to a registry of yours, or import it on each node.
image: localhost/gpu-shared:local
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The nodes' config; only with install.enabled. Empty: every card is offered as
# gpu-shared.io/memory-gib, or through DRA if dra.enabled is set. Helm checks its keys.
#   settings: {kubernetes: {offer: slices, slices: 4}, max: {memory: 12Gi}}
settings: {}
# The same as the text of a config.toml, in which Helm checks only the tables' names.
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
  # With the GPU Operator 26.7 or later: has it wait for the daemon to leave before it upgrades the driver.
  gpuOperator: false
  # containerd or crio, or "" to leave the engine alone. auto is "" with nri.enabled, and else containerd.
  engine: auto
  # The engine's config file. Empty: the one that the running engine reads.
  engineConfig: ""
  # The engine reads its runtimes only when it starts. Restarting it stops no container.
  restartEngine: true
  # Makes gpu-shared the engine's default runtime. Needed to enforce the limits that
  # other schedulers, such as Volcano or KAI, put on pods.
  defaultRuntime: false

# Reads pods' requests as an NRI plugin of containerd 2 or CRI-O, under any runtime class or none.
nri:
  enabled: false
  socket: /var/run/nri/nri.sock

# Evicts pods of lower priority for one that finds no room on a GPU. It takes the right to evict any pod.
evict:
  enabled: false

# The port serves the probes too.
metrics:
  port: 9835
  # For the Prometheus Operator.
  podMonitor:
    enabled: false
    labels: {}

# A new pod starts beside the old one, and takes over only if its config is valid.
updateStrategy:
  type: RollingUpdate
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}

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
