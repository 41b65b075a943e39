"""What is measured, and how it is printed."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import numpy as np

import trpc

from . import ours, peers, sweep
from .harness import MIB, ROUNDS, Cost, in_fresh_process, measure

Chosen = Callable[[str], bool]

SENDERS: dict[str, Callable[[Path], Any]] = {
    **{name: partial(ours.sender, name) for name in ours.TRANSPORTS},
    "torch-rpc": peers.torch_rpc,
    "flight": peers.arrow_flight,
    "flight+tls": partial(peers.arrow_flight, has_tls=True),
    "pyzmq": peers.bare_zmq,
    "pyzmq+curve": partial(peers.bare_zmq, has_curve=True),
    "socket": peers.bare_socket,
}
# For each transport, its peer, and the share of that peer's speed that it should reach.
TARGETS = {"tcp": ("torch-rpc", 1.0), "tcp+key": ("pyzmq+curve", 0.85), "tls": ("flight+tls", 1.15)}
SHAPES = ("one array", "256 arrays")


def _row(name: str, size: int, cost: Cost) -> None:
    print(
        f"  {name:26}{size / cost.seconds / 1e9:6.2f} GB/s{cost.seconds * 1e3:7.0f} ms"
        f"{cost.cpu_seconds * 1e3:7.0f} ms of CPU{cost.page_faults:8.0f} page faults",
        flush=True,
    )


def _transfer(name: str, folder: Path) -> list[Cost]:
    many = {f"layer.{n}": np.full(peers.SIZE // 256, n, np.uint8) for n in range(256)}
    with SENDERS[name](folder) as send:
        return [measure(partial(send, value)) for value in (np.ones(peers.SIZE, np.uint8), many)]


def transfer(folder: Path, is_chosen: Chosen) -> None:
    """128 MiB one way"""
    costs = {}
    for name in filter(is_chosen, SENDERS):
        costs[name] = in_fresh_process(_transfer, name, folder)
        for shape, cost in zip(SHAPES, costs[name], strict=True):
            _row(f"{name}, {shape}", peers.SIZE, cost)
    for name, (peer, target) in TARGETS.items():
        if name in costs and peer in costs:
            for shape, our, their in zip(SHAPES, costs[name], costs[peer], strict=True):
                ratio = their.seconds / our.seconds
                print(f"  {name} against {peer}, {shape}: {ratio:.2f} (target: {target} or more)")


def _over_long_link(transport: str, folder: Path) -> Cost:
    with ours.connected(transport, folder, round_trip=0.010) as (portal, client):
        return measure(partial(portal.call, ours.send, client, np.ones(256 * MIB, np.uint8)))


def long_link(folder: Path, is_chosen: Chosen) -> None:
    """256 MiB with a round trip of 10 ms (target: 1 GB/s; the CPU time includes the relay's)"""
    for transport in filter(is_chosen, ("tcp", "tls")):
        _row(transport, 256 * MIB, in_fresh_process(_over_long_link, transport, folder))


async def _p99_beside_transfers(client: Any, value: Any) -> float:
    async def keep_sending() -> None:
        while True:
            await client.take(value)

    times: list[float] = []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(keep_sending)
        while len(times) < 200 or sum(times) < 0.5:
            began = time.perf_counter()
            await client.take(1)
            times.append(time.perf_counter() - began)
        tasks.cancel_scope.cancel()
    return statistics.quantiles(times, n=100)[-1]


def _beside(transport: str, folder: Path) -> float:
    value = np.ones(peers.SIZE, np.uint8)
    with ours.connected(transport, folder) as (portal, client):
        run_round = partial(portal.call, _p99_beside_transfers, client, value)
        return float(statistics.median(run_round() for _ in range(ROUNDS)))


def beside(folder: Path, is_chosen: Chosen) -> None:
    """A small call's p99 beside transfers of 128 MiB on its connection (target: under 15 ms)"""
    for transport in filter(is_chosen, ours.TRANSPORTS):
        print(f"  {transport:26}{in_fresh_process(_beside, transport, folder) * 1e3:6.1f} ms")


def _to_group(size: int) -> Cost:
    with ours.entered(lambda: trpc.group(ours.Sink, size=size)) as (portal, group):
        return measure(partial(portal.call, ours.send, group, np.ones(64 * MIB, np.uint8)))


def group(folder: Path, is_chosen: Chosen) -> None:
    """64 MiB to a group"""
    one, four = (in_fresh_process(_to_group, size) for size in (1, 4))
    _row("of one", 64 * MIB, one)
    _row("of four", 64 * MIB, four)
    print(f"  four against one: {four.seconds / one.seconds:.2f} (target: 1.5 or less)")


def sweep_all(folder: Path, is_chosen: Chosen, largest: int) -> None:
    print("MB/s".ljust(27) + "".join(f"{n >> 10:6} KiB" for n in sweep.SIZES if n <= largest))
    pairs = [(loop, transport) for transport in ours.TRANSPORTS for loop in sweep.LOOPS]
    for name, transport in [*pairs, *[(owner, "unix") for owner in sweep.OWNERS]]:
        if is_chosen(transport):
            in_fresh_process(sweep.sweep, name, transport, folder, largest)


WORKLOADS = {"transfer": transfer, "long-link": long_link, "beside": beside, "group": group}
