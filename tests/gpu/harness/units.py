"""Sizes, which are in bytes everywhere."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30


def mib(size: float) -> str:
    return f"{round(size / MIB, 2):.8g}Mi"
