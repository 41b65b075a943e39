"""What a spawned process runs."""

import faulthandler
import io
import os
import signal
import socket
import sys
import traceback
from functools import partial
from typing import Any

import anyio

from .._failures import describe, summarize
from .._program import serve_until_stopped
from .._protocol import Code
from .._runtime import run_loop, start_thread
from .._server import Server
from .._transport import forks
from . import control, names
from .process import kernel_can_kill


def main(control_fd: int, lifeline: int) -> None:
    for fd in (control_fd, lifeline):
        os.set_inheritable(fd, False)
    forks.guard(control_fd)
    # A child may be killed at any moment, and its last words say why.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    if sys.stderr is not None:
        faulthandler.enable()
    if not kernel_can_kill():
        start_thread("lifeline", partial(_die_with_parent, lifeline))
    with socket.socket(fileno=control_fd) as parent:
        sys.exit(_Child(parent).run())


def _die_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


class _Child:
    def __init__(self, parent: socket.socket) -> None:
        self._parent = parent
        self._is_ready = False

    def run(self) -> int:
        try:
            plan = control.receive_blocking(self._parent)
        except ConnectionError:  # the parent has changed its mind
            return 0
        try:
            sys.argv = plan["argv"]
            middleware = [names.resolve_middleware(n, plan["main"]) for n in plan["middleware"]]
            serving = partial(
                serve_until_stopped,
                _factory(plan),
                plan["address"],
                plan["options"] | {"middleware": middleware},
                plan["grace"],
                self._report_and_obey,
            )
            return 0 if run_loop(plan["backend"], serving) is None else 1
        except BaseException as error:
            if self._is_ready:
                traceback.print_exception(error)
            else:
                failure = describe(Code.RAISED, summarize(error), error)
                self._parent.sendall(control.frame(["failed", *failure]))
            return 1

    async def _report_and_obey(self, server: Server) -> None:
        self._is_ready = True
        self._parent.sendall(control.frame(["ready", server.address]))
        await anyio.wait_readable(self._parent)
        server.shutdown_nowait()


def _factory(plan: dict[str, Any]) -> Any:
    resolve = partial(names.resolve, main=plan["main"])
    # Imports first: they register the types that the arguments may hold.
    factory = resolve(plan["factory"])
    code = {place: resolve(name) for place, name in plan["code"].items()}
    arguments = control.unpack(plan["arguments"]) | code
    args = [arguments.pop(index) for index in range(plan["positional"])]
    return partial(factory, *args, **arguments)
