"""Prints what flytekit registers for the example task, as far as it shapes the task's pod."""

import json

from flyte_task import show_gpu
from flytekit.configuration import ImageConfig, SerializationSettings
from google.protobuf.json_format import MessageToDict  # type: ignore[import-untyped, unused-ignore]

settings = SerializationSettings(image_config=ImageConfig.auto(img_name="example.com/task:1"))
container = MessageToDict(show_gpu.get_container(settings).to_flyte_idl())
extended = MessageToDict(show_gpu.get_extended_resources(settings))
task = {"env": container["env"], "resources": container["resources"], **extended}
print(json.dumps(task, indent=2, sort_keys=True))
