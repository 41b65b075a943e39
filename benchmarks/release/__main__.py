"""Measure the present trpc beside the released one, on unix://, in turns within one run."""

import argparse
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from statistics import median

from tests.release import RELEASE, ROOT, NoHistory, unpack_release

# The least that our speed may be over the release's.
FLOORS = {
    "waits once: round trip": 1.0,
    "waits once: calls/s": 1.0,
    "never waits: round trip": 0.85,
    "never waits: calls/s": 0.85,
    "plain def: round trip": 0.85,
    "items/s": 0.9,
}
BLOCKING, BLOCKING_FLOOR = "round trip", 0.65
# Over our own speed without it.
WITH_MIDDLEWARE, MIDDLEWARE_FLOOR = "items/s with middleware", 0.7


def start_pair(stack: ExitStack, tree: str, loop: str) -> "subprocess.Popen[str]":
    """Returns the client. Each process ends with its input."""
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="trpc-"))
    for role in ("serve", "call"):
        command = [sys.executable, "-m", f"{__package__}.peer", tree, role, loop, folder]
        pipe = subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT)
        stack.enter_context(process)
    return process


def measure(client: "subprocess.Popen[str]", workload: str, seconds: float) -> float:
    assert client.stdin is not None and client.stdout is not None
    print(seconds, workload, file=client.stdin, flush=True)
    return float(client.stdout.readline())


def print_row(loop: str, workload: str, ours: float, theirs: float, floor: float) -> None:
    show = (lambda x: f"{1e6 / x:.0f} µs") if "round trip" in workload else "{:,.0f}".format
    verdict = "met" if ours / theirs >= floor else "MISSED"
    cells = (loop, workload, show(ours), show(theirs), f"{ours / theirs:.2f}", floor, verdict)
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def compare(trees: list[str], loop: str, runs: int, seconds: float) -> None:
    floors = {BLOCKING: BLOCKING_FLOOR} if loop == "blocking" else FLOORS
    workloads = [*floors] if loop == "blocking" else [*floors, WITH_MIDDLEWARE]
    speeds = defaultdict(list)
    for _ in range(runs):
        # Fresh processes each time, since where the system puts them changes a round trip.
        with ExitStack() as stack:
            clients = [start_pair(stack, tree, loop) for tree in trees]
            for client in clients:
                measure(client, workloads[0], seconds / 5)  # until all four have started
            for workload in workloads:
                for side, client in enumerate(clients):
                    speeds[workload, side].append(measure(client, workload, seconds))
    for workload, floor in floors.items():
        print_row(loop, workload, median(speeds[workload, 0]), median(speeds[workload, 1]), floor)
    if WITH_MIDDLEWARE in workloads:
        with_it, without = median(speeds[WITH_MIDDLEWARE, 0]), median(speeds["items/s", 0])
        print_row(
            loop, f"{WITH_MIDDLEWARE}, beside ours without", with_it, without, MIDDLEWARE_FLOOR
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.release", description=__doc__)
    loops = ["trio", "asyncio", "blocking"]
    parser.add_argument("--loops", nargs="+", choices=loops, default=loops)
    parser.add_argument("--runs", type=int, default=5, help="take the median of this many")
    parser.add_argument("--seconds", type=float, default=0.3, help="of each measurement")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="trpc-release-") as folder:
        try:
            trees = [str(ROOT), unpack_release(folder)]
        except NoHistory as error:
            parser.error(str(error))
        print(f"| loop | workload | ours | {RELEASE} | ratio of speeds | floor | |")
        print("|---|---|--:|--:|--:|--:|---|")
        for loop in options.loops:
            compare(trees, loop, options.runs, options.seconds)


if __name__ == "__main__":
    main()
