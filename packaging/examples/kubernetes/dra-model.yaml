# 2Gi of a T4, and never more than half of its time. An overrun ends the whole container.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: model
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: soft.gpu-shared.io
            selectors:
              - cel:
                  expression: device.attributes["gpu-shared.io"].model == "Tesla T4"
            capacity:
              requests: {memory: 2Gi}
      config:
        - opaque:
            driver: gpu-shared.io
            parameters: {compute-limit: 50%, on-overrun: kill-container}
---
apiVersion: v1
kind: Pod
metadata:
  name: model
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: model
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, "trap exit TERM; sleep inf & wait"]
      resources:
        claims:
          - name: gpu
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
