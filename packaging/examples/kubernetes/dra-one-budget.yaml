# Both containers of both replicas share the same 4Gi, since they name one claim.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: one-budget
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: soft.gpu-shared.io
          capacity:
            requests: {memory: 4Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: one-budget
spec:
  replicas: 2
  selector:
    matchLabels: {app: one-budget}
  template:
    metadata:
      labels: {app: one-budget}
    spec:
      resourceClaims:
        - name: gpu
          resourceClaimName: one-budget
      containers:
        - name: main
          image: ubuntu:24.04
          command: [sh, -c, "trap exit TERM; sleep inf & wait"]
          resources:
            claims:
              - name: gpu
        - name: helper
          image: ubuntu:24.04
          command: [sh, -c, "trap exit TERM; sleep inf & wait"]
          resources:
            claims:
              - name: gpu
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
