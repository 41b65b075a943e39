"""Large values over TCP. Each figure is a median of five, and only ratios within a run count.

    python -m benchmarks.hosts [transfer] [long-link] [beside] [group] [sweep] [--only NAME ...]

Run it in a network namespace that has only loopback, as `nox -s bench-hosts` does.
"""

import argparse
import os
import tempfile
from pathlib import Path

from .harness import MIB, write_certificates
from .workloads import SENDERS, WORKLOADS, sweep_all


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", help="by default, all but the sweep")
    parser.add_argument("--only", nargs="+", choices=SENDERS, default=SENDERS)
    parser.add_argument("--largest", type=int, default=1024, help="the sweep's last size, in MiB")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - {*WORKLOADS, "sweep"}:
        parser.error(f"there is no workload {unknown.pop()!r}")
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as name:
        write_certificates(folder := Path(name))
        for workload in arguments.workloads or WORKLOADS:
            if workload == "sweep":
                sweep_all(folder, arguments.only.__contains__, arguments.largest * MIB)
            else:
                print(WORKLOADS[workload].__doc__, flush=True)
                WORKLOADS[workload](folder, arguments.only.__contains__)


if __name__ == "__main__":
    main()
