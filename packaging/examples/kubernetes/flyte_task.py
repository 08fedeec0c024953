"""A Flyte task on 40% of an RTX 2080 Ti's memory: pyflyte run --remote flyte_task.py show_gpu

Flyte asks only for a count, so the nodes need offer = "slices". With slices = 4, gpu="2" is
a quarter of each of two cards. The variables make it half of one card, and narrow its memory.
"""

# mypy: allow-untyped-decorators

import subprocess

from flytekit import Resources, task
from flytekit.extras.accelerators import GPUAccelerator


@task(
    limits=Resources(gpu="2", mem="2Gi"),
    accelerator=GPUAccelerator("nvidia-geforce-rtx-2080-ti"),
    environment={"GPU_SHARED_GPUS": "1", "GPU_SHARED_MEMORY": "40%"},
)
def show_gpu() -> str:
    return subprocess.run(["nvidia-smi"], check=True, capture_output=True, text=True).stdout
