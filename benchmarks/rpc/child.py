"""The program that a subject's server and client run."""

import importlib
import inspect
import resource
import sys
from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from . import control, load_workloads, speed_workloads, value_workloads
from .catalog import SUBJECTS, Subject

WORKLOADS = speed_workloads.BY_NAME | load_workloads.BY_NAME | value_workloads.BY_NAME


def run(subject: Subject, function: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
    if subject.loop == "uvloop":
        return anyio.run(function, backend_options={"use_uvloop": True})
    if subject.loop is not None:
        return anyio.run(function, backend=subject.loop)
    try:
        function().send(None)
    except StopIteration as finished:
        return finished.value
    raise RuntimeError(f"{subject.name} suspended: give it an event loop in the catalog")


def main(role: str, name: str, place: str) -> None:
    # A thousand clients need more descriptors than the usual soft limit.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    subject = SUBJECTS[name]
    module = importlib.import_module(f"{__package__}.subjects.{subject.module}")
    if role == "client":
        connect = partial(module.connect, subject, place)
        for order in control.orders():
            setting = speed_workloads.Setting(connect, order["seconds"], order["pids"])
            control.announce(run(subject, partial(WORKLOADS[order["workload"]], setting)))
    elif inspect.iscoroutinefunction(module.serve):
        run(subject, partial(module.serve, subject, Path(place)))
    else:
        module.serve(subject, Path(place))


if __name__ == "__main__":
    main(*sys.argv[1:])
