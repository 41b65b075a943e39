"""One-way calls are children of their block: none is dropped without a word."""

import os
import queue
import subprocess
import sys
import time

import anyio
import pytest
import trio

import trpc
from trpc.testing import Network, joined

from .journal import PATIENCE, Journal

ONE_WAY = {"need_response": False}


class Diary:
    """Each line reaches the file at once, so that it outlives the process."""

    def __init__(self, path):
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def write(self, number):
        time.sleep(0.002)
        os.write(self._file, b"%d\n" % number)

    def read(self, path):
        with open(path) as file:
            return file.read()

    async def wait_for_ever(self):
        await anyio.sleep_forever()

    def die(self):
        time.sleep(0.2)
        os._exit(1)


def children(kind, path, **options):
    sizes = () if kind == "spawn" else (2,)
    return getattr(trpc, kind)(Diary, *sizes, args=[str(path)], **options)


def written(path):
    return sorted(map(int, path.read_text().split()))


each_kind = pytest.mark.parametrize("kind", ["spawn", "pool", "group"])


@each_kind
async def test_a_clean_exit_waits_for_a_childs_one_way_calls(kind, backend, tmp_path):
    async with children(kind, path := tmp_path / "diary", max_in_flight=30) as diary:
        for number in range(100):
            await diary.write(number).remote_async(**ONE_WAY)
    assert written(path) == sorted([*range(100)] * (2 if kind == "group" else 1))


async def slowly(request, proceed):
    await anyio.sleep(0.05)
    return await proceed()


def test_stop_waits_for_one_way_futures_that_are_still_in_middleware(tmp_path):
    with (child := children("spawn", path := tmp_path / "diary", middleware=[slowly])) as diary:
        for number in range(50):
            diary.write(number).remote_future(**ONE_WAY)
        assert child.stop().remote() == 0
    assert written(path) == list(range(50))


@each_kind
def test_a_clean_exit_waits_for_one_way_futures_that_are_still_in_middleware(kind, tmp_path):
    with children(kind, path := tmp_path / "diary", middleware=[slowly], max_in_flight=8) as diary:
        for number in range(50):
            diary.write(number).remote_future(**ONE_WAY)
    assert set(written(path)) == set(range(50))


@each_kind
async def test_a_clean_exit_says_how_many_outlasted_the_grace(kind, tmp_path):
    with pytest.raises(trpc.RPCCancelled, match=r"3 one-way calls were dropped.*grace=0\.3"):
        async with children(kind, tmp_path / "diary", grace=0.3) as diary:
            for _ in range(3):
                await diary.wait_for_ever().remote_async(**ONE_WAY)


@each_kind
async def test_a_clean_exit_raises_if_the_child_dies_under_its_one_way_calls(kind, tmp_path):
    with pytest.raises(trpc.RPCCancelled, match="1 one-way call was"):
        async with children(kind, tmp_path / "diary") as diary:
            await diary.die().remote_async(**ONE_WAY)


@each_kind
async def test_with_no_grace_or_after_an_error_nothing_is_awaited_or_raised(kind, tmp_path, caplog):
    async with children(kind, tmp_path / "diary", grace=0) as diary:
        await diary.wait_for_ever().remote_async(**ONE_WAY)
    with pytest.raises(ZeroDivisionError):
        async with children(kind, tmp_path / "diary", grace=3600) as diary:
            await diary.wait_for_ever().remote_async(**ONE_WAY)
            raise ZeroDivisionError
    assert caplog.text.count("1 one-way call was dropped") == 2
    assert caplog.text.count("grace=") == caplog.text.count("closed, because an exception") == 1


@pytest.mark.parametrize("limit", ["max_in_flight", "max_calls"])
def test_close_delivers_every_one_way_future_in_order_to_a_server_that_is_full(limit, address):
    journal = Journal()

    async def note(number):
        journal.note(number)
        await anyio.sleep(0.001)

    with trpc.RPCServer({"note": note}, **{limit: 5}) as server:
        server.bind(address)
        server.start()
        with trpc.RPCClient(server.address, close_timeout=0) as client:
            for number in range(300):
                client.note(number).remote_future(**ONE_WAY)
        journal.block(299)
    assert journal.entries == list(range(300))


@pytest.mark.parametrize("kind", ["connect", "pool"])
@pytest.mark.parametrize(("seconds", "lost"), [(29, 0), (31, 8)])
async def test_leaving_goes_on_until_a_server_has_taken_none_up_for_30_seconds(
    kind, seconds, lost, autojump_clock
):
    began, network = [], Network()

    async def work(number):
        began.append(number)
        await trio.sleep(seconds)

    async def call_and_leave():
        block = trpc.pool([network.address]) if kind == "pool" else trpc.connect(network.address)
        async with block as client:
            for number in range(10):
                await client.work(number).remote_async(**ONE_WAY)

    async with trpc.serve({"work": work}, network.address, max_calls=2):
        if lost:
            with pytest.raises(trpc.RPCCancelled, match=f"{lost} one-way calls were not taken up"):
                await call_and_leave()
        else:
            await call_and_leave()
        await trio.sleep(1000)
    assert sorted(began) == list(range(10 - lost))


async def test_leaving_does_not_wait_for_what_anothers_server_has_taken_up(autojump_clock):
    journal, network = Journal(), Network()

    async def work():
        await trio.sleep(500)
        journal.note("done")

    async with trpc.serve({"work": work}, network.address):
        for block in (trpc.connect(network.address), trpc.pool([network.address])):
            async with block as client:
                await client.work().remote_async(**ONE_WAY)
        assert trio.current_time() < 5
        await trio.sleep(501)
    assert journal.count("done") == 2


async def test_a_pool_moves_the_one_way_calls_that_a_draining_member_refuses(autojump_clock):
    ran, networks = [], [Network(), Network()]

    async def note(number):
        ran.append(number)

    async with (
        trpc.serve({"note": note}, networks[0].address) as draining,
        trpc.serve({"note": note}, networks[1].address),
        trpc.pool([network.address for network in networks]) as pool,
    ):
        members = trpc.members(pool)
        await members.wait_until(lambda: all(member.state == "ready" for member in members))
        networks[0].delay = 0.1
        for number in range(10):
            await pool.note(number).remote_async(**ONE_WAY)
        draining.shutdown_nowait(grace=5)
        await trio.sleep(1)
    assert sorted(ran) == list(range(10))


async def test_a_groups_one_way_call_does_not_wait_for_the_call_before_it(tmp_path):
    path, gate = tmp_path / "diary", tmp_path / "gate"
    os.mkfifo(gate)
    async with trpc.group(Diary, 1, args=[str(path)]) as ranks:
        await ranks.read(str(gate)).remote_async(**ONE_WAY)
        await ranks.write(1).remote_async(timeout=20, **ONE_WAY)
        await anyio.Path(gate).write_text("open")
    assert written(path) == [1]


async def test_a_clean_exit_from_joined_waits_for_them_too(tmp_path):
    async with joined(Diary(path := tmp_path / "diary")) as diary:
        for number in range(100):
            await diary.write(number).remote_async(**ONE_WAY)
    assert written(path) == list(range(100))


_NEVER_CLOSES = """
    import sys, trpc

    def main():
        client = trpc.RPCClient(sys.argv[1], max_in_flight=4)
        for number in range(100):
            client.note(number).remote_future(need_response=False)

    if sys.argv[2] == "forked":
        import multiprocessing

        multiprocessing.get_context("fork").Process(target=main).start()
    else:
        main()
"""


@pytest.mark.parametrize("how", ["itself", "forked"])
def test_a_program_that_never_closes_its_client_delivers_them(how, remote_address, processes):
    journal = Journal()
    with trpc.RPCServer({"note": journal.note}, num_workers=1) as server:
        server.bind(remote_address)
        server.start()
        assert processes.script(_NEVER_CLOSES, server.address, how).wait() == 0
        journal.block(99)
    assert journal.entries == list(range(100))


@each_kind
async def test_an_exit_with_code_0_waits_for_them(kind, tmp_path):
    with pytest.raises(SystemExit):
        async with children(kind, path := tmp_path / "diary") as diary:
            for number in range(50):
                await diary.write(number).remote_async(**ONE_WAY)
            sys.exit(0)
    assert set(written(path)) == set(range(50))


@pytest.mark.parametrize(
    "opening", ["with trpc.RPCClient(address) as c:", "if c := trpc.RPCClient(address):"]
)
def test_a_script_that_calls_exit_delivers_them(opening, tmp_path):
    address = f"ipc://{tmp_path}/s"
    script = (
        f"import sys, trpc; address = {address!r}\n{opening}\n"
        "    for n in range(200): c.write(n).remote_future(need_response=False)\n"
        "    sys.exit()"
    )
    numbers = queue.Queue(200)
    with trpc.RPCServer(None, num_workers=1) as server:
        server.register_function(lambda number: numbers.put(number), "write")
        server.bind(address)
        server.start()
        subprocess.run([sys.executable, "-c", script], check=True)
        assert [numbers.get(timeout=PATIENCE) for _ in range(200)] == list(range(200))


async def test_a_shutdown_logs_one_line_for_all_that_it_ends(caplog):
    async with joined(
        {"wait": anyio.sleep_forever, "ping": anyio.lowlevel.checkpoint}, grace=0
    ) as client:
        for _ in range(20):
            await client.wait().remote_async(**ONE_WAY)
        await client.ping()
    assert caplog.text.count("the one-way call of") == 1
    assert "'wait' and 19 more failed" in caplog.text
