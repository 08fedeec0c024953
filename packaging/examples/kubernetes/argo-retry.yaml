# A step that runs out of GPU memory is tried again with twice as much: 3, 6 and then 12 GiB.
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  generateName: train-
spec:
  entrypoint: train
  templates:
    - name: train
      retryStrategy:
        limit: "2"
        # The first is the watchdog's kill, and the second an allocation that was refused.
        expression: "lastRetry.message matches 'GPUMemoryKill|out of memory'"
      podSpecPatch: |
        containers:
          - name: main
            resources:
              limits:
                gpu-shared.io/memory-gib: "{{=[3, 6, 12][sprig.int(retries)]}}"
      container:
        image: pytorch/pytorch:2.7.0-cuda12.8-cudnn9-runtime
        command: [python, -c, "import torch; torch.empty(5 * 2**30, dtype=torch.uint8, device='cuda')"]
        # A program that is refused memory ends by itself, and says why only in its log.
        terminationMessagePolicy: FallbackToLogsOnError
