"""A service of large arrays, and what shows where an array's memory lies."""

import os
from pathlib import Path

import numpy as np

from trpc._transport import linux

from ..faults.subject import Subject

MIB = 1 << 20


def filled(value, size=2 * MIB):
    return np.full(size, value, np.uint8)


def holds_only(array, value):
    return bool((array == value).all())


def mapped_segments():
    """From the inode of each segment of shared memory that this process maps, to where."""
    found = {}
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "memfd:trpc" in line:
            span, _, _, _, inode, *_ = line.split()
            found.setdefault(inode, []).append(range(*(int(end, 16) for end in span.split("-"))))
    return found


def segment_of(array):
    address = array.ctypes.data
    holding = [
        inode for inode, spans in mapped_segments().items() if any(address in s for s in spans)
    ]
    return holding[0] if holding else None


class Arrays(Subject):
    async def make(self, value, size=2 * MIB):
        return filled(value, size)

    async def make_each(self, values):
        for value in values:
            yield filled(value)

    def echo_in_thread(self, array):
        return array

    async def locate(self, array):
        return segment_of(array)

    async def keep(self, array):
        self._kept = array

    async def kept_holds_only(self, value):
        return holds_only(self._kept, value)

    async def keep_descriptors(self):
        """Of the segments that it makes from now on, as a sender that means harm would."""

        def create_and_keep(size, create=linux.create_sealed_memory):
            return os.dup(create(size))

        linux.create_sealed_memory = create_and_keep

    async def cut_segments_short(self):
        """Returns how many it could, and how many it tried."""
        fds = [fd for fd in Path("/proc/self/fd").iterdir() if "memfd:trpc" in str(fd.resolve())]
        cut = 0
        for fd in fds:
            try:
                os.ftruncate(int(fd.name), 0)
                cut += 1
            except PermissionError:
                continue
        return cut, len(fds)
