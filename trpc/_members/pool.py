"""A pool: each call goes to one member, and members that die are replaced.

This file decides who the members are. `dispatch` has a call's way, and `keeper` a member's task.
"""

import logging
from collections.abc import Awaitable, Callable, Collection, Iterable
from functools import partial
from typing import Any

from .._client import CallRequest, Channel, Encoded
from .._client.destination import MakeError
from .._connection.stream import Inlet
from .._options import ClientSettings
from .._protocol import Mode
from .._runtime import Nursery, Task, protected
from .._spawn.reports import first_of
from .dispatch import Dispatch, Outlook
from .keeper import Keeper, Policy
from .launcher import Launcher
from .member import Member, MemberState
from .supervisor import Run, Supervisor

logger = logging.getLogger("trpc")

# At the end of the block. After that, a silent server's own channel goes on waiting for it.
_PING_PATIENCE = 5.0


class Pool(Supervisor):
    def __init__(
        self,
        nursery: Nursery,
        make_client: Callable[[Channel], Any],
        *,
        settings: ClientSettings,
        launcher: Launcher,
        policy: Policy,
        service: str,
        size: int,
        idempotent: Collection[str],
        max_per_member: float,
        addresses: Iterable[str] = (),
    ) -> None:
        super().__init__(nursery, f"the pool of {service}", settings, launcher, make_client)
        self.dispatch = Dispatch(self, idempotent, max_per_member, policy.stuck_timeout)
        self._service = service
        self._idempotent = idempotent
        self._size = size
        self._policy = policy
        self._first_addresses = addresses
        self._keepers: dict[Member, Keeper] = {}
        # The members that stay, by their index. Those that are draining are listed after them.
        self._places: list[Member] = []
        # With whether they are listed, as one that never had a place is not.
        self._draining: dict[Member, bool] = {}
        # New members that have taken a place before they could start, since the old one had to end.
        self._successors: set[Member] = set()
        self._joining: list[Member] = []
        self._stuck: set[Member] = set()
        self._is_changing = False

    async def start(self) -> None:
        self._places = await self._start_members(range(self._size))
        for address in self._first_addresses:
            self.add(address)
        self._publish()
        await self._wait_until(lambda: all(member._has_started for member in self.members))
        offer = self.offer() if self.owns_members else None
        if offer is not None and (unknown := set(self._idempotent) - offer.methods.keys()):
            raise ValueError(
                f"idempotent names {min(unknown)!r}, which {self._service} does not offer"
            )
        self.state = "ready"

    # Calls.

    def _begin(self, request: CallRequest[Encoded], inlet: Inlet | None) -> Run:
        return self.dispatch.begin(request, inlet)

    def _can_take_calls(self) -> bool:
        return bool(self.dispatch.queue.rotation)

    def _fail_awaited_calls(self, make_error: MakeError) -> None:
        seats = [seat for seat in self.dispatch.seats if seat.request.mode != Mode.ONE_WAY]
        self.dispatch.fail(seats, make_error)

    def _fail_all_calls(self, make_error: MakeError) -> None:
        for keeper in self._keepers.values():
            keeper.withdraw()
        if not self.owns_members:  # their channels deliver them as they close
            for seat in self.dispatch.one_way_seats():
                end = seat.replica.channel.end if seat.replica else None
                if end is not None and seat.attempt.state == "sent":
                    end.detach(seat.attempt)
        self.dispatch.fail(self.dispatch.seats, make_error)

    def _count_one_way_calls(self) -> int:
        if self.owns_members:
            return super()._count_one_way_calls()
        unsent = len(self.dispatch.queue) or sum(  # after `close`, no other calls are in the queue
            seat.attempt.state != "sent" for seat in self.dispatch.one_way_seats()
        )
        return max(unsent - self._callers_waiting, 0)

    async def _deliver_one_way_calls(self) -> None:
        """A server may still refuse what is on its way. So each is pinged, and such calls move."""
        while await self._wait_while_progressing(self._has_no_one_way_calls):
            sent = self.dispatch.one_way_seats()
            channels = dict.fromkeys(seat.replica.channel for seat in sent if seat.replica)
            pings = {channel: channel.ping() for channel in channels}
            deadline = self.runtime.now() + _PING_PATIENCE
            for channel, has_answered in pings.items():
                left = deadline - self.runtime.now()
                await channel.changed.wait_for(has_answered, self.runtime, left)
            if self._has_no_one_way_calls() and set(self.dispatch.one_way_seats()) <= set(sent):
                return

    # Members.

    def set_state(self, member: Member, state: MemberState) -> None:
        if state in ("ready", "lost", "stopped"):
            self._successors.discard(member)
        if state == "stopped":
            self._draining.pop(member, None)
        super().set_state(member, state)
        self._publish()

    def _publish(self) -> None:
        # A member is listed as soon as it gets calls, although those that start with it may not.
        joined = [each for each in self._joining if each._has_started and not each._is_leaving]
        self.members = (*self._places, *joined, *filter(self._draining.get, self._draining))
        outlook: Outlook
        if self.dispatch.queue.rotation:
            outlook = "ready"
        elif self._successors:
            outlook = "rolling"
        elif any(member._state == "unresponsive" for member in self._places):
            outlook = "busy"
        else:
            outlook = "extinct" if self.owns_members and not self._supervised else "starting"
        self.dispatch.review(outlook)
        self.changed.notify()

    async def _supervise(self, member: Member) -> None:
        keeper = Keeper(self, self.dispatch, self._policy, member, self._replace_stuck)
        self._keepers[member] = keeper
        try:
            is_awaited = member not in self._successors
            if not self.launcher.can_overlap:  # it needs the GPUs of those before it
                await self.changed.wait_for(
                    lambda: all(old._index != member._index for old in self._draining), self.runtime
                )
            await keeper.run(lambda: self._size, is_awaited=is_awaited)
        finally:
            del self._keepers[member]

    def _dismiss(self, member: Member) -> None:
        super()._dismiss(member)
        self._successors.discard(member)
        if (keeper := self._keepers.get(member)) is not None and keeper.replica is not None:
            keeper.withdraw()
            self.set_state(member, "draining")

    def _retire(self, member: Member, grace: float | None = None) -> None:
        """For a member that has lost its place. It stays listed until it has gone."""
        if (keeper := self._keepers.get(member)) is not None and grace is not None:
            keeper.end_of_grace = self.runtime.now() + grace
        if member in self._supervised:
            self._draining[member] = member in self.members
            self._dismiss(member)
        self._publish()

    # Changes of the membership.

    async def resize(self, size: int, grace: float | None) -> None:
        self.launcher.check_room(size)
        await self._wait_until_gone(await self._change(partial(self._resize, size, grace)))

    async def roll(self, grace: float | None) -> None:
        await self._wait_until_gone(await self._change(partial(self._roll, grace)))

    @protected
    def add(self, address: str) -> None:
        if (error := self.error_if_closed(may_have_run=False)) is not None:
            raise error
        if any(member._name == address for member in self._places):
            raise ValueError(f"{address} is already a member of the pool")
        self._places.append(self._launch(self._make_member(address, 0)))
        self._publish()

    @protected
    def remove(self, address: str) -> None:
        member = next((member for member in self._places if member._name == address), None)
        if member is None:
            raise ValueError(f"{address} is no member of the pool")
        self._places.remove(member)
        if (keeper := self._keepers.get(member)) and keeper.replica and keeper.replica.load:
            return self._retire(member)
        self._dismiss(member)  # it has nothing to finish
        self._publish()

    async def _change(self, change: Callable[[], Awaitable[list[Member]]]) -> list[Member]:
        """One at a time. It gives the members that it has retired."""
        await self._wait_until(lambda: not self._is_changing)
        self._is_changing = True
        try:
            return await change()
        finally:
            self._is_changing = False
            self.changed.notify()

    def _is_gone(self, member: Member) -> bool:
        return member not in self._supervised

    async def _wait_until_gone(self, retired: list[Member]) -> None:
        await self._wait_until(lambda: all(map(self._is_gone, retired)))
        if error := first_of(*[member._child.stop_error for member in retired if member._child]):
            raise error

    async def _resize(self, size: int, grace: float | None) -> list[Member]:
        self._size = size
        try:
            self._places += await self._start_members(range(len(self._places), size))
            self._places, retired = self._places[:size], self._places[size:]
            for member in retired:
                self._retire(member, grace)
            self._publish()
            return retired
        finally:
            self._size = len(self._places)

    async def _roll(self, grace: float | None) -> list[Member]:
        retired = list(self._places)
        for old in retired:
            await self._replace(old, grace)
            await self._wait_until(partial(self._is_gone, old))
        return retired

    async def _replace(self, old: Member, grace: float | None) -> None:
        if self.launcher.can_overlap:
            [new] = await self._start_members([old._index])
            self._places[old._index] = new
            return self._retire(old, grace)
        # The old one stops first. If the new one then fails to start, it keeps trying.
        new = self._places[old._index] = self._make_member(old._name, old._index)
        self._successors.add(new)
        self._retire(old, grace)
        self._launch(new)
        await self._wait_until(lambda: new not in self._successors)
        if not new._has_started and new._error is not None:
            raise new._error

    def _replace_stuck(self, member: Member) -> None:
        async def replace() -> list[Member]:
            keeper = self._keepers.get(member)
            if member in self._places and keeper and keeper.replica and keeper.replica.is_stuck():
                logger.warning(
                    "%s has been stuck for %g s in calls that were cancelled; replacing it",
                    member._name,
                    self._policy.stuck_timeout,
                )
                await self._replace(member, None)
            return []

        async def run(task: Task) -> None:
            try:
                await self._change(replace)
            except Exception as error:
                if self.make_error is None:
                    logger.warning("the replacement of %s failed: %s", member._name, error)
            finally:
                self._stuck.remove(member)

        if member not in self._stuck:
            self._stuck.add(member)
            self.start_task(run, f"replacement of {member._name}")

    async def _start_members(self, indices: Iterable[int]) -> list[Member]:
        """All of them or none."""
        names = {index: f"member {index} of {self._service}" for index in indices}
        new = [self._launch(self._make_member(name, index)) for index, name in names.items()]
        self._joining = new
        self._publish()  # calls may wait for these, even if all the others have gone for good

        def failures() -> list[Exception]:
            return [member._error for member in new if member._error and not member._has_started]

        try:
            await self._wait_until(lambda: failures() or all(each._has_started for each in new))
            if failures():
                raise failures()[0]
        except BaseException:
            for member in new:
                self._retire(member)
            raise
        finally:
            self._joining = []
        return new
