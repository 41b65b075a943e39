"""A pool of addresses in which a host's name stands for all of that name's addresses."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .._client import Channel
from .._runtime import Nursery, Task, run_in_thread
from .._transport import Address
from .launcher import Connector
from .pool import Pool

logger = logging.getLogger("trpc")

# Calls may be waiting for a name's first address, so they are not kept for a whole period.
_SLOWEST_RETRY_OF_FIRST_LOOKUP = 0.5


class ResolvingPool(Pool):
    """Each name has a task that looks it up. Members that `add` has made are left alone."""

    def __init__(
        self,
        nursery: Nursery,
        make_client: Callable[[Channel], Any],
        *,
        launcher: Connector,
        addresses: Sequence[str],
        resolve_every: float,
        **options: Any,
    ) -> None:
        #: What each name stood for when a lookup last succeeded.
        self._found: dict[Address, dict[str, Address]] = {
            name: {} for name in map(Address.parse, addresses) if name.needs_lookup
        }
        numeric = [address for address in addresses if Address.parse(address) not in self._found]
        super().__init__(nursery, make_client, launcher=launcher, addresses=numeric, **options)
        self._resolve_every = resolve_every
        # The members that lookups have added. The launcher needs their names, to verify them.
        self._added = launcher.addresses
        self._looked_up: set[Address] = set()

    async def start(self) -> None:
        await super().start()
        for name in self._found:
            self.start_task(partial(self._follow, name), f"resolver of {name}")
        await self._wait_until(lambda: len(self._looked_up) == len(self._found))

    async def _follow(self, name: Address, task: Task) -> None:
        has_failed = False
        while self.make_error is None:
            try:
                found = await run_in_thread(self.runtime, "name lookup", name.look_up)
            except OSError as error:  # also for a name that has no address
                if not has_failed:
                    logger.warning("%s; %s keeps the members that it has", error, self.address)
                has_failed = True
            else:
                has_failed = False
                self._found[name] = {str(address): address for address in found}
                self._add_missing(self._found[name])
            self._looked_up.add(name)
            self.changed.notify()
            pause = self._resolve_every
            if not self._found[name]:
                pause = min(pause, _SLOWEST_RETRY_OF_FIRST_LOOKUP)
            await self._remove_outdated_until(self.runtime.now() + pause)

    def _add_missing(self, found: dict[str, Address]) -> None:
        present = {member._name for member in self._places}
        for text, address in found.items():
            if text not in present and self.is_open:
                self._added[text] = address
                self.add(text)

    async def _remove_outdated_until(self, end: float) -> None:
        while await self.changed.wait_for(self._outdated, self.runtime, end - self.runtime.now()):
            for text in self._outdated():
                del self._added[text]
                if any(member._name == text for member in self._places):
                    self.remove(text)

    def _outdated(self) -> set[str]:
        """Those that no name has any more. A name may list a server before that server answers.

        So those that are ready stay, until another member is ready to take their calls.
        """
        gone = set(self._added).difference(*self._found.values()) if self.is_open else set()
        if not gone:
            return gone
        ready = {member._name for member in self._places if member.state == "ready"}
        return gone if ready - gone else gone - ready
