"""Two servers and two clients last the whole run. The others suffer one fault after another."""

import random
import secrets
import signal
import time
from contextlib import AsyncExitStack

import trio

from .children import child
from .reporting import CRASHED, INTERRUPTED

_BACKENDS = ("trio", "asyncio")
_SHORT_HEARTBEAT = {"heartbeat_timeout": 2}
# Some faults end before the heartbeat's timeout, and some after.
_FAULT_SECONDS = (0.5, 4)
# Not 127.0.0.1, where a client's own port could take a server's while that is down.
_HOST = "127.0.0.2"


def _target(address, is_steady, **options):
    """No call to a steady address may fail."""
    return {"address": address, "is_steady": is_steady, "options": options}


def _learn_ports(targets, server):
    for target, address in zip(targets, server.state["addresses"], strict=True):
        target["address"] = address


class Soak:
    def __init__(self, folder, hosts, findings):
        """`hosts` may be None. Else one lasting server runs on the second, and is cut off."""
        self._folder = folder
        self._near, self._far = hosts or (None, None)
        self._findings = findings
        self._lasting_targets = []
        self._clients = []
        self._end = float("inf")
        self._has_clients = trio.Event()
        self._is_over = trio.Event()

    async def run(self, seconds):
        victims = self._each_transport("victim", is_steady=False, **_SHORT_HEARTBEAT)
        async with AsyncExitStack() as stack:
            servers = [await self._start_lasting_server(stack, backend) for backend in _BACKENDS]
            nursery = await stack.enter_async_context(trio.open_nursery())
            settled = [await nursery.start(self._torment_server, target) for target in victims]
            for backend in _BACKENDS:
                client = self._child("client", self._lasting_targets + victims, backend)
                self._clients.append(await stack.enter_async_context(client))
            self._end = trio.current_time() + seconds
            self._has_clients.set()
            async with trio.open_nursery() as faults:
                faults.start_soon(self._torment_clients)
                faults.start_soon(self._sample, servers + self._clients)
                if self._far:
                    faults.start_soon(self._partition)
            for event in settled:
                await event.wait()
            await self._wind_up(servers)

    async def _wind_up(self, servers):
        calm_since = time.monotonic()
        for client in self._clients:
            await client.wait_until(lambda s: s["waiting_since"] > calm_since, "ended its calls")
            await client.stop()
        self._is_over.set()
        for server in servers:
            await server.wait_until(lambda state: not state["held"], "let go of its clients")
            await server.stop()

    def _each_transport(self, name, is_steady, **options):
        key = {} if name == "trio" else {"key": secrets.token_hex()}
        return [
            _target(f"unix://{self._folder}/{name}.unix", is_steady, **options),
            _target(f"ipc://{self._folder}/{name}.ipc", is_steady, **options),
            _target(f"tcp://{_HOST}:0", is_steady, **options, **key),
        ]

    def _child(self, role, targets, backend=None, host=None):
        host = host or self._near
        prefix = host.command() if host else []
        return child(role, backend or random.choice(_BACKENDS), targets, self._findings, prefix)

    async def _start_lasting_server(self, stack, backend):
        targets = self._each_transport(backend, is_steady=True)
        host = self._far if backend == "asyncio" else None
        if host:  # its socket files stay within reach
            options = targets.pop()["options"] | _SHORT_HEARTBEAT
            targets.append(_target(f"tcp://{host.ip}:0", False, **options))
        server = await stack.enter_async_context(self._child("server", targets, backend, host))
        _learn_ports(targets, server)
        self._lasting_targets += targets
        return server

    async def _has_time_after(self, shortest, longest):
        await trio.sleep_until(
            min(trio.current_time() + random.uniform(shortest, longest), self._end)
        )
        return trio.current_time() < self._end

    async def _torment_server(self, target, task_status):
        """Each life at the address has to be found by the lasting clients."""
        settled = trio.Event()
        while True:
            async with self._child("server", [target]) as server:
                if not self._has_clients.is_set():
                    _learn_ports([target], server)
                    task_status.started(settled)
                    await self._has_clients.wait()
                for client in self._clients:
                    await client.wait_until(
                        lambda state: state["pids"][target["address"]] == server.process.pid,
                        f"found the new server at {target['address']}",
                    )
                if not await self._has_time_after(0, 3):
                    settled.set()
                    await self._is_over.wait()
                    await server.stop()
                    return
                await self._end_life(server, "server")

    async def _torment_clients(self):
        while trio.current_time() < self._end:
            # It may be frozen for longer than its servers will wait.
            targets = [t | {"is_steady": False} for t in random.sample(self._lasting_targets, 3)]
            async with self._child("client", targets) as client:
                await self._has_time_after(0.5, 2.5)
                await self._end_life(client, "client")

    async def _end_life(self, victim, role):
        faults = self._findings.faults
        if random.random() < 0.12:
            faults["freezes"] += 1
            victim.process.send_signal(signal.SIGSTOP)
            await trio.sleep(random.uniform(*_FAULT_SECONDS))
            if random.random() < 0.7:
                victim.process.send_signal(signal.SIGCONT)
                await trio.sleep(1)
        elif random.random() < 0.1:
            faults["clean stops"] += 1
            await victim.stop()
            return
        elif random.random() < 0.3:
            faults[f"{role} Ctrl-Cs"] += 1
            await victim.end_by(signal.SIGINT, INTERRUPTED)
            return
        elif random.random() < 0.15:
            faults[f"{role} crashes"] += 1
            await victim.end_by(signal.SIGUSR1, CRASHED)
            return
        faults[f"{role} kills"] += 1
        await victim.kill()

    async def _partition(self):
        while await self._has_time_after(3, 10):
            self._findings.faults["partitions"] += 1
            with self._far.dropping_all_packets():
                await trio.sleep(random.uniform(*_FAULT_SECONDS))

    async def _sample(self, children):
        while await self._has_time_after(1, 1):
            for lasting in children:
                lasting.sample()
