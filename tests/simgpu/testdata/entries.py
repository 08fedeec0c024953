"""Checks that cuGetProcAddress gives the same symbols in the simulator as in a real libcuda.

Usage: entries.py SIMULATED REAL SYMBOL...
"""

import ctypes
import re
import sys

NEWEST = 13020


def answers(path: str, symbols: list[str]) -> dict[tuple[str, int, int], str | None]:
    """Return which of the symbols the library gives for each name, version and flag."""
    library = ctypes.CDLL(path)
    by_address = {ctypes.cast(library[symbol], ctypes.c_void_p).value: symbol for symbol in symbols}
    assert len(by_address) == len(symbols), "two symbols share an address"
    found = {}
    address = ctypes.c_void_p()
    for name in {re.sub(r"(_v\d)?(_pt..)?$", "", symbol) for symbol in symbols}:
        for version in (v for v in range(2000, NEWEST + 1, 10) if v % 1000 < 100):
            for flags in range(3):
                result = library.cuGetProcAddress_v2(
                    name.encode(), ctypes.byref(address), version, ctypes.c_uint64(flags), None
                )
                assert result == 0
                found[name, version, flags] = by_address.get(address.value)
    return found


def main() -> None:
    simulated, real = (answers(path, sys.argv[3:]) for path in sys.argv[1:3])
    wrong = {key: (simulated[key], want) for key, want in real.items() if simulated[key] != want}
    assert not wrong, sorted(wrong.items())[:20]
    assert set(simulated.values()) >= set(sys.argv[3:]), "a symbol is missing from the table"


if __name__ == "__main__":
    main()
