# kubectl apply -f volcano-job.yaml
#
# 4 GiB on each of two GPUs: the limit is the total, and the annotation splits it.
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata:
  name: two-gpus
spec:
  schedulerName: volcano
  minAvailable: 1
  tasks:
    - name: worker
      replicas: 1
      template:
        metadata:
          annotations:
            gpu-shared.io/gpus: "2"
        spec:
          runtimeClassName: gpu-shared
          restartPolicy: Never
          containers:
            - name: main
              image: nvidia/cuda:12.9.1-base-ubuntu24.04
              command: [nvidia-smi]
              resources:
                limits:
                  gpu-shared.io/memory-gib: 8
