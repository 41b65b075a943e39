"""What a spawned process runs."""

import atexit
import faulthandler
import io
import os
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from functools import partial
from typing import Any

from .._program import serve_until_stopped
from .._runtime import current_runtime, run_loop, start_thread
from .._server import Server
from .._transport import forks
from . import control, logs, names, reports
from .process import kernel_can_kill


def main(control_fd: int, lifeline: int) -> None:
    for fd in (control_fd, lifeline):
        os.set_inheritable(fd, False)
    forks.guard(control_fd)
    # A child may be killed at any moment, and must have written its last lines by then.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    if sys.stderr is not None:
        faulthandler.enable()
    if not kernel_can_kill():
        start_thread("lifeline", partial(_die_with_parent, lifeline))
    parent = socket.socket(fileno=control_fd)
    # Registered first and so closed last: other threads and exit handlers may still log.
    atexit.register(parent.close)
    sys.exit(_Child(parent).run())


def _die_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


class _Child:
    def __init__(self, parent: socket.socket) -> None:
        self._parent = parent
        self._server: Server | None = None
        self._sending = threading.RLock()

    def run(self) -> int:
        try:
            plan = control.receive_blocking(self._parent)
        except ConnectionError:  # the parent has changed its mind
            return 0
        try:
            sys.argv = plan["argv"]
            if plan["log_levels"] is not None:
                logs.forward(plan["log_levels"], lambda fields: self._report(["log", fields]))
            options = plan["options"]
            middleware = [names.resolve_middleware(n, plan["main"]) for n in options["middleware"]]
            serving = partial(
                serve_until_stopped,
                _factory(plan),
                plan["address"],
                options | {"middleware": middleware},
                plan["grace"],
                self._report_and_obey,
                one_thread=plan["one_thread"],
                on_closed=lambda server: self._report(reports.closed(server)),
            )
            servers_error = run_loop(plan["backend"], serving)
        except BaseException as error:
            if self._server is not None:  # the parent's block may raise it much later, or never
                traceback.print_exception(error)
            self._report(reports.failed(error, self._server))
            return 1
        self._report(reports.ended())
        return 0 if servers_error is None else 1

    def _report(self, report: list[Any]) -> None:
        message = control.frame(report)
        with self._sending:
            self._parent.sendall(message)

    async def _report_and_obey(self, server: Server) -> None:
        """Each order is a grace with which to stop. The end of the orders leaves none."""
        self._server = server
        self._report(reports.ready(server))
        with suppress(ConnectionError):
            while True:
                server.shutdown_nowait(await control.receive(current_runtime(), self._parent))
        server.shutdown_nowait()


def _factory(plan: dict[str, Any]) -> Any:
    resolve = partial(names.resolve, main=plan["main"])
    # Imports first: they register the types that the arguments may hold.
    factory = resolve(plan["factory"])
    code = {place: resolve(name) for place, name in plan["code"].items()}
    arguments = control.unpack(plan["arguments"], factory) | code
    args = [arguments.pop(index) for index in range(plan["positional"])]
    return partial(factory, *args, **arguments)
