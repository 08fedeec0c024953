# `make image` builds it. Push it to a registry of yours, or import it on each node.
image: localhost/gpu-shared:local
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The nodes' config; only with install.enabled. Helm checks its keys. It adds to the default, which offers every
# card as gpu-shared.io/memory-gib; or through DRA with dra.enabled; or not at all with schedulers.enforce.
#   settings: {kubernetes: {offer: slices, slices: 4}, max: {memory: 12Gi}}
settings: {}
# Or the whole text of a config.toml, in which Helm checks only the tables' names. Nothing is added to it.
config: ""

# A privileged pod puts the programs and the config on each node, and runs the daemon.
# Turn it off for nodes that have gpu-shared's package.
install:
  enabled: true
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
# Turn it off for an older engine, which then gets our runtime added to its config.
nri:
  enabled: true
  socket: /var/run/nri/nri.sock

# The engine's runtime for the class gpu-shared. Empty: ours, or runc where NRI does the work and the engine is left alone.
runtimeClassHandler: ""

# A second kube-scheduler that sees each card, and the webhook that sends it the pods which have our limits.
scheduler:
  enabled: true
  # Kubernetes' own image. With no tag, it gets the cluster's version.
  image: registry.k8s.io/kube-scheduler
  replicas: 1
  nodeSelector: {kubernetes.io/os: linux}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  resources:
    requests: {cpu: 50m, memory: 128Mi}

# Has the scheduler evict pods of lower priority for one that finds no room on a GPU. It takes the right to evict any pod.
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
# GPU, and those that you label gpu-shared.io/deploy=true. With =false a node is always left out.
nodeSelector: {}
tolerations:
  - operator: Exists
# GKE allows this one outside kube-system only with a ResourceQuota for it.
priorityClassName: system-node-critical
resources:
  requests:
    cpu: 10m
    memory: 64Mi
