"""A group of servers that somebody else has started. It owns their connections, and no more."""

import secrets
from collections.abc import Callable, Sequence
from typing import Any

from ..._client import Channel
from ..._connection.failures import overloaded
from ..._errors import RPCConnectionLost, RPCError
from ..._options import ClientSettings
from ..._protocol import ClientWire, Joined
from ..._runtime import Nursery
from ..._transport import Address
from ..launcher import Child, Connector
from .ranks import Group


class RankConnector(Connector):
    """A rank has started once its server has answered, and has agreed to be in this group."""

    def __init__(
        self, settings: ClientSettings, addresses: Sequence[Address], grace: float
    ) -> None:
        super().__init__(settings)
        self.grace = grace
        self.names = [f"rank {rank} at {address}" for rank, address in enumerate(addresses)]
        self.addresses.update(zip(self.names, addresses, strict=True))
        self._group = secrets.token_hex(16)

    async def _take_over(self, name: str, index: int, channel: Channel) -> Child:
        # On a new connection the rank might be a new process, or have missed a call.
        channel.reconnects = False
        try:
            await self._join(name, channel)
        except RPCError as error:
            error.args = (f"rank {index} cannot join: {error}",)
            raise
        return Child(channel)

    async def _join(self, name: str, channel: Channel) -> None:
        await channel.wait_ready(channel.runtime)
        assert channel.end is not None
        wire = channel.end.wire
        wire.join_group(self._group)
        channel.end.flush()
        timeout = self._settings.connect_timeout
        if not await channel.changed.wait_for(
            lambda: wire.joined or channel.make_error, channel.runtime, timeout
        ):
            message = f"{channel.address} did not agree to it within connect_timeout={timeout:g} s"
            raise RPCConnectionLost(message, TimeoutError(message), may_have_run=False)
        if channel.make_error is not None:
            raise channel.make_error(may_have_run=False)
        if wire.joined == Joined.TWICE:
            raise ValueError(f"{name} is the same server as another rank; give each server once")
        if wire.joined == Joined.TAKEN:
            raise overloaded(f"{channel.address} is in another group; leave that one's block first")
        if wire.joined == Joined.FINISHING:
            raise overloaded(
                f"{channel.address} still runs a call of another group, which has hung up; wait "
                "for that call to end, or restart the server"
            )


class GroupByAddress(Group):
    def __init__(
        self,
        nursery: Nursery,
        make_client: Callable[[Channel], Any],
        *,
        launcher: RankConnector,
        **options: Any,
    ) -> None:
        names = launcher.names
        super().__init__(
            nursery, make_client, launcher=launcher, size=len(names), names=names, **options
        )

    async def start(self) -> None:
        await super().start()
        await self._wait_until(lambda: all(channel.end for channel in self._order.channels))
        first, *others = [channel.end.wire for channel in self._order.channels if channel.end]
        for name, wire in zip(self._names[1:], others, strict=True):
            if difference := _describe_difference(first, wire):
                raise ValueError(
                    f"{self._names[0]} and {name} differ in {difference}; start every rank with "
                    "the same service and options"
                )
        # The servers' limits may be lower than ours.
        self._order.most_calls = min(first.limits.max_in_flight, first.limits.max_calls)


def _describe_difference(one: ClientWire, other: ClientWire) -> str | None:
    """With any, one rank could refuse a call that the other runs, or run it in another order."""
    subjects: list[tuple[str, Any, Any]] = [
        ("the method", one.offer.methods, other.offer.methods),
        ("the limit", one.limits.by_name(), other.limits.by_name()),
    ]
    for subject, ours, theirs in subjects:
        if differing := ours.items() ^ theirs.items():
            return f"{subject} {min(name for name, _ in differing)!r}"
    return None
