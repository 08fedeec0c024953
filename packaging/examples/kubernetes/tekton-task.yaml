# kubectl create -f tekton-task.yaml
#
# Kubernetes adds up the limits of a Task's steps, though they run in turn. So one step holds the
# 6 GiB, and the annotation lets the others share it.
apiVersion: tekton.dev/v1
kind: Task
metadata:
  name: train-and-score
  annotations:
    # Tekton names a step's container step-NAME, and copies a Task's annotations to its pod.
    gpu-shared.io/containers: step-warm-up,step-train,step-score
spec:
  stepTemplate:
    image: nvidia/cuda:12.9.1-base-ubuntu24.04
  steps:
    - name: warm-up
      script: nvidia-smi
    - name: train
      script: nvidia-smi
      computeResources:
        limits:
          gpu-shared.io/memory-gib: 6
    - name: score
      script: nvidia-smi
    - name: publish
      script: echo this step has no GPU
---
apiVersion: tekton.dev/v1
kind: TaskRun
metadata:
  generateName: train-and-score-
spec:
  taskRef:
    name: train-and-score
  podTemplate:
    runtimeClassName: gpu-shared
