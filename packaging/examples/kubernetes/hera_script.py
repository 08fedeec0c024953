"""A Hera script on one slice of a T4: python hera_script.py | kubectl create -f -

The nodes need offer = "slices". With slices = 4, gpus=1 is a quarter of a card.
"""

# mypy: allow-untyped-decorators

from hera.workflows import Resources, Workflow, script
from hera.workflows.models import Toleration


@script(
    image="python:3.12",
    resources=Resources(gpus=1),
    node_selector={"gpu-shared.io/model": "nvidia-tesla-t4"},
    tolerations=[Toleration(key="nvidia.com/gpu", operator="Exists", effect="NoSchedule")],
)
def show_gpu() -> None:
    import subprocess

    subprocess.run(["nvidia-smi"], check=True)


with Workflow(generate_name="show-gpu-", entrypoint="show-gpu") as workflow:
    show_gpu()

if __name__ == "__main__":
    print(workflow.to_yaml(), end="")
