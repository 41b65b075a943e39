"""The memory of a payload that came through a socket is used again, but never under an array."""

import ctypes
import mmap

import numpy as np
import pytest
import trio

import trpc
from trpc._codec import Decoder, Received, Recycler
from trpc._limits import Limits
from trpc.testing import Network

from ..codec.trips import encode
from .arrays import MIB, Arrays, filled, holds_only


def resident(address, size):
    """How many bytes of a range have pages."""
    pages = (ctypes.c_ubyte * (size // mmap.PAGESIZE))()
    start = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(size), pages) == 0
    return sum(page & 1 for page in pages) * mmap.PAGESIZE


def as_tensor(array):
    return pytest.importorskip("torch").from_numpy(array)


async def test_memory_is_used_again_once_its_array_has_gone(make_address):
    async with trpc.serve(Arrays(), make_address("tcp")) as server:
        async with trpc.connect(server.address) as client:
            assert len({(await client.make(n)).ctypes.data for n in range(12)}) == 1


@pytest.mark.parametrize("make", [np.asarray, as_tensor])
@pytest.mark.parametrize("size", [20_000, 200_001, 2 * MIB])
async def test_a_view_that_is_kept_is_never_overwritten(make, size, make_address):
    kept = []
    async with trpc.serve(Arrays(), make_address("tcp")) as server:
        async with trpc.connect(server.address) as client:
            for number in range(1, 12):
                value = [filled(0), *[make(filled(n, size)) for n in (99, number, 99)]]
                kept.append((await client.echo(value))[2][:])
    assert [holds_only(view, n) for n, view in enumerate(kept, 1)] == [True] * 11


async def test_an_array_that_is_kept_holds_no_more_than_its_own_pages(autojump_clock):
    size, network = MIB // 4, Network()
    async with trpc.serve(Arrays(), network.address), trpc.connect(network.address) as client:
        arrays = await client.echo([filled(n, size) for n in range(32)])
        start, first, second = arrays[0].ctypes.data, arrays[5], arrays[9]
        assert resident(start, 32 * size) == 32 * size
        del arrays
        await trio.sleep(60)
        assert resident(start, 32 * size) == 2 * size
        del first
        assert resident(start, 32 * size) == size
        assert holds_only(second, 9)


def test_a_payload_that_is_decoded_twice_gives_arrays_that_outlive_each_other():
    parcel, recycler, decoder = encode(filled(7)), Recycler(), Decoder(Limits())
    parcel.copy_at_once(memory := recycler.allocate(len(parcel)))
    payload = Received(parcel.body, memory[: parcel.data_size])
    first, second = decoder.decode(payload), decoder.decode(payload)
    recycler.close()
    del payload, memory, first
    assert holds_only(second, 7)


def test_blocks_are_few_and_none_is_kept_beside_one_of_another_size():
    recycler = Recycler()
    held = [recycler.allocate(2 * MIB) for _ in range(20)]
    assert len(recycler.blocks) == 8
    held.clear()
    recycler.allocate(64 * MIB)
    assert len(recycler.blocks) == 1
