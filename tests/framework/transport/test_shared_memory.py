"""Large buffers on unix:// travel in shared memory that is pooled, bounded and safe to hold."""

import ctypes
import errno
import gc
import os
import weakref

import anyio
import pytest

import trpc
from trpc._protocol.messages import CALL
from trpc._transport import linux, shared_memory

from ..faults.raw_peer import RawPeer
from ..faults.subject import Subject
from ..faults.watching import PATIENCE, error_of
from ..processes import holdings
from .arrays import MIB, Arrays, filled, holds_only, mapped_segments, segment_of


@pytest.fixture
def address(make_address):
    return make_address("unix")


@pytest.fixture
def segments():
    """Lists the segments that this test has brought about."""
    older = mapped_segments()
    return lambda: {inode: at for inode, at in mapped_segments().items() if inode not in older}


@pytest.mark.parametrize("size", [2 * MIB, 24 * MIB], ids=["copied at once", "in slices"])
async def test_large_arrays_use_the_same_few_segments_again_and_again(
    address, segments, size, backend
):
    async with trpc.serve(Arrays(), address), trpc.connect(address) as client:
        await client.echo("connected")
        there, back = set(), set()
        for value in range(8):
            there.add(await client.locate(filled(value, size)))
            array = await client.make(value, size)
            assert holds_only(array, value)
            assert array.flags.writeable
            assert array.ctypes.data % 64 == 0
            back.add(segment_of(array))
            del array
        assert None not in there | back
        assert len(there) <= 2
        assert len(back) <= 2
        assert segment_of(await client.make(1, MIB // 4)) is None
    assert not segments()


@pytest.mark.parametrize("size", [32 << 10, 600_000, MIB - 100])
async def test_a_smaller_array_goes_through_a_segment_and_holds_none(
    address, segments, size, backend
):
    async with trpc.serve(Arrays(), address), trpc.connect(address) as client:
        held = [await client.echo(filled(value, size)) for value in range(40)]
        held += [await client.echo_in_thread(filled(40, size))]
        held += await client.echo([filled(41, size // 2), filled(42, size // 2)])
        assert 0 < len(segments()) <= 4
        assert all(holds_only(array, value) for value, array in enumerate(held))
        assert [array for array in held if segment_of(array) or not array.flags.writeable] == []


async def test_more_smaller_arrays_at_once_than_there_are_segments_all_arrive(address, segments):
    async def check(value):
        assert holds_only(await client.echo(filled(value, 100_000)), value)

    async with trpc.serve(Arrays(), address), trpc.connect(address) as client:
        await client.echo("connected")
        async with anyio.create_task_group() as tasks:
            for value in range(100):
                tasks.start_soon(check, value)
        assert segment_of(await client.make(1)) is not None


async def test_a_smaller_array_that_waits_behind_a_large_one_keeps_its_content(address):
    async def items():
        for value in range(12):
            yield filled(value, 100_000 if value % 3 else 2 * MIB)

    async with trpc.serve({"items": items}, address), trpc.connect(address) as client:
        arrived = [array async for array in client.items()]
    assert [value for value, array in enumerate(arrived) if holds_only(array, value)] == [
        *range(12)
    ]


async def test_a_connection_that_falls_silent_gives_the_segments_of_small_arrays_back(
    address, segments, autojump_clock
):
    autojump_clock.autojump_threshold = 0.05
    async with trpc.serve(Arrays(), address), trpc.connect(address) as client:
        await client.echo(filled(1, 100_000))
        assert segments()
        await anyio.sleep(60)
        assert not segments()


async def test_no_client_is_lent_a_segment_that_another_has_seen(address):
    async with trpc.serve(Arrays(), address):
        async with trpc.connect(address) as one, trpc.connect(address) as two:
            seen = [{segment_of(await client.make(n)) for n in range(4)} for client in (one, two)]
    assert seen[0].isdisjoint(seen[1])


async def test_arrays_that_are_held_stay_valid_and_the_rest_go_through_the_socket(
    address, segments
):
    async with trpc.serve(Arrays(), address), trpc.connect(address) as client:
        count = shared_memory.MOST_SEGMENTS + 4
        held = [array[MIB:] async for array in client.make_each(list(range(count)))]
        assert all(holds_only(view, value) for value, view in enumerate(held))
        assert [segment_of(view) is None for view in held].count(True) == 4
        assert len(segments()) == shared_memory.MOST_SEGMENTS
        del held
        await client.echo("so that the segments are back")
        await client.echo("whichever went first")
        assert segment_of(await client.make(1)) is not None


async def test_max_shared_memory_bounds_a_server_over_all_its_clients(address):
    async with trpc.serve(Arrays(), address, max_shared_memory=7 * MIB):
        for _ in ("its clients", "and their successors"):
            async with trpc.connect(address) as one, trpc.connect(address) as two:
                while await one.connections() > 2 or await two.connections() > 2:
                    pass
                held = [await client.make(9) for client in (one, two) * 3]
                assert all(holds_only(array, 9) for array in held)
                assert [segment_of(array) is not None for array in held] == [True] * 3 + [False] * 3


async def test_free_segments_make_way_for_a_size_that_they_do_not_fit(address, segments):
    async with trpc.serve(Arrays(), address, max_shared_memory=10 * MIB):
        async with trpc.connect(address) as client:
            for size in (2, 3, 4, 8, 2, 8):
                await client.echo("so that the last segment is back")
                await client.echo("whichever went first")
                assert segment_of(await client.make(1, size * MIB)) is not None
                assert sum(len(spans[0]) for spans in segments().values()) <= 20 * MIB


async def test_idle_segments_are_given_back_to_the_system(address, segments, mock_clock):
    async with trpc.serve(Arrays(), address), trpc.connect(address) as client:
        await client.echo(filled(1))
        for _ in range(3):
            await anyio.wait_all_tasks_blocked()
            await client.echo("a round trip")
        assert segments()
        mock_clock.jump(11)
        for _ in range(3):
            await client.echo("a round trip")
        assert not segments()


def _no_memory(*arguments):
    raise OSError(errno.EMFILE, "too many open files")


@pytest.mark.parametrize("lack", ["no memfd", "memfd fails", "turned off"])
async def test_without_shared_memory_buffers_go_through_the_socket(
    address, segments, lack, monkeypatch
):
    options = {"max_shared_memory": 0} if lack == "turned off" else {}
    if lack == "no memfd":
        monkeypatch.setattr(linux, "is_available", False)
    elif lack == "memfd fails":
        monkeypatch.setattr(linux, "create_sealed_memory", _no_memory)
    async with trpc.serve(Arrays(), address, **options), trpc.connect(address, **options) as client:
        for size in (2 * MIB, 20 * MIB):
            array = await client.echo(filled(5, size))
            assert (len(array), holds_only(array, 5), array.flags.writeable) == (size, True, True)
            assert not segments()


async def test_a_received_array_outlasts_whatever_its_sender_does_or_suffers(
    address, segments, processes
):
    shared_files = os.listdir("/dev/shm")
    before = holdings()["descriptors"]
    server = processes.server(Arrays, address)
    async with trpc.connect(address) as client:
        await client.keep_descriptors()
        array = await client.make(1)
        assert segment_of(array)
        for value in range(2, 8):
            assert holds_only(await client.make(value), value)
        cut, tried = await client.cut_segments_short()
        assert (cut, tried > 0) == (0, True)
        await error_of(client.die("SIGKILL"), trpc.RPCConnectionLost)
        server.wait()
    assert holds_only(array, 1)
    array += 1
    assert holds_only(array, 2)

    del array
    processes.close()
    assert not segments()
    assert holdings()["descriptors"].items() <= before.items()
    assert not [
        name for name in os.listdir("/dev/shm") if "trpc" in name and name not in shared_files
    ]


async def test_what_the_sender_changes_afterwards_does_not_reach_the_receiver(address):
    async with trpc.serve(Arrays(), address), trpc.connect(address) as client:
        for size in (2 * MIB, 20 * MIB):
            await client.keep(array := filled(1, size)).remote_async(need_response=False)
            array[:] = 2
            await client.locate(array)
            assert await client.kept_holds_only(1)


async def test_a_service_that_keeps_an_array_is_freed_with_it_once_its_server_has_closed(
    address, segments
):
    async def serve_once():
        async with trpc.serve(service := Arrays(), address), trpc.connect(address) as client:
            await client.keep(filled(1))
        return weakref.ref(service)

    service = await serve_once()
    gc.collect()
    assert service() is None
    assert not segments()


async def test_a_kept_array_costs_no_descriptor(address):
    async with trpc.serve(Arrays(), address):
        held, before = [], None
        for _ in range(3):
            async with trpc.connect(address) as client:
                held += [await client.make(value) for value in range(8)]
                while await client.connections() > 1:
                    pass
                before = before or len(holdings()["descriptors"])
                assert len(holdings()["descriptors"]) == before
        assert all(map(segment_of, held))


_PYTHON_BUILT_ON_OLD_HEADERS = """
    import fcntl, os, sys
    for module in (os, fcntl):
        for name in dir(module):
            if name.startswith(("memfd_", "pidfd_", "MFD_")) or "SEAL" in name:
                delattr(module, name)
    import trpc
    from tests.framework.transport.arrays import filled, segment_of

    with trpc.RPCClient(sys.argv[1]) as client:
        assert segment_of(client.make(1, 4 << 20).remote())
        assert client.locate(filled(1, 4 << 20)).remote()
"""


def test_a_python_without_wrappers_for_memfd_uses_shared_memory_both_ways(address, processes):
    """As conda-forge's is."""
    with trpc.RPCServer(Arrays()) as server:
        server.bind(address)
        server.start()
        assert processes.script(_PYTHON_BUILT_ON_OLD_HEADERS, address).wait(PATIENCE) == 0


_FORKING_RECEIVER = """
    import os, sys, trpc
    from tests.framework.transport.arrays import holds_only, segment_of

    with trpc.RPCClient(sys.argv[1]) as client:
        array = client.make(1).remote()
        assert segment_of(array)
        overwritten, tell = os.pipe()
        if not os.fork():
            os.read(overwritten, 1)
            os._exit(0 if holds_only(array, 1) else 1)
        del array
        for value in range(2, 8):
            later = client.make(value).remote()
            assert holds_only(later, value) and segment_of(later)
        os.write(tell, b".")
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_forked_child_keeps_a_valid_array_that_its_parent_has_dropped(address, processes):
    with trpc.RPCServer(Arrays()) as server:
        server.bind(address)
        server.start()
        assert processes.script(_FORKING_RECEIVER, address).wait(PATIENCE) == 0


_WRITER_AFTER_A_FORK = """
    import os, sys, trpc
    from tests.framework.transport.arrays import holds_only, segment_of

    client = trpc.RPCClient(sys.argv[1])
    parents, childs = client.make(1).remote(), client.make(1).remote()
    assert segment_of(parents) and segment_of(childs)
    parents += 1
    if sys.argv[2] == "closed":
        client.close()
    for value in (3, 4):  # the second fork finds the arrays private already
        written, tell = os.pipe()
        if not os.fork():
            os.read(written, 1)
            childs += 1
            os._exit(0 if holds_only(parents, value - 1) and holds_only(childs, 2) else 1)
        parents += 1
        os.write(tell, b".")
        assert os.wait()[1] == 0
        assert holds_only(parents, value) and holds_only(childs, 1)
    if sys.argv[2] == "open":
        del parents, childs
        assert all(holds_only(client.make(value).remote(), value) for value in range(5, 12))
"""


@pytest.mark.parametrize("client", ["open", "closed"])
def test_after_a_fork_neither_process_sees_what_the_other_writes(client, address, processes):
    with trpc.RPCServer(Arrays()) as server:
        server.bind(address)
        server.start()
        assert processes.script(_WRITER_AFTER_A_FORK, address, client).wait(PATIENCE) == 0


async def test_cancelled_transfers_give_their_segments_back(address, backend):
    async with (
        trpc.serve(Arrays(), address),
        trpc.connect(address, max_shared_memory=40 * MIB) as client,
    ):
        await client.echo("connected")
        array = filled(1, 32 * MIB)
        for _ in range(5):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(client.locate(array).remote_async)
                while not trpc.connection(client).statistics().buffered_bytes > MIB:
                    await anyio.lowlevel.checkpoint()
                tasks.cancel_scope.cancel()
            await client.echo("a round trip")
            await client.echo("and another")
        assert await client.locate(array) is not None


def _unsealed_segment():
    fd = ctypes.CDLL(None).memfd_create(b"stranger", 0)
    os.ftruncate(fd, 2 * MIB)
    return fd


_OFFER, _ATTACH, _RETURN, _ATTACH_BRIEFLY = 1, 2, 3, 6
_MISDEEDS = {
    "a segment that could shrink": lambda peer: peer.send_record(_OFFER, 0, _unsealed_segment()),
    "a file for a segment": lambda peer: peer.send_record(_OFFER, 0, os.open(__file__, 0)),
    "an offer without a descriptor": lambda peer: peer.send_record(_OFFER, 0),
    "a segment that was never offered": lambda peer: peer.send_record(_ATTACH, 7),
    "the same, briefly": lambda peer: peer.send_record(_ATTACH_BRIEFLY, 7),
    "data in no segment": lambda peer: peer.send([CALL, 0, b"", -9, "echo", 0, None, 0, 0, 0, -1]),
    "a segment that was never lent": lambda peer: peer.send_record(_RETURN, 7),
    "segments without end": lambda peer: [
        peer.send_record(_OFFER, number, linux.create_sealed_memory(2 * MIB))
        for number in range(129)
    ],
}


@pytest.mark.parametrize("misdeed", _MISDEEDS)
def test_a_peer_that_misuses_segments_is_dropped_and_leaves_no_descriptor(address, misdeed):
    with trpc.RPCServer(Subject()) as server:
        server.bind(address)
        server.start()
        with trpc.RPCClient(address) as bystander:
            bystander.echo(1).remote()
            before = holdings()["descriptors"]
            with RawPeer(address) as peer:
                peer.greet()
                _MISDEEDS[misdeed](peer)
                peer.last_words()
            assert bystander.connections().remote() == 1
            assert holdings()["descriptors"].items() <= before.items()
