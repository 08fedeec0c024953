"""The process in which one check runs."""

from __future__ import annotations

import json
import os
import sys
import traceback
from pathlib import Path

from harness.check import checks_in
from harness.native import mapped
from harness.peer import show_stack_at_death
from harness.survey import Card
from harness.trial import Skip, Trial


def main() -> None:
    folder = Path(sys.argv[1])
    order = json.loads((folder / "order").read_text())
    show_stack_at_death()
    # A compiler's cache would hide its work from the next trial.
    for cache in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUPY_CACHE_DIR"):
        os.environ[cache] = str(folder / cache.lower())

    name = order["name"]
    check = next(found for found in checks_in(name.partition(".")[0]) if found.name == name)
    trial = Trial(Card(**order["card"]), check.cap, order["shared"], folder)
    with trial.cleanup:
        try:
            check.body(trial)
        except Skip as reason:
            trial.record("skip", str(reason))
        except Exception as error:
            traceback.print_exc()
            print("loaded:", *mapped("libcuda"), *mapped("libnvidia-ml"), file=sys.stderr)
            trial.record("failure", f"{type(error).__name__}: {error}")
    trial.record("end", "")
