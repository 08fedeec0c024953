# The smallest MIG partition with 8Gi. It is made when the pod starts, and goes when it ends.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: mig
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: mig.gpu-shared.io
            capacity:
              requests: {memory: 8Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: mig
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: mig
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, "trap exit TERM; sleep inf & wait"]
      resources:
        claims:
          - name: gpu
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
