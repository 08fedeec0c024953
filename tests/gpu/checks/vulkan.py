"""A Vulkan program sees its cap, and is held to it."""

import contextlib
import ctypes
import os
import struct
import uuid
from ctypes import byref, c_uint32, c_void_p
from pathlib import Path

from harness.check import check
from harness.trial import Skip, Trial, eventually
from harness.units import GIB, MIB, mib

OUT_OF_DEVICE_MEMORY = -2
PIECE = 64 * MIB

Structure = ctypes.Array[ctypes.c_char]


def structure(
    kind: int, layout: str = "", *fields: int, then: Structure | None = None
) -> Structure:
    """Return one with room for a call to fill in. The layout is that after sType and pNext."""
    head = struct.pack(f"iP{layout}", kind, ctypes.addressof(then) if then else 0, *fields)
    return ctypes.create_string_buffer(head, 1024)


class Vulkan:
    """An instance of Vulkan 1.1, and the card that has the UUID which NVML gives."""

    def __init__(self, t: Trial) -> None:
        try:
            self.loader = ctypes.CDLL("libvulkan.so.1")
        except OSError as error:
            raise Skip("not run: Vulkan's loader is not installed") from error
        application = structure(0, "PIPII", 0, 0, 0, 0, 1 << 22 | 1 << 12)
        info = structure(1, "IP", 0, ctypes.addressof(application))
        instance, count, devices = c_void_p(), c_uint32(32), (c_void_p * 32)()
        t.need(
            self.loader.vkCreateInstance(info, None, byref(instance)) == 0, "a driver for Vulkan"
        )
        if self.loader.vkEnumeratePhysicalDevices(instance, byref(count), devices) < 0:
            count.value = 0
        self.cards = {}
        for device in map(c_void_p, devices[: count.value]):
            identity = structure(1000071004)
            properties = structure(1000059001, then=identity)
            self.loader.vkGetPhysicalDeviceProperties2(device, properties)
            if struct.unpack_from("I", properties, 24)[0] == 0x10DE:
                self.cards[f"GPU-{uuid.UUID(bytes=identity.raw[16:32])}"] = device
        t.need(bool(self.cards), "a card that Vulkan lists")
        if not t.expect(t.card.uuid in self.cards, f"Vulkan's UUIDs are {list(self.cards)}"):
            raise Skip("the card cannot be found")
        self.card = self.cards[t.card.uuid]
        self.device = c_void_p()

    def start(self) -> int:
        priority = ctypes.c_float(1)
        queue = structure(2, "IIIP", 0, 0, 1, ctypes.addressof(priority))
        info = structure(3, "IIP", 0, 1, ctypes.addressof(queue))
        return int(self.loader.vkCreateDevice(self.card, info, None, byref(self.device)))

    def heap(self) -> tuple[int, int, int]:
        """Return a type of memory on the card, its heap's size, and what its budget has left."""
        budget = structure(1000237000)
        memory = structure(1000059006, then=budget)
        self.loader.vkGetPhysicalDeviceMemoryProperties2(self.card, memory)
        types = list(struct.iter_unpack("II", memory.raw[20:276]))
        kind, heap = next((i, heap) for i, (flags, heap) in enumerate(types) if flags & 1)
        allowed, used = (struct.unpack_from("Q", budget, at + 8 * heap)[0] for at in (16, 144))
        return kind, struct.unpack_from("Q", memory, 280 + 16 * heap)[0], allowed - used

    def allocate(self, size: int) -> int:
        info = structure(5, "QI", size, self.heap()[0])
        return int(self.loader.vkAllocateMemory(self.device, info, None, byref(c_void_p())))


def open_files() -> set[str]:
    paths = set()
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            paths.add(os.readlink(link))
    return paths


@check(shared=False, seconds=3)
def driver(t: Trial) -> None:
    """Vulkan has NVML's UUID, NVML sees its memory, and its driver opens no display."""
    vulkan = Vulkan(t)
    displays = sorted(path for path in open_files() if path.startswith("/dev/dri/card"))
    t.expect(not displays, f"it holds {displays}, so each program would pass for a compositor")
    t.need_watchable()
    t.expect(vulkan.start() == 0, "no device can be made")
    cost = t.true_use()
    t.answer(f"a Vulkan device costs {mib(cost)}")
    t.expect(vulkan.allocate(PIECE) == 0, "an allocation fails")
    t.expect(eventually(lambda: t.true_use() >= cost + PIECE), "NVML does not show an allocation")


@check(cap=GIB, seconds=3)
def cap(t: Trial) -> None:
    """The heap's size is the cap, all of the budget can be had, and the next allocation fails."""
    vulkan = Vulkan(t)
    t.expect(vulkan.start() == 0, "no device can be made")
    _, size, left = vulkan.heap()
    t.note(f"the heap is {mib(size)}, with {mib(left)} left")
    t.promise(size == t.cap and t.cap // 2 < left < t.cap, "that is not the share")
    results = [vulkan.allocate(PIECE) for _ in range(t.cap // PIECE)]
    t.promise(results.count(0) >= left // PIECE - 1, f"the allocations give {results}")
    t.promise(results[-1] == OUT_OF_DEVICE_MEMORY, f"the last allocation gives {results[-1]}")
    t.promise(t.true_use() <= t.cap, f"the process holds {mib(t.true_use())}")
