# kubectl apply -f pod.yaml && kubectl logs --follow gpu-shared-example
#
# The image needs nothing of NVIDIA's: nvidia-smi comes from the node, and shows a card of 4096MiB.
apiVersion: v1
kind: Pod
metadata:
  name: gpu-shared-example
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: ubuntu:24.04
      command: [nvidia-smi]
      resources:
        limits:
          gpu-shared.io/memory-gib: 4
