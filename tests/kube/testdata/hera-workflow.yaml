apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  generateName: show-gpu-
spec:
  entrypoint: show-gpu
  templates:
  - name: show-gpu
    nodeSelector:
      gpu-shared.io/model: nvidia-tesla-t4
    script:
      command:
      - python
      image: python:3.12
      resources:
        limits:
          nvidia.com/gpu: '1'
        requests:
          nvidia.com/gpu: '1'
      source: |-
        import os
        import sys
        sys.path.append(os.getcwd())
        import subprocess
        subprocess.run(['nvidia-smi'], check=True)
    tolerations:
    - effect: NoSchedule
      key: nvidia.com/gpu
      operator: Exists
