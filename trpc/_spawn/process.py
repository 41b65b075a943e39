"""A child process with all its descendants, which cannot outlive this one."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

from .._runtime import Condition, Nursery, Task, run_in_thread
from .._transport import forks
from .._transport.linux import open_pidfd
from .heritage import Heritage, working_folder

# The path comes first, since trpc itself may be reachable only through it.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from trpc._spawn.child import main; main(int(sys.argv[1]), int(sys.argv[2]))"
)


def kernel_can_kill() -> bool:
    return hasattr(fcntl, "F_SETSIG")


def _interpreter() -> list[str]:
    """With this one's flags, such as -O and -X utf8. multiprocessing finds them the same way."""
    return [sys.executable, *subprocess._args_from_interpreter_flags()]  # type: ignore[attr-defined]


def _above_standard_streams(fd: int) -> int:
    """If ours are closed, their numbers are free, and the child would take these for its own."""
    try:
        return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
    finally:
        os.close(fd)


class ChildProcess:
    def __init__(self, nursery: Nursery, heritage: Heritage) -> None:
        self.ended = Condition()
        self.status: int | None = None
        self.runtime = nursery.runtime
        self.control, theirs = (
            socket.socket(fileno=_above_standard_streams(end.detach()))
            for end in socket.socketpair()
        )
        # Nothing is ever written to it. It closes when this process ends, however that happens.
        their_lifeline, self._lifeline = map(_above_standard_streams, os.pipe())
        fds = (theirs.fileno(), their_lifeline)
        try:
            self._popen = subprocess.Popen(
                [*_interpreter(), "-c", _BOOTSTRAP, *map(str, fds), *heritage.import_path],
                stdin=subprocess.DEVNULL,
                env=heritage.env,
                # A process may lack the right to enter the folder that it is already in.
                cwd=None if heritage.folder == working_folder() else heritage.folder,
                pass_fds=fds,
                start_new_session=True,  # its own group; and Ctrl-C is for the owner to act on
            )
            if kernel_can_kill():
                # The kernel then kills the group when the pipe closes, whoever holds the GIL there.
                fcntl.fcntl(their_lifeline, fcntl.F_SETOWN, -self._popen.pid)
                fcntl.fcntl(their_lifeline, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(their_lifeline, fcntl.F_SETFL, os.O_ASYNC)
        except BaseException:
            self.control.close()
            os.close(self._lifeline)
            raise
        finally:
            theirs.close()
            os.close(their_lifeline)
        self.pid = self._popen.pid
        self.control.setblocking(False)
        forks.guard(self.control.fileno())
        forks.guard(self._lifeline)
        nursery.start(self._watch, f"watcher of process {self.pid}")

    async def wait(self, timeout: float | None = None) -> bool:
        return await self.ended.wait_for(lambda: self.status is not None, self.runtime, timeout)

    def describe_end(self) -> str:
        assert self.status is not None
        if self.status >= 0:
            return f"exited with code {self.status}"
        try:
            return f"was killed by {signal.Signals(-self.status).name}"
        except ValueError:
            return f"was killed by signal {-self.status}"

    def ask_to_stop(self) -> None:
        with suppress(OSError):  # it has gone already
            self.control.shutdown(socket.SHUT_WR)

    def kill(self) -> None:
        if self.status is None:  # afterwards the number may be another's
            with suppress(ProcessLookupError, PermissionError):  # nothing is left of the group
                os.killpg(self.pid, signal.SIGKILL)

    async def aclose(self) -> None:
        """Kill it if it still runs. The wait for its end cannot be cancelled."""
        try:
            self.kill()
            await self.runtime.shielded(self.wait)
        finally:
            for fd in (self.control.fileno(), self._lifeline):
                forks.forget(fd)
            self.control.close()
            os.close(self._lifeline)

    async def _watch(self, task: Task) -> None:
        pidfd = open_pidfd(self.pid)
        try:
            if pidfd is None:
                await run_in_thread(self.runtime, "child's end", self._popen.wait)
            else:
                await self.runtime.wait_ready(pidfd)
        finally:
            if pidfd is not None:
                os.close(pidfd)
            self.kill()  # what it has left behind; or the child, if the loop is being torn down
            self.status = self._popen.wait()
            # A descendant that escaped may hold the other end, and must keep nobody waiting.
            with suppress(OSError):
                self.control.shutdown(socket.SHUT_RDWR)
            self.ended.notify()
