"""How a check is declared and found."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

import checks

from harness.trial import Trial
from harness.units import GIB

Body = Callable[[Trial], None]


@dataclass(frozen=True)
class Check:
    name: str
    body: Body
    cap: int
    shared: bool
    flags: tuple[str, ...]
    needs: tuple[str, ...]
    seconds: float

    @property
    def run(self) -> int:
        """Which of the runs has it, from 1."""
        group = self.name.partition(".")[0]
        return next((i for i, groups in enumerate(checks.RUNS, 1) if group in groups), 2)


def check(
    *,
    cap: int = 4 * GIB,
    shared: bool = True,
    flags: tuple[str, ...] = (),
    needs: tuple[str, ...] = (),
    seconds: float = 4,
) -> Callable[[Body], Check]:
    """Make a function a check, named MODULE.FUNCTION.

    It runs in a process of its own, under `gpu-shared exec --memory CAP FLAGS` if
    `shared`, and only where the Python modules in `needs` are installed. `seconds`
    of its run are kept for it. It may take longer if earlier checks have left time.
    """

    def declare(body: Body) -> Check:
        name = f"{body.__module__.rpartition('.')[2]}.{body.__name__}"
        return Check(name, body, cap, shared, flags, needs, seconds)

    return declare


def checks_in(module: str) -> list[Check]:
    members = vars(importlib.import_module(f"checks.{module}")).values()
    return [member for member in members if isinstance(member, Check)]


def all_checks() -> list[Check]:
    modules = [module.name for module in pkgutil.iter_modules(checks.__path__)]
    named = [group for groups in checks.RUNS for group in groups]
    groups = named + [module for module in modules if module not in named]
    return sorted((found for group in groups for found in checks_in(group)), key=lambda c: c.run)
