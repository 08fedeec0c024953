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


def check(
    *,
    cap: int = 4 * GIB,
    shared: bool = True,
    flags: tuple[str, ...] = (),
    needs: tuple[str, ...] = (),
    seconds: float = 20,
) -> Callable[[Body], Check]:
    """Make a function a check, named MODULE.FUNCTION.

    It runs in a process of its own for at most `seconds`, under
    `gpu-shared exec --memory CAP FLAGS` if `shared`, and only where the Python
    modules in `needs` are installed.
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
    rest = [module for module in modules if module not in checks.FIRST]
    return [found for module in (*checks.FIRST, *rest) for found in checks_in(module)]
