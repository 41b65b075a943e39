"""A child's side of the soak: lines of JSON out, and the end of its input as the sign to stop."""

import json
import logging
import os
import random
import signal
import sys
import threading

import anyio

from trpc._client.end import ClientEnd
from trpc._server.end import ServerEnd

PERIOD = 0.25
# Exit codes.
INTERRUPTED, CRASHED = 130, 70


def report(**fields):
    os.write(sys.stdout.fileno(), json.dumps(fields).encode() + b"\n")


class _LogReporter(logging.Handler):
    def emit(self, record):
        # A shutdown, or a session's rollback, logs the one-way calls that it refuses or cancels.
        text = self.format(record)
        is_one_way = record.msg.startswith("the one-way call")
        if is_one_way and text.endswith(("shut down", "its session has ended")):
            report(warning="a shutdown or a rollback ended a one-way call")
        elif text.rstrip().endswith(("reporting.Bug", "KeyboardInterrupt")):
            report(warning="a planned crash or Ctrl-C was logged")
        elif record.levelno >= logging.ERROR or record.msg.startswith("dropped a client"):
            report(wrong=text[-2000:])
        else:
            report(warning=record.msg)


async def report_until_stopped(state):
    while True:
        report(state=state())
        with anyio.move_on_after(PERIOD):
            await anyio.wait_readable(sys.stdin.fileno())
            return


async def pass_through(request, proceed):
    """Middleware that changes nothing, for the ends that ask for some."""
    request.map_items(lambda item: item)
    return await proceed()


def options_of(target):
    return target["options"] | {"middleware": [pass_through] * random.randrange(2)}


class Bug(Exception):
    pass


def _crash_a_reader(number, frame):
    def crash(end, event):
        raise Bug

    ClientEnd.on_event = ServerEnd.on_event = crash


def run_child(main):
    """SIGUSR1 makes trpc's next reader crash. That, or Ctrl-C, must come out of the blocks."""
    logging.getLogger().addHandler(_LogReporter(logging.WARNING))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGUSR1, _crash_a_reader)
    backend, targets = json.loads(sys.argv[1])
    status = 0
    try:
        anyio.run(main, targets, backend=backend)
    except* KeyboardInterrupt:
        status = INTERRUPTED
    except* Bug:
        status = CRASHED
    if threads := [
        t.name for t in threading.enumerate() if t.name in ("trpc client", "trpc server")
    ]:
        report(wrong=f"these outlived their blocks: {threads}")
    sys.exit(status)
