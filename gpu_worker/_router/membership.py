"""Who is in the fleet, and whether they all serve the same model with the same weights."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

import anyio.abc

from .._tasks import Wakeup
from .._types import WeightsVersion
from .balancer import Account, Balancer
from .link import Link

logger = logging.getLogger("gpu_worker")

# For an engine with no cache to report, blocks are only the unit of load.
_DEFAULT_BLOCK_SIZE = 16


class Membership:
    """The links, each a task of `tasks`, and the accounts of those that are connected."""

    def __init__(
        self, tasks: anyio.abc.TaskGroup, balancer: Balancer, connect_options: dict[str, Any]
    ) -> None:
        self.balancer = balancer
        self.links: dict[str, Link] = {}
        self.connected: dict[Account, Link] = {}
        self.info: dict[str, Any] = {}
        self.block_size = _DEFAULT_BLOCK_SIZE
        # How many connected workers accept each set of options. Usually there is one set.
        self.option_sets: Counter[frozenset[str]] = Counter()
        self.changes = 0
        # That of the router's last update, and that of the one which it has sent last.
        self.version: WeightsVersion | None = None
        self._expected_version: WeightsVersion | None = None
        # Updates whose label some worker had already, so that labels do not tell weights apart.
        self.reused_labels = 0
        self.on_admit: Callable[[Link], None] = lambda link: None
        self._has_warned_of_versions = False
        self._tasks = tasks
        self._connect_options = connect_options
        self._wakeup = Wakeup()

    def join(self, address: str) -> Link:
        if address not in self.links:
            link = self.links[address] = Link(self, address)
            self._tasks.start_soon(link.run, self._connect_options, name=f"link to {address}")
            self.notify()
        return self.links[address]

    def forget(self, link: Link) -> None:
        del self.links[link.address]
        self.notify()

    def admit(self, link: Link, info: dict[str, Any]) -> Account:
        """Open an account for a worker that has connected. The first sets the fleet's model."""
        if not self.connected:
            self.info = info
            self.block_size = info.get("block_size") or _DEFAULT_BLOCK_SIZE
        for key in ("model", "block_size"):
            if info.get(key) != self.info.get(key):
                peer = next(iter(self.connected.values())).address
                raise ValueError(
                    f"the worker at {link.address} has {key} {info.get(key)!r}, but the one at "
                    f"{peer} has {self.info.get(key)!r}: a router's workers must agree"
                )
        account = self.balancer.open_account(self.block_size)
        self.connected[account] = link
        self.option_sets[link.capabilities.options] += 1
        self.on_admit(link)
        return account

    def dismiss(self, account: Account) -> None:
        self.option_sets -= Counter([self.connected.pop(account).capabilities.options])
        self.balancer.close_account(account)

    def expect_version(self, version: WeightsVersion, *, is_reused: bool) -> None:
        self._expected_version = version
        self.reused_labels += is_reused

    def adopt_version(self, version: WeightsVersion) -> None:
        self.version = version
        for link in self.links.values():
            link.review()

    def note_version(self, link: Link) -> None:
        """A worker has joined, or reports other weights than before."""
        if link.version is not None and link.version == self._expected_version != self.version:
            self.adopt_version(link.version)
        link.review()
        if self.version is None:
            versions = {each.version for each in self.connected.values()}
            if len(versions) > 1 and not self._has_warned_of_versions:
                logger.warning(
                    "The workers' weights differ (versions %s): send an update through the router",
                    ", ".join(sorted(map(repr, versions))),
                )
            self._has_warned_of_versions = len(versions) > 1

    def staleness(self, link: Link) -> Exception | None:
        """Why a worker is to get no requests, if its weights are not the fleet's."""
        if self.version is None or (link.version == self.version and not link.missed_update):
            return None
        return RuntimeError(f"it has not had the update to version {self.version!r}")

    def notify(self) -> None:
        """Some worker's state, load or blocks have changed."""
        self.changes += 1
        self._wakeup.notify()

    async def wait_for(self, ready: Callable[[], object], timeout: float | None = None) -> None:
        await self._wakeup.wait_for(ready, timeout)

    def why_none_serves(self) -> str:
        if not self.links:
            return "the router has no worker; add one with add_worker"
        shown = [
            f"{link.address} is {link.state}" + (f" ({link.problem})" if link.problem else "")
            for link in list(self.links.values())[:3]
        ]
        more = f"; and {len(self.links) - 3} more" if len(self.links) > 3 else ""
        return f"no worker is left to serve: {'; '.join(shown)}{more}"
