# Two GPUs, with 4Gi and 30% of the time on each. Try `kubectl exec two-gpus -- nvidia-smi`.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: two-gpus
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly:
            deviceClassName: gpu-shared.io
            count: 2
            capacity:
              requests: {memory: 4Gi, compute: 30}
      # Without this, the scheduler may take the same card twice.
      constraints:
        - distinctAttribute: gpu-shared.io/uuid
---
apiVersion: v1
kind: Pod
metadata:
  name: two-gpus
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: two-gpus
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, "trap exit TERM; sleep inf & wait"]
      resources:
        claims:
          - name: gpu
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
