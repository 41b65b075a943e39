"""Real servers and scripts in processes of their own, and what this process holds."""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import anyio

import trpc

ROOT = Path(__file__).parents[2]


class Processes(contextlib.ExitStack):
    """Whatever it starts is killed on exit, with its descendants."""

    def start(self, *arguments, **popen_options):
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
        process = subprocess.Popen(arguments, start_new_session=True, **options | popen_options)
        self.enter_context(process)
        self.callback(_kill_group, process)
        return process

    def script(self, source, *arguments, **popen_options):
        return self.start(
            sys.executable, "-c", textwrap.dedent(source), *arguments, **popen_options
        )

    def server(self, service, address, backend="asyncio", **options):
        """Serve an instance of a top-level class. The process's `address` is the real one."""
        plan = [service.__module__, service.__qualname__, address, backend, options]
        process = self.start(sys.executable, "-m", __name__, json.dumps(plan))
        process.address = process.stdout.readline().strip()
        assert process.address, f"the server exited with {process.wait()}"
        return process


def _kill_group(process):
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def holdings():
    """This process's Python threads and open descriptors."""
    open_fds = {}
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # the listing's own
            open_fds[int(fd)] = os.readlink(f"/proc/self/fd/{fd}")
    return {"threads": set(threading.enumerate()), "descriptors": open_fds}


def resident_bytes(pid="self"):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


async def _serve(service, address, options):
    if address.startswith("tls://"):  # see `default_certificate`
        options["tls"] = trpc.read_tls(os.environ["TEST_CERTIFICATE"], server=True)
    async with trpc.serve(service, address, **options) as server:
        print(server.address, flush=True)
        await server.wait_closed()


if __name__ == "__main__":
    module, name, address, backend, options = json.loads(sys.argv[1])
    service = getattr(importlib.import_module(module), name)()
    anyio.run(_serve, service, address, options, backend=backend)
