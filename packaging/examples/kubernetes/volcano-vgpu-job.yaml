# kubectl apply -f volcano-vgpu-job.yaml
#
# 3000 MiB on each of two GPUs, which Volcano and its own device plugin choose. The nodes need
# gpu-shared as the default runtime, no offer, and enforce = ["volcano"] under [schedulers].
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata:
  name: two-vgpus
spec:
  schedulerName: volcano
  minAvailable: 1
  tasks:
    - name: worker
      replicas: 1
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: main
              image: nvidia/cuda:12.9.1-base-ubuntu24.04
              command: [nvidia-smi]
              resources:
                limits:
                  volcano.sh/vgpu-number: 2
                  volcano.sh/vgpu-memory: 3000
