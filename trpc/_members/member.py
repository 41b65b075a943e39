"""A member, and what pools and groups have in common as the owners of theirs."""

from abc import abstractmethod
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any, Literal

from .._client import Caller, Channel, Client, Destination
from .._client.call import ClientCall
from .._client.end import MakeError
from .._options import ClientSettings
from .._runtime import Nursery, Task
from .launcher import Child, Launcher

MemberState = Literal["starting", "ready", "unresponsive", "lost", "draining", "stopped"]


class Member:
    """One place in a pool or a group. It stays the same object when its process is restarted."""

    def __init__(self, owner: "Supervisor", name: str, index: int) -> None:
        self._owner = owner
        self._name = name
        self._index = index
        self._state: MemberState = "starting"
        self._restarts = 0
        self._child: Child | None = None  # the present one, or the last
        self._is_running = False
        self._is_leaving = False
        self._error: Exception | None = None  # why it last ended, or failed to start
        self._task: Task | None = None

    def __repr__(self) -> str:
        return f"<trpc.Member {self._name}, {self.state}>"

    @property
    def client(self) -> Any:
        """A client of its present process alone: blocking if the block was entered by `with`."""
        if self._child is None:
            raise RuntimeError(f"{self._name} has not started yet")
        return self._owner.make_client(self._child.channel)

    @property
    def pid(self) -> int | None:
        """On its own host. None until it has started, and for a server that is not ours."""
        return None if self._child is None else self._child.pid

    @property
    def address(self) -> str | None:
        if self._child is None:
            return None if self._owner.owns_members else self._name
        return self._child.channel.address

    @property
    def state(self) -> MemberState:
        """Only a member that is "ready" gets new calls."""
        child = self._child
        is_lost = self._state == "ready" and child is not None and child.channel.state != "ready"
        return "lost" if is_lost else self._state

    @property
    def restarts(self) -> int:
        return self._restarts

    def _named(self, text: object) -> str:
        return str(text) if self._name in str(text) else f"{self._name}: {text}"


def _async_client(channel: Channel) -> Client:
    return Client(Caller(channel))


class Supervisor(Destination):
    """Each member has a task in its nursery, which holds that member's block open."""

    owns_members = True

    def __init__(
        self, nursery: Nursery, name: str, settings: ClientSettings, launcher: Launcher
    ) -> None:
        super().__init__(nursery, name, settings, name)
        self.has_dialled = True
        self.launcher = launcher
        #: Replaced and never changed, since any thread may read it.
        self.members: tuple[Member, ...] = ()
        self.make_client: Callable[[Channel], Any] = _async_client
        self._supervised: set[Member] = set()  # which includes those that are joining or leaving
        self._context = copy_context()

    @abstractmethod
    async def start(self) -> None:
        """Return once calls can be made."""

    def _close_with(self, make_error: MakeError) -> None:
        self.end_with("closed", make_error)

    def end_with(self, state: Literal["lost", "closed"], make_error: MakeError) -> None:
        if self.state == "closed":
            return
        self.state, self.make_error = state, make_error
        for call in self._unfinished_calls():
            self.cancel(call, make_error(may_have_run=call.state != "unsent"))
        for member in list(self._supervised):
            self._dismiss(member)
        self.changed.notify()

    def has_ended(self) -> bool:
        return self.make_error is not None and not self._supervised

    async def wait_stopped(self) -> None:
        await self.changed.wait_for(lambda: not self._supervised, self.runtime)

    @abstractmethod
    def _unfinished_calls(self) -> list[ClientCall]: ...

    @abstractmethod
    async def _supervise(self, member: Member) -> None: ...

    def _launch(self, member: Member) -> Member:
        self._supervised.add(member)
        supervise = partial(self._supervise_until_stopped, member)
        name = f"supervisor of {member._name}"
        member._task = self.nursery.start(supervise, name, self._context.copy())
        return member

    async def _supervise_until_stopped(self, member: Member, task: Task) -> None:
        try:
            if not member._is_leaving:
                await self._supervise(member)
        finally:
            self._supervised.remove(member)
            self._set_state(member, "stopped")

    def _dismiss(self, member: Member) -> None:
        """Its task ends it in good order if it runs, and is cancelled if it does not."""
        member._is_leaving = True
        if member._is_running and member._child is not None:
            member._child.channel.changed.notify()
        elif member._task is not None:
            member._task.cancel()

    def _set_state(self, member: Member, state: MemberState) -> None:
        member._state = state
        self.changed.notify()

    async def _wait_until(self, is_met: Callable[[], object]) -> None:
        """Raises what a call would, if the end comes first."""
        await self.changed.wait_for(lambda: self.make_error or is_met(), self.runtime)
        if self.make_error is not None:
            raise self.make_error(may_have_run=False)
