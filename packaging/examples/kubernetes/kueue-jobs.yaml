# kubectl create -f kueue-jobs.yaml
#
# Kueue admits Jobs while their limits add up to 30 GiB, the size of two T4s. Three of these are admitted
# at once, though a card holds only one. The third's pod is Pending until a card has room.
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata:
  name: shared
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata:
  name: gpus
spec:
  namespaceSelector: {}
  resourceGroups:
    - coveredResources: [gpu-shared.io/memory-gib]
      flavors:
        - name: shared
          resources:
            - {name: gpu-shared.io/memory-gib, nominalQuota: 30}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata:
  name: gpus
spec:
  clusterQueue: gpus
---
apiVersion: batch/v1
kind: Job
metadata:
  generateName: train-
  labels:
    kueue.x-k8s.io/queue-name: gpus
spec:
  suspend: true
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: ubuntu:24.04
          command: [sh, -c, nvidia-smi && sleep 5]
          resources:
            limits:
              gpu-shared.io/memory-gib: 9
