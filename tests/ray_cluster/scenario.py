"""The driver of test_cluster.py. It runs on the head node, and writes down what it sees."""

import json
import logging.handlers
import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import ray

import trpc
import trpc.ray
from trpc._members.launcher import Recipe
from trpc._spawn import make_plan

from ..framework.members.services import Collective

seen = {}


class Placed:
    def gpus_and_env(self):
        logging.getLogger("app").warning("hello")
        assert ray.get_runtime_context().get_actor_id()
        return len(os.environ["CUDA_VISIBLE_DEVICES"].split(",")), os.environ["INDEX"]

    async def slow_echo(self, value):
        await anyio.sleep(0.2)
        return value


def broken():
    raise FileNotFoundError("no such model")


@asynccontextmanager
async def ending(how):
    yield Placed()
    if how == ["raises"]:
        raise OSError("the disk is full")
    if how == ["hangs"]:
        await anyio.sleep_forever()


async def stop_error_of(how):
    recipe = Recipe(make_plan(ending, args=[how], grace=1), None, None, False)
    launcher = trpc.ray.Cluster()._make_launcher(recipe)
    how.clear()  # the member must get the argument as it was
    async with launcher.start("member 0", 0, 1) as child:
        pass
    return repr(child.stop_error)


def hosts(members):
    return [member.address.removeprefix("tcp://").partition(":")[0] for member in members]


async def error_of(block, method):
    try:
        async with block as client:
            await client[method]()
    except Exception as error:
        return error


async def lose_a_rank():
    async with trpc.group(Collective, 2, place=trpc.ray.Cluster(num_gpus=2)) as ranks:
        seen["hosts of ranks"] = hosts(trpc.members(ranks))
        seen["all_reduce"] = await ranks.total(trpc.each([1, 2]))
        try:
            await ranks.total(trpc.each([1, "die"]))
        except trpc.RPCConnectionLost as error:
            seen["lost rank"] = str(error)


async def lose_a_node():
    async def keep_calling():
        while True:
            try:
                assert await pool.slow_echo(7) == 7
            except trpc.RPCError as error:
                seen["failures"].append(repr(error))

    logging.getLogger("app").addHandler(logs := logging.handlers.BufferingHandler(100))
    seen["failures"] = []
    async with trpc.pool(
        Placed,
        2,
        place=trpc.ray.Cluster(),
        gpus_each=1,
        env=lambda index: {"INDEX": str(index)},
        idempotent=["slow_echo"],
    ) as pool:
        members = trpc.members(pool)
        seen["hosts"] = hosts(members)
        seen["gpus and env"] = [await member.client.gpus_and_env() for member in members]
        stranger = trpc.connect(members[0].address)
        seen["stranger"] = type(await error_of(stranger, "gpus_and_env")).__name__
        async with anyio.create_task_group() as tasks:
            for _ in range(16):
                tasks.start_soon(keep_calling)
            await pool.slow_echo(0)
            connections = [trpc.connection(member.client) for member in members]
            loads = [connection.statistics().calls_in_flight for connection in connections]
            seen["calls in flight at the kill"] = min(loads)
            print("kill the second node", flush=True)
            await members.wait_until(lambda: any(member.restarts for member in members))
            await members.wait_until(lambda: all(member.state == "ready" for member in members))
            seen["hosts afterwards"] = hosts(members)
            seen["restarts"] = [member.restarts for member in members]
            before = {member.address for member in members}
            await members.roll()
            seen["members kept by a roll"] = len(before & {member.address for member in members})
            tasks.cancel_scope.cancel()
    seen["logs"] = sorted(record.getMessage() for record in logs.buffer)


async def main():
    await lose_a_rank()
    seen["failed start"] = str(await error_of(trpc.pool(broken, 1, place=trpc.ray.Cluster()), ""))
    too_much = trpc.ray.Cluster(num_gpus=3, placement_timeout=0.5)
    seen["no room"] = str(await error_of(trpc.pool(Placed, 1, place=too_much), ""))
    seen["stops"] = [await stop_error_of([how]) for how in ("well", "raises", "hangs")]
    await lose_a_node()
    actors = ray._private.state.actors().values()
    seen["actors left"] = sum(actor["State"] != "DEAD" for actor in actors)


if __name__ == "__main__":
    head, report = sys.argv[1:]
    ray.init(address=f"{head}:6379", _node_ip_address=head)
    anyio.run(main, backend="trio")
    Path(report).write_text(json.dumps(seen))
