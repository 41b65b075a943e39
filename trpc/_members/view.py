"""What `trpc.members` gives."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import overload

from .._blocking.operation import operation
from .._client.delegate import Delegate
from .._limits import check_count, check_seconds
from .._runtime import Runtime, protected, run_on_loop, runtime_for_task
from .._transport import Address, check_settings
from .member import Member
from .pool import Pool
from .supervisor import Supervisor


class Members(Sequence[Member]):
    """The members of a pool or a group, as they are now. It is for any thread or event loop."""

    def __init__(self, owner: Supervisor, client: object) -> None:
        self._owner = owner
        self._client = client  # a blocking one closes when it is collected

    def __repr__(self) -> str:
        return f"<trpc.Members {list(self)}>"

    def __len__(self) -> int:
        return len(self._owner.members)

    def __iter__(self) -> Iterator[Member]:
        return iter(self._owner.members)

    @overload
    def __getitem__(self, index: int) -> Member: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Member]: ...
    def __getitem__(self, index: int | slice) -> Member | Sequence[Member]:
        return self._owner.members[index]

    @operation
    async def wait_until(self, is_met: Callable[[], object]) -> None:
        """Return once `is_met()`, which is asked now and whenever a member or its state changes.

        If the pool or the group ends first, it raises what a call would.
        """
        owner = self._owner
        await owner.changed.wait_in_any_loop(lambda: is_met() or owner.has_ended())
        if owner.make_error is not None and not is_met():
            raise owner.make_error(may_have_run=False)

    @operation
    async def resize(self, size: int, grace: float | None = None) -> None:
        """Add members, or retire the last ones. Their calls are cancelled after `grace` seconds."""
        check_count("size", size)
        check_seconds("grace", grace or 0)
        await self._run_there("resize", partial(self._owned_pool("resize").resize, size, grace))

    @operation
    async def roll(self, grace: float | None = None) -> None:
        """Replace the members one at a time. No call fails for it, unless it outlasts `grace`."""
        check_seconds("grace", grace or 0)
        await self._run_there("roll", partial(self._owned_pool("roll").roll, grace))

    def add(self, address: str) -> None:
        """Send calls to one more server, once it answers."""
        pool = self._pool_of_addresses("add")
        check_settings(parsed := Address.parse(address), pool.settings.transport, is_server=False)
        run_on_loop(pool.runtime, partial(pool.add, str(parsed)))

    def remove(self, address: str) -> None:
        """Send a server no more calls. It finishes those that it has."""
        pool = self._pool_of_addresses("remove")
        run_on_loop(pool.runtime, partial(pool.remove, str(Address.parse(address))))

    def _get_runtime(self) -> Runtime:
        return self._owner.runtime

    def _owned_pool(self, verb: str) -> Pool:
        if not isinstance(self._owner, Pool):
            raise TypeError(f"cannot {verb} a group: its ranks start and end together")
        if not self._owner.owns_members:
            raise TypeError(
                f"cannot {verb} a pool that does not own its servers; use add and remove"
            )
        return self._owner

    def _pool_of_addresses(self, verb: str) -> Pool:
        if not isinstance(self._owner, Pool) or self._owner.owns_members:
            raise TypeError(f"{verb} is for a pool of addresses, not for {self._owner.address}")
        return self._owner

    @protected
    async def _run_there(self, name: str, change: Callable[[], Awaitable[None]]) -> None:
        owner = self._owner
        delegate = Delegate(owner, name, change)
        try:
            owner.runtime.run(delegate.start)
            await delegate.wait(runtime_for_task(owner.runtime))
            delegate.result()
        finally:
            owner.runtime.run(delegate.cancel)
