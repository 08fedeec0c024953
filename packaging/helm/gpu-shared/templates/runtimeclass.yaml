apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: gpu-shared
handler: gpu-shared
scheduling:
  nodeSelector:
    gpu-shared.io/present: "true"
