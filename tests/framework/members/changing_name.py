"""Scenarios for test_resolving.py, which runs them where /etc/hosts is theirs to write."""

import logging
import sys
import tempfile
import threading
from contextlib import AsyncExitStack, asynccontextmanager

import anyio

import trpc

from ..certificates import Authority, client_context, server_context
from .services import until

NAME, PORT = "workers.test", 5555


def publish(*numbers):
    """In one write of a fixed size, so that a lookup sees the whole list."""
    with open("/etc/hosts", "r+") as hosts:
        hosts.write("".join(f"127.0.0.{number} {NAME}\n" for number in numbers).ljust(1000))


def serve(number, scheme="tcp", **options):
    async def who():
        await anyio.sleep(0.005)  # so that calls are running when their member is removed
        return number

    return trpc.serve({"who": who}, f"{scheme}://127.0.0.{number}:{PORT}", **options)


def numbers_of(members):
    return {int(member.address.split(".")[-1].split(":")[0]) for member in members}


async def settle(members, *numbers):
    def has_settled():
        return numbers_of(members) == set(numbers) and all(m.state == "ready" for m in members)

    await until(members, has_settled)


@asynccontextmanager
async def under_load(pool):
    """A call that fails ends the scenario."""

    async def keep_calling():
        while True:
            await pool.who()

    async with anyio.create_task_group() as tasks:
        for _ in range(8):
            tasks.start_soon(keep_calling)
        yield
        tasks.cancel_scope.cancel()


async def check_who_answers(pool, *numbers):
    """With many calls at once, since one caller's next call may always go to its last member."""
    async with trpc.map(lambda _: pool.who().remote_async(), range(100)) as answers:
        assert {answer async for answer in answers} == set(numbers)


async def addresses_come_and_go():
    lookups = set()
    sys.addaudithook(
        lambda event, _: event == "socket.getaddrinfo" and lookups.add(threading.get_ident())
    )
    publish(2, 3, 3)
    async with AsyncExitStack() as stack:
        servers = {number: await stack.enter_async_context(serve(number)) for number in range(2, 7)}
        addresses = [f"tcp://{NAME}:{PORT}"]
        async with trpc.pool(addresses, resolve_every=0.02) as pool, under_load(pool):
            members = trpc.members(pool)
            assert len(members) == 2
            for numbers in [(2, 3, 4), (4,), (3, 5), (2,), (2, 3, 4, 5)]:
                publish(*numbers)
                await settle(members, *numbers)
                await check_who_answers(pool, *numbers)
            await servers[5].shutdown(10)  # as a pod does, before its name is withdrawn
            members.add(servers[6].address)
            publish(2)
            await settle(members, 2, 6)
    assert lookups
    assert threading.get_ident() not in lookups


async def a_lookup_fails():
    has_warned = anyio.Event()
    handler = logging.Handler()
    handler.emit = lambda record: "keeps the members" in record.getMessage() and has_warned.set()
    logging.getLogger("trpc").addHandler(handler)
    publish()
    async with serve(2), trpc.pool([f"tcp://{NAME}:{PORT}"], resolve_every=0.02) as pool:
        members = trpc.members(pool)
        assert (len(members), has_warned.is_set()) == (0, True)
        async with under_load(pool):
            publish(2)
            await settle(members, 2)
            has_warned = anyio.Event()
            publish()
            await has_warned.wait()
            await check_who_answers(pool, 2)
            assert numbers_of(members) == {2}


async def a_server_is_listed_before_it_listens():
    publish(2)
    pooling = trpc.pool([f"tcp://{NAME}:{PORT}"], resolve_every=0.02)
    async with serve(2), pooling as pool, under_load(pool):
        members = trpc.members(pool)
        await settle(members, 2)
        for absent in (3, 4):
            publish(absent)
            await until(members, lambda absent=absent: numbers_of(members) == {2, absent})
            await check_who_answers(pool, 2)
        async with serve(4):
            await settle(members, 4)
            publish(2)
            await settle(members, 2)


async def certificates_name_the_name():
    publish(2, 3)
    with tempfile.TemporaryDirectory() as folder:
        authority = Authority(folder)
        right, wrong = (server_context(authority.issue(host)) for host in (NAME, "127.0.0.3"))
        tls = client_context(authority.file)
    pooling = trpc.pool([f"tls://{NAME}:{PORT}"], tls=tls, resolve_every=0.02)
    async with serve(2, "tls", tls=right), serve(3, "tls", tls=wrong), pooling as pool:
        members = trpc.members(pool)
        await until(members, lambda: any(NAME in (member.problem or "") for member in members))
        assert {await pool.who() for _ in range(10)} == {2}


if __name__ == "__main__":
    anyio.run(globals()[sys.argv[1]], backend=sys.argv[2])
