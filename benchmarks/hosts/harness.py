"""The processes that are measured, their credentials, and the measuring."""

import multiprocessing
import ssl
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil
import trustme

T = TypeVar("T")
Announce = Callable[[Any], None]

MIB = 1 << 20
HOST = "127.0.0.1"
ROUNDS = 5
_WARM_UPS = 2
_PATIENCE = 120
_SPAWN = multiprocessing.get_context("spawn")


class Cost(NamedTuple):
    """Of one round: the median time, and the mean of what all the processes used."""

    seconds: float
    cpu_seconds: float
    page_faults: float


def in_fresh_process(work: Callable[..., T], *arguments: Any) -> T:
    """What one subject has done to the allocator must not help or hurt the next."""
    with ProcessPoolExecutor(1, _SPAWN) as executor:
        return executor.submit(work, *arguments).result()


@contextmanager
def child(serve: Callable[..., object], *arguments: Any) -> Iterator[Any]:
    """Run `serve(announce, *arguments)` in a process, and give what it announces."""
    ours, theirs = _SPAWN.Pipe()
    process = _SPAWN.Process(target=serve, args=(theirs.send, *arguments))
    process.start()
    theirs.close()
    try:
        if not ours.poll(_PATIENCE):
            raise TimeoutError(f"{serve.__name__} did not start")
        yield ours.recv()
    finally:
        process.kill()
        process.join()


def _usage() -> tuple[float, int]:
    cpu_seconds, faults = 0.0, 0
    for process in [ourselves := psutil.Process(), *ourselves.children(recursive=True)]:
        cpu_seconds += sum(process.cpu_times()[:2])
        faults += int(Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[7])
    return cpu_seconds, faults


def measure(work: Callable[[], object]) -> Cost:
    for _ in range(_WARM_UPS):
        work()
    before, times = _usage(), []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    used = [(now - then) / ROUNDS for now, then in zip(_usage(), before, strict=True)]
    return Cost(statistics.median(times), *used)


def write_certificates(folder: Path) -> None:
    authority = trustme.CA()
    authority.cert_pem.write_to_path(str(folder / "ca.pem"))
    leaf = authority.issue_cert(HOST, "localhost")
    leaf.cert_chain_pems[0].write_to_path(str(folder / "cert.pem"))
    leaf.private_key_pem.write_to_path(str(folder / "key.pem"))


def tls_context(folder: Path, *, is_server: bool) -> ssl.SSLContext:
    if not is_server:
        return ssl.create_default_context(cafile=folder / "ca.pem")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    return context
