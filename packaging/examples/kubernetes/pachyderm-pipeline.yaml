# pachctl create pipeline -f pachyderm-pipeline.yaml
#
# Each worker gets 4 GiB of a card.
pipeline:
  name: embed
input:
  pfs:
    repo: images
    glob: /*
transform:
  image: nvidia/cuda:12.9.1-base-ubuntu24.04
  cmd: [nvidia-smi]
parallelism_spec:
  constant: 3
resource_limits:
  memory: 2G
  gpu:
    type: gpu-shared.io/memory-gib
    number: 4
