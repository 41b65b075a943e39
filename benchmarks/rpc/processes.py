"""A subject's server and client, as the harness owns them."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from .catalog import GROWTH, Subject

ANSWER_TIMEOUT = 60
EXIT_TIMEOUT = 10
# Ray and its like may listen on every interface, so each gets a network that has only loopback. The
# namespace of process ids ends all of their daemons with the client.
OWN_NETWORK = (
    *("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"),
    *("sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
)


class SubjectFailed(Exception):
    """A server or client died or hung. Its own traceback has gone to stderr."""


def reason_to_leave_out(subject: Subject) -> str | None:
    for package in subject.packages:
        try:
            metadata.version(package)
        except metadata.PackageNotFoundError:
            return f"{package} is not installed (pip install -r benchmarks/requirements.txt)"
    if subject.needs_own_network:
        try:
            subprocess.run([*OWN_NETWORK, "true"], capture_output=True, text=True, check=True)
        except FileNotFoundError:
            return "it needs a network namespace, and `unshare` is not installed"
        except subprocess.CalledProcessError as error:
            return f"it needs a network namespace, and making one failed: {error.stderr.strip()}"
    return None


class Child:
    def __init__(self, role: str, subject: Subject, place: str) -> None:
        self._title = f"the {role} of {subject.name}"
        prefix = OWN_NETWORK if subject.needs_own_network else ()
        self._process = subprocess.Popen(
            [*prefix, sys.executable, "-m", f"{__package__}.child", role, subject.name, place],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parents[2],
            env=os.environ | dict(subject.environment),
            bufsize=0,
            start_new_session=True,
        )
        assert self._process.stdin is not None and self._process.stdout is not None
        self._orders, self._answers = self._process.stdin, self._process.stdout
        self._at_work = False
        self.pid = self._process.pid

    def ask(self, order: object) -> Any:
        # If the child has died, `answer` says how.
        with suppress(BrokenPipeError):
            self._orders.write(json.dumps(order).encode() + b"\n")
        return self.answer()

    def answer(self) -> Any:
        self._at_work = True
        if not select.select([self._answers], [], [], ANSWER_TIMEOUT)[0]:
            raise SubjectFailed(f"{self._title} gave no answer in {ANSWER_TIMEOUT} s")
        if not (line := self._answers.readline()):
            raise SubjectFailed(f"{self._title} exited with code {self._process.wait()}")
        self._at_work = False
        return json.loads(line)

    def close(self) -> None:
        self._orders.close()
        try:
            # One that is still at work would not notice the end of its orders.
            if not self._at_work:
                self._process.wait(EXIT_TIMEOUT)
        except subprocess.TimeoutExpired:
            print(f"{self._title} did not exit in {EXIT_TIMEOUT} s: killing it", file=sys.stderr)
        finally:
            if self._process.poll() is None:
                os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()
            self._answers.close()


class Pair:
    """A server, a client and a folder for their files."""

    def __init__(self, subject: Subject) -> None:
        with ExitStack() as stack:
            # A subject with no server of ours gets the folder as its address.
            address = stack.enter_context(tempfile.TemporaryDirectory(prefix="rpc"))
            self._pids = []
            if subject.has_server:
                server = stack.enter_context(closing(Child("server", subject, address)))
                address = server.answer()
                self._pids.append(server.pid)
            self._client = stack.enter_context(closing(Child("client", subject, address)))
            self._pids.append(self._client.pid)
            self.close = stack.pop_all().close

    def measure(self, workload: str, seconds: float) -> dict[str, float]:
        order = {"workload": workload, "seconds": seconds, "pids": self._pids}
        figures: dict[str, float] = self._client.ask(order)
        return figures


class Pairs:
    """Each subject's pair, kept from its first measurement until one fails or all are done.

    Waiting pairs use no CPU, but for Ray's daemons, which were seen to take 5% of a core.
    """

    def __init__(self) -> None:
        self._kept: dict[Subject, Pair] = {}

    def measure(self, subject: Subject, workload: str, seconds: float) -> dict[str, float]:
        if workload in GROWTH:
            with closing(Pair(subject)) as fresh:
                return fresh.measure(workload, seconds)
        if subject not in self._kept:
            self._kept[subject] = Pair(subject)
        try:
            return self._kept[subject].measure(workload, seconds)
        except SubjectFailed:
            self._kept.pop(subject).close()
            raise

    def close(self) -> None:
        with ExitStack() as stack:
            for pair in self._kept.values():
                stack.callback(pair.close)
